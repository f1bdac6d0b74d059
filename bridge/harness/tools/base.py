"""The `Tool` interface, the context that a call runs in, and the ways to refuse a call."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

import msgspec
from msgspec import Meta, Struct

from codriver.bridge.harness.hooks import TaskHooks
from codriver.bridge.harness.result import NotRun, Step
from codriver.bridge.harness.shell_syntax import SimpleCommand
from codriver.bridge.harness.state import FilePage, TaskState, ToolCallRecord
from codriver.bridge.models.protocol import ToolCall, ToolDefinition
from codriver.sandbox.output import OutputBuffer
from codriver.sandbox.protocol import TaskSandbox

MAX_STEP_OUTPUT = 20_000
# Validation keywords such as `pattern` are enforced here, and would only lengthen the prompt.
SCHEMA_KEYWORDS = ("type", "items", "enum", "description")

NonBlankText = Annotated[str, Meta(pattern=r"\A\s*[^\s\x00][^\x00]*\Z")]


class CallRefused(Exception):
    """A call that will not run. The model receives the message, which may show `page`."""

    failure_kind = "was refused"
    not_run: NotRun = "refused"

    def __init__(self, message: str, page: FilePage | None = None, notes: tuple[str, ...] = ()):
        super().__init__(message)
        self.page, self.notes = page, notes


class CallRejected(CallRefused):
    """A person rejected the call."""

    failure_kind = "was rejected"
    not_run = "rejected"


class MalformedCall(CallRefused):
    """The call's name or arguments are invalid."""

    failure_kind = "made no sense"


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    call: ToolCall
    state: TaskState
    sandbox: TaskSandbox
    hooks: TaskHooks
    timeout: float
    max_timeout: float
    # The number of bytes of a file that one result may show.
    page_size: int
    # Whether the model has named terminals, and so can type into a command that it left running.
    uses_terminals: bool
    # The `Tool.target` that a person approved, or None.
    approved_target: str | None
    # Becomes the step's output if the call is interrupted.
    partial_output: OutputBuffer = field(default_factory=lambda: OutputBuffer(MAX_STEP_OUTPUT))

    def build_record(
        self, exit_code: int | None, output: str, output_path: str | None = None, **fields: Any
    ) -> ToolCallRecord:
        step = Step(self.call.name, self.call.arguments, exit_code, output, None, output_path)
        return ToolCallRecord(step=step, **fields)


class CallDescription(Struct, frozen=True):
    """What a view shows of a call. The texts are untrusted and not escaped."""

    subject: str
    body: str = ""
    is_command: bool = False


class Tool(Struct, frozen=True):
    """A subclass is a tool, its fields are the arguments, and an instance is one validated call.

    A subclass sets `name` and `description`, implements `execute`, and is listed in the registry
    or returned by `TaskHooks.load_tools`.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    # A read-only call needs no approval, and no file scan.
    is_read_only: ClassVar[bool] = False
    # The terminal displays such a call, and its result starts with the exit code.
    is_shell: ClassVar[bool] = False

    @classmethod
    def get_definition(cls) -> ToolDefinition:
        fields = msgspec.structs.fields(cls)
        properties = {field.encode_name: _build_schema(field.type) for field in fields}
        required = [field.encode_name for field in fields if field.required]
        schema = {"type": "object", "properties": properties, "required": required}
        return ToolDefinition(cls.name, cls.description, schema)

    @classmethod
    def parse_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Raises msgspec.ValidationError. A tool with its own schema overrides this too."""
        return msgspec.convert(arguments, cls, strict=False)

    @classmethod
    def normalize_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns a value that is equal for equivalent calls. `arguments` may be invalid."""
        return arguments

    @property
    def target(self) -> str:
        """The resource that an approval is bound to, such as a resolved path."""
        return ""

    def describe_call(self) -> CallDescription:
        return CallDescription(self.target, msgspec.json.encode(self).decode())

    def format_as_text(self) -> str | None:
        """Returns the call in the text protocol, or None if it is written as JSON."""
        return None

    def get_commands(self) -> tuple[SimpleCommand, ...]:
        """Returns the call as simple commands, from which verifiers tell what it resolves."""
        return (SimpleCommand(self.name, self.name, (), None, ()),)

    async def prepare(self, context: ToolContext) -> Self:
        """Returns the call as it will run, or raises CallRefused. Runs again after an approval."""
        return self

    async def build_preview(self, context: ToolContext) -> str:
        """Returns the text that a person approves."""
        return f"{self.name} {msgspec.json.encode(self).decode()}"

    async def execute(self, context: ToolContext) -> ToolCallRecord:
        raise NotImplementedError


def _build_schema(annotation: Any) -> dict[str, Any]:
    schema = msgspec.json.schema(annotation)
    schema = next(option for option in schema.get("anyOf", [schema]) if option != {"type": "null"})
    return {keyword: schema[keyword] for keyword in SCHEMA_KEYWORDS if keyword in schema}
