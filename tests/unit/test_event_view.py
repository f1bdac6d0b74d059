import typing

import pytest

from codriver.bridge.harness import events as h
from codriver.bridge.harness.result import Check, Result, Step
from codriver.bridge.room import events as e
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.views import event_view
from codriver.bridge.views.text import TaskLabels, format_entry

CALL = ("run_shell", {"command": "ls {body}"})
RESULT = Result(
    outcome="verified",
    reason="checks_passed",
    summary="ok",
    iteration_budget=8,
    checks=[Check("true", 0, "")],
    changed=["/a"],
)


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (e.TaskQueued(OWNER, "go", ["true"]), "task 1 from owner: go\n│ check: true"),
        (h.TurnStarted(5, 8), "step 5/8"),
        (h.CallStarted(*CALL), "$ ls {body}"),
        (h.CallStarted("write_file", {"path": "a", "content": "b"}), "write_file a"),
        (h.CallFinished(Step(*CALL, 3, "a\nb\n")), "│ a\n│ b\nexit=3"),
        (
            h.CallFinished(Step(*CALL, None, "x", "refused")),
            "Refused; did not run: $ ls {body}\n│ x",
        ),
        (h.Blocked(["192.0.2.1:22"]), "Blocked, out of scope: 192.0.2.1:22"),
        (
            e.ApprovalAsked(2, "run_shell", "ls", 0),
            "Request 2: may the AI run_shell?\n│ ls\n"
            "The owner decides: /approve 2 or /reject 2 [WHY]",
        ),
        (e.TaskEnded(RESULT), "task 1 ✔✔ verified (step 0/8): ok\ncheck exit=0: true\nchanged: /a"),
        (e.Joined(OWNER), None),
    ],
)
def test_chat_lines_that_scripts_parse_are_stable(event, expected):
    assert format_entry(e.Entry(1, 0, 1, event)) == expected


def test_progress_lines_name_their_task_only_while_several_run():
    labels, turn = TaskLabels(), h.TurnStarted(1, 8)
    events = [(1, turn), (2, turn), (1, turn), (2, e.TaskEnded(RESULT)), (1, turn)]
    prefixes = [labels.track_entry(e.Entry(1, 0, *event)) for event in events]
    assert prefixes == ["", "[task 2] ", "[task 1] ", "", ""]


def test_every_event_type_has_a_view_or_is_listed_as_hidden():
    hidden_types = {
        *e.TRANSIENT_EVENTS,
        e.TaskStarted,
        e.Checkpointed,
        e.InputEnded,
        e.HostsRecorded,
    }
    referenced_names = event_view.build_event_view.__code__.co_names
    event_types = typing.get_args(e.RoomEvent)
    assert {each for each in event_types if each.__name__ not in referenced_names} == hidden_types
