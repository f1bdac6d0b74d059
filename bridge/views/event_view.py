"""The wording of every event. Chat lines, the web page and the audit report all render it."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from codriver.bridge.harness import events as h
from codriver.bridge.harness.result import Reason, Result, Step
from codriver.bridge.harness.tools.registry import describe_call, is_shell_tool
from codriver.bridge.room import events as e

AI, SYSTEM = "AI", "codriver"
OUTCOME_SYMBOLS = {"verified": "✔✔", "done": "✔", "unconfirmed": "?", "stopped": "✘"}
AI_MODE_ACTIONS = {
    "off": "revoked the AI's grant",
    "ask": "granted the AI the terminal. It asks before each command and write",
    "auto": "granted the AI the terminal",
}


class EventView(Struct, frozen=True, omit_defaults=True):
    """An event as the sentence `actor action subject suffix`, followed by a `body`.

    `action`, `suffix` and `status` are rendered unescaped in Markdown, so they must never contain
    text from a member, a model or the sandbox.
    """

    # Empty when `action` is a complete clause.
    actor: e.Member | str
    action: str
    subject: e.Member | str | list[str] = ""
    body: str = ""
    body_format: Literal["text", "command", "code"] = "text"
    suffix: str = ""
    # The report omits "progress" and lists "permission" separately. The page omits "audit".
    category: Literal["notice", "message", "permission", "progress", "audit"] = "notice"
    status: str = ""
    is_failure: bool = False
    output: str = ""
    changed_paths: list[str] = []
    checks: list["EventView"] = []
    failed_calls: list["EventView"] = []
    # For a verdict: the review and each claim, and the tokens that the task used.
    explanation: list[str] = []
    usage: str = ""
    # Advice for members who are present. The report omits it.
    hint: str = ""
    # Replaces the sentence in chat, with the placeholders of `text.format_view`, for lines that
    # scripts parse. An empty string omits the event from chat.
    chat_template: str | None = None


def build_event_view(event: e.RoomEvent, task_id: int | None = None) -> EventView | None:
    """Return None for an event that is never displayed."""
    match event:
        case e.TaskQueued(by, text, checks):
            template = f"task {task_id} from {{actor}}: {{body}}"
            return _build_message(by, "asked", "\ncheck: ".join([text, *checks]), template)
        case h.TurnStarted(turn, budget):
            action = f"step {turn}/{budget}"
            return EventView("", action, category="progress", chat_template="{action}")
        case h.ModelSaid(text):
            return _build_message(AI, "said", text, "ai: {body}")
        case h.CallStarted(tool, arguments):
            return build_call_view(tool, arguments)
        case h.CallFinished(step):
            return _build_step_view(step)
        case h.InputWanted(is_secret):
            action = f"The command waits for {'a password' if is_secret else 'input'}"
            return EventView("", action, hint="Never say it in chat: /drive lets you type it.")
        case e.InputGiven(by):
            return EventView(by, "answered the command")
        case h.Nudged(text):
            return EventView(SYSTEM, "nudged the AI", body=text, chat_template="▸ {body}")
        case h.Compacted(before, after, summary):
            sizes = f"from {before:,} to {after:,} tokens"
            return EventView(
                AI, "compacted its context", sizes, summary, chat_template="{sentence}."
            )
        case h.Blocked(targets):
            return EventView("", "Blocked, out of scope:", targets, chat_template="{sentence}")
        case e.ApprovalAsked(request_id, tool, preview):
            return EventView(
                "",
                f"Request {request_id}: may the AI",
                tool,
                preview,
                "command" if is_shell_tool(tool) else "code",
                suffix="?",
                hint=f"The owner decides: /approve {request_id} or /reject {request_id} [WHY]",
            )
        case e.ApprovalDecided(request_id, None):
            return EventView("", f"Request {request_id} expired", is_failure=True)
        case e.ApprovalDecided(request_id, e.Member() as by, is_approved, reason):
            action = f"{'approved' if is_approved else 'rejected'} request {request_id}"
            return EventView(by, action, body=reason, is_failure=not is_approved)
        case e.TaskWaiting(cause):
            return EventView("", f"Task {task_id} waits for", cause, category="progress")
        case e.TaskContinued(by, text, checks):
            body = "\ncheck: ".join([text, *checks])
            return EventView(by, f"continued task {task_id}", body=body)
        case e.Steered(by, text):
            return EventView(by, f"steered task {task_id}", body=text)
        case e.QuestionAsked(text):
            return EventView(
                AI,
                f"asks, in task {task_id}",
                body=text,
                hint=f"A granted member replies: /answer #{task_id} TEXT",
                chat_template="{sentence}: {body}\n{hint}",
            )
        case e.QuestionAnswered(by, text):
            return EventView(by, f"answered the question of task {task_id}", body=text)
        case e.NoteAdded(by, note_id, text):
            return EventView(by, f"added note {note_id}", body=text)
        case e.NoteRemoved(by, note_id):
            return EventView(by, f"removed note {note_id}")
        case e.StopAsked(by):
            return EventView(by, f"stopped task {task_id}")
        case e.TaskEnded(result) if result.reason is Reason.EXTERNAL_AGENT:
            # It has no turns to count, and no claims to explain.
            view = build_verdict_view(result, f"task {task_id} ")
            status = f"{OUTCOME_SYMBOLS[result.outcome]} {result.outcome}"
            return replace(view, status=status, body=result.detail, explanation=[])
        case e.TaskEnded(result):
            return build_verdict_view(result, f"task {task_id} ")

        case e.Said(by, text):
            return _build_message(by, "said", text, "<{actor}> {body}")
        case e.Answered(to, text, advice=True):
            view = _build_message(AI, "advised", text, "ai, advice for {subject}{suffix}: {body}")
            return replace(view, subject=to, suffix=" (nothing ran; that takes /grant ai)")
        case e.Answered(to, text):
            view = _build_message(AI, "answered", text, "ai, to {subject}: {body}")
            return replace(view, subject=to)
        case e.Noted(text):
            return EventView(SYSTEM, "noted", body=text, chat_template="{body}")

        case e.Joined(member):
            return EventView(member, "joined as", member.id, chat_template="")
        case e.Invited(member, by):
            return EventView(by or SYSTEM, "invited", member, category="permission")
        case e.Left(member, e.Member() as by):
            return EventView(by, "revoked the link of", member, category="permission")
        case e.Left(member):
            return EventView(member, "left", category="permission", chat_template="")
        case e.AiChanged(by, mode):
            return EventView(by, AI_MODE_ACTIONS[mode], category="permission")
        case e.RightsChanged(by, member, is_granted):
            suffix = f" may {'now' if is_granted else 'no longer'} give tasks and type"
            return EventView(by, "decided that", member, suffix=suffix, category="permission")
        case e.ScopeChanged(by, scope):
            actor = by or "The settings"
            return EventView(actor, "set the scope to", format_scope(scope), category="permission")

        case e.Opened(model, image, system):
            action = "The room is open, with the model"
            return EventView("", action, model, f"sandbox {system} ({image})")
        case e.SandboxOpened(by, command, scope=scope):
            action = "started the sandbox for"
            return EventView(by, action, f"codriver {command}", f"scope {format_scope(scope)}")
        case e.TerminalOpened(terminal):
            return EventView(SYSTEM, "opened the terminal", terminal, chat_template="")
        case e.TerminalClosed(by, terminal):
            return EventView(by, "closed the terminal", terminal)
        case e.CommandEnded(terminal, command, exit_code, output):
            template = "{sentence} ({status}): {body}" + "\n{short_output}" * bool(output.strip())
            view = EventView("", "A command ended in", terminal, command, "command")
            return _add_exit_code(replace(view, chat_template=template), exit_code, output)
        case e.DriveStarted(by, terminal) if terminal != "main":
            return EventView(by, "took the keyboard of", terminal, hint="/release hands it back.")
        case e.DriveEnded(by, _, terminal) if terminal != "main":
            return EventView(by or SYSTEM, "released the keyboard of", terminal)
        case e.DriveStarted(by):
            return EventView(by, "took the keyboard", hint="The AI waits for /release.")
        case e.DriveEnded(by, driver) if driver and (not by or by.id != driver.id):
            return EventView(by or SYSTEM, "took the keyboard from", driver)
        case e.DriveEnded(by):
            return EventView(by or SYSTEM, "released the keyboard")
        case e.Ran(by, typed, terminal):
            view = _build_command_view(by, typed.command, "{sentence} ({status}): {body}")
            if terminal != "main":
                view = replace(view, action="ran in", subject=terminal)
            return _add_exit_code(view, typed.exit_code)
        case e.ShellOpened(by):
            return EventView(by, "opened a separate shell in the sandbox")
        case e.ShellClosed(by, exit_code):
            return _add_exit_code(EventView(by, "closed the separate shell"), exit_code)
        case e.SecretChanged(by, name, removed=True):
            return EventView(by, "removed the secret", name)
        case e.SecretChanged(by, name):
            return EventView(by, "set the secret", name, hint=f"Commands see it as ${name}.")
        case e.Redacted(by, event_count):
            return EventView(by, f"removed a text from the recording and from {event_count} events")
        case h.FindingReported(finding):
            action = f"reported a finding ({finding.severity}):"
            return EventView(AI, action, finding.title, hint="/findings lists them.")
        case e.FindingAdded(by, finding):
            return EventView(by, f"added a finding ({finding.severity}):", finding.title)
        case e.FindingEdited(by, number, finding):
            return EventView(by, f"edited finding {number}:", finding.title)
        case e.FindingDecided(by, number, status):
            return EventView(by, f"{status} finding {number}")
        case e.FileMoved(by, direction, path, size):
            return EventView(by, f"{direction}ed", path, suffix=f" ({size} bytes)")
        case e.Saved(by, name):
            return EventView(by, "saved the snapshot", name)
        case e.RestoreStarted(by, operation):
            action = "began to restore files with"
            return EventView(by or SYSTEM, action, operation, category="audit", chat_template="")
        case e.Restored(by, operation, changed_paths):
            is_undo = operation.startswith("undo")
            paths = "{changed_paths}" if changed_paths else "nothing; no file differed"
            return EventView(
                by or SYSTEM,
                "restored files with",
                operation,
                changed_paths=changed_paths,
                hint="Processes, and anything sent over the network, are not restored. "
                + ("Another /undo is a redo." if is_undo else "/undo reverts this."),
                chat_template=f"{{subject}} by {{actor}} changed: {paths}. {{hint}}",
            )
    return None


def build_call_view(tool: str, arguments: dict[str, Any]) -> EventView:
    call = describe_call(tool, arguments)
    if call.is_command:
        return _build_command_view(AI, call.subject, "$ {body}")
    subject = f"{tool} {call.subject}".rstrip()
    return EventView(AI, "called", subject, call.body, "code", chat_template="{subject}")


def build_verdict_view(result: Result, chat_prefix: str = "") -> EventView:
    progress = f"step {result.iterations_used}/{result.iteration_budget}"
    checks = [
        _add_exit_code(
            _build_command_view(SYSTEM, c.command, "check {status}: {body}"), c.exit_code, c.output
        )
        for c in result.checks
    ]
    changes = "\nchanged: {changed_paths}" if result.changed else ""
    cached = f" ({result.cached_tokens:,} cached)" if result.cached_tokens else ""
    explanation = "{explanation}" if result.review else ""
    return EventView(
        SYSTEM,
        f"ended the task as {result.outcome}",
        body=result.summary,
        status=f"{OUTCOME_SYMBOLS[result.outcome]} {result.outcome} ({progress})",
        changed_paths=result.changed,
        checks=checks,
        failed_calls=[
            _build_step_view(step)
            for step in result.steps
            if step.exit_code != 0 and not (step.not_run or step.running)
        ],
        explanation=result.format_explanation(),
        usage=f"{result.tokens:,} tokens{cached}" if result.tokens else "",
        chat_template=chat_prefix + "{status}: {body}{checks}" + explanation + changes,
    )


def format_exit_status(exit_code: int | None) -> str:
    return "no exit code" if exit_code is None else f"exit={exit_code}"


def format_scope(scope: list[str]) -> str:
    # A scope of only exclusions allows no destination.
    prefix = ["no network"] if all(target.startswith("!") for target in scope) else []
    return ", ".join(prefix + scope)


def _build_message(actor: e.Member | str, action: str, text: str, template: str) -> EventView:
    return EventView(actor, action, body=text, category="message", chat_template=template)


def _build_command_view(actor: e.Member | str, command: str, template: str) -> EventView:
    return EventView(actor, "ran", body=command, body_format="command", chat_template=template)


def _build_step_view(step: Step) -> EventView:
    view = build_call_view(step.tool, step.arguments)
    if not step.not_run:
        template = "{output}\n{status}" if step.output.strip() else "{status}"
        if step.running:
            template += " in {subject}"
            view = replace(view, action="started in", subject=step.terminal, output=step.output)
            return replace(view, status="still running", chat_template=template)
        return _add_exit_code(replace(view, chat_template=template), step.exit_code, step.output)
    # The output of a rejected or skipped call is only an instruction to the model.
    is_refused = step.not_run == "refused"
    return replace(
        view,
        action="proposed",
        status=f"{step.not_run.capitalize()}; did not run",
        is_failure=True,
        output=step.output if is_refused else "",
        chat_template=f"{{status}}: {view.chat_template}" + ("\n{short_output}" * is_refused),
    )


def _add_exit_code(view: EventView, exit_code: int | None, output: str = "") -> EventView:
    status = format_exit_status(exit_code)
    return replace(view, status=status, is_failure=exit_code != 0, output=output)
