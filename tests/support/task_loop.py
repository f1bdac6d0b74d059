"""Runs the task loop with a scripted model, on a real or an in-memory sandbox."""

import re
from pathlib import Path

from msgspec.structs import replace

from codriver.bridge.config import Settings
from codriver.bridge.harness.events import CallStreamed
from codriver.bridge.harness.hooks import TaskHooks
from codriver.bridge.harness.runner import TaskRunner
from codriver.bridge.harness.state import UserMessage
from codriver.bridge.harness.task import Task
from codriver.bridge.models.factory import create_model
from codriver.bridge.run_config import build_run_config
from tests.support.scripted import make_shell_call, make_tool_call

SMALL_PARAMETER_COUNT = 1_700_000_000
# Its threshold accepts every response of the scripted model.
CALIBRATED_HOME = Path(__file__).with_name("calibrated_home")


class RecordingHooks(TaskHooks):
    def __init__(self):
        self.events, self.is_ask_mode, self.typed_commands = [], False, []
        self.user_messages, self.tools, self.has_members = [], [], False

    def add_user_message(self, kind, text, author="ann"):
        self.user_messages.append(UserMessage(kind, author, text, len(self.user_messages) + 1))

    def read_user_messages(self, after_seq):
        return self.user_messages[after_seq:]

    def can_answer(self):
        return self.has_members

    async def load_tools(self):
        return self.tools

    def emit_event(self, event):
        self.events.append(event)

    def requires_approval(self):
        return self.is_ask_mode

    async def wait_for_terminal(self, terminal=None):
        return self.typed_commands.pop() if self.typed_commands else None

    def get_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]

    def get_streamed_output(self):
        return "".join(event.text for event in self.get_events(CallStreamed))


class TaskLoop:
    def __init__(self, sandbox, server):
        self.sandbox, self.server, self.hooks = sandbox, server, RecordingHooks()
        self.model = create_model(server.name, server.url)
        self.config = build_run_config(Settings(home=CALIBRATED_HOME))

    def create_runner(self, **options):
        return TaskRunner(self.model, self.sandbox, replace(self.config, **options), self.hooks)

    async def run_task(self, *responses, task="do the job", checks=(), **options):
        self.server.add_replies(*responses)
        task = Task(task, checks) if isinstance(task, str) else task
        return await self.create_runner(**options).run_task(task)

    async def resume_task(self, state, approved, why=""):
        """Uses a new runner, as a room does after a restart."""
        return await self.create_runner().resume_task(state, approved, why)

    async def get_output(self, command):
        return (await self.sandbox.exec(command)).output

    def get_last_message(self, request_index=-1):
        """Omits the line with the step number and the remaining budget."""
        content = self.server.requests[request_index]["messages"][-1]["content"]
        return re.sub(r"\n?\[step \d+; .* left\]\Z", "", content)

    def select_protocol(self, protocol):
        """Returns the function that formats a shell call in "native", "text" or "guided"."""
        self.server.tools = protocol != "text"
        if protocol == "guided":
            self.server.size = SMALL_PARAMETER_COUNT
        return make_shell_call if protocol == "native" else make_fence


def make_write_call(path, content):
    return make_tool_call("write_file", path=path, content=content)


def make_read_call(path, **arguments):
    return make_tool_call("read_file", path=path, **arguments)


def make_fence(command):
    return f"```bash\n{command}\n```"


def get_not_run(result):
    return [step.not_run for step in result.steps]
