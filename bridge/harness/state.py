"""The state of a running task. A paused task is stored, so `field(name=...)` pins its keys."""

from typing import Literal

from msgspec import Struct, field

from codriver.bridge.harness.findings import Finding
from codriver.bridge.harness.result import Check, Reason, Result, Step, Verdict, build_result
from codriver.bridge.harness.task import Task
from codriver.bridge.harness.verification.state import VerificationState
from codriver.bridge.models.protocol import Message, ModelResponse, ToolCall
from codriver.sandbox.protocol import FileStatus

FREE_NUDGE_COUNT = 2
MAX_RECENT_RECORDS = 32


class UserMessage(Struct, frozen=True):
    """Text from a person during a task. Only "talk" is data; the other kinds amend the task."""

    kind: Literal["order", "talk", "answer", "note"]
    author: str
    text: str
    # Increases with each message of a task.
    seq: int = 0


class FoundValue(Struct, frozen=True):
    """Text from the output of a step, which compaction keeps verbatim."""

    step_number: int
    source: str
    text: str
    # Whether the model has repeated it in a later response.
    is_used: bool = False


class CompactedHistory(Struct, frozen=True):
    """What compaction has extracted from the first `record_count` records of a task."""

    record_count: int = 0
    step_count: int = 0
    summary: str = ""
    values: tuple[FoundValue, ...] = ()
    open_failures: tuple["Failure", ...] = ()
    # The record index and step number of each command that was still running.
    running_steps: tuple[tuple[int, int], ...] = ()


class Failure(Struct, frozen=True, kw_only=True):
    """A failed command or call, with the programs and paths whose success would resolve it."""

    command: str
    exit_code: int | None
    # Completes "the command ...": "exited 126", "timed out".
    failure_kind: str = field(name="how")
    programs: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    # A read-only command or a call that did not run: any later change resolves it.
    is_recoverable: bool = field(default=False, name="slight")


class FilePage(Struct, frozen=True):
    """Part of a file as the model was shown it, from byte `offset` to byte `end`."""

    path: str
    offset: int
    end: int
    text: str


class ToolCallRecord(Struct, frozen=True, kw_only=True):
    """A step, with its failures and side effects."""

    step: Step
    # False for a call that was rejected, refused or malformed.
    ran: bool = True
    failures: tuple[Failure, ...] = ()
    changed: tuple[str, ...] = ()
    # Notes for the model, separate from the output, which a command controls.
    notes: tuple[str, ...] = ()
    page: FilePage | None = None
    # The resolved path of a file that the call wrote in full.
    written_path: str | None = None
    # The later calls of the same response, if this one failed.
    skipped: tuple[Step, ...] = ()
    # Set while the step's command still runs.
    command_id: str | None = None


class TaskState(Struct, kw_only=True):
    task: Task
    turn_budget: int = field(name="budget")
    turn_count: int = field(default=0, name="turns")
    nudge_count: int = field(default=0, name="nudges")
    malformed_count: int = field(default=0, name="malformed")
    token_count: int = field(default=0, name="tokens")
    cached_token_count: int = 0
    token_limit: int | None = None
    # The tokens of the last turn's request and response, which predict those of the next.
    last_turn_tokens: int = 0
    # Set at the start of the last turn that `token_limit` allows.
    is_token_limited: bool = False
    seconds: float = 0
    start_directory: str = field(default="", name="start")
    # The files named by the task that existed when it started.
    initial_files: dict[str, FileStatus] = field(default_factory=dict, name="before")
    # The task message comes first. The profile's preamble is prepended to each request.
    messages: list[Message] = []
    records: list[ToolCallRecord] = []
    checks: list[Check] = []
    # `len(records)` at the last nudge, and at the last reminder of the call syntax.
    nudged_at: int = 0
    reminded_at: int | None = None
    # What people ran while they drove, and how many of those entries the model has received.
    typed_commands: list[str] = field(default_factory=list, name="typed")
    reported_count: int = field(default=0, name="told")
    # The calls of the last response that have not run.
    pending_calls: list[ToolCall] = field(default_factory=list, name="pending")
    # Set while the first pending call awaits approval: the `Tool.target` that was previewed.
    approval_target: str | None = field(default=None, name="awaiting")
    # Whether that call passed the overwrite guard, which then runs again after approval.
    awaiting_checked: bool = False
    # By call id: how many identical calls followed it in the last response.
    duplicate_counts: dict[str, int] = {}
    # From the start of a call until its result message is added: the index of its record.
    started_record_index: int | None = None
    # `len(steps)`, in constant time.
    step_count: int = 0
    # `len(records)` at the last order or continuation. The breaker ignores earlier records.
    redirected_at: int = 0
    # Every user message except talk, and the `seq` of the last message that the model received.
    orders: list[UserMessage] = []
    last_message_seq: int = 0
    # The question that awaits an answer.
    question: str = ""
    # The scope that the model was last told, and the facts that supersede the task message's.
    scope: tuple[str, ...] | None = None
    latest_notes: list[str] = []
    history: CompactedHistory = CompactedHistory()
    findings: list[Finding] = []
    verification: VerificationState = field(default_factory=VerificationState)
    # Of each response that contained calls.
    call_log_probabilities: list[float | None] = []

    @property
    def steps(self) -> list[Step]:
        return [step for record in self.records for step in (record.step, *record.skipped)]

    @property
    def executed_records(self) -> list[ToolCallRecord]:
        return [record for record in self.records if record.ran]

    @property
    def recent_records(self) -> list[ToolCallRecord]:
        return self.records[max(self.redirected_at, len(self.records) - MAX_RECENT_RECORDS) :]

    @property
    def changed_paths(self) -> list[str]:
        return sorted({path for record in self.records for path in record.changed})

    @property
    def has_turns_left(self) -> bool:
        return self.turn_count < self.turn_budget and not self.is_out_of_tokens

    @property
    def log_probability(self) -> float | None:
        """The sum over the responses that contained calls, or None if one has no value."""
        values = [value for value in self.call_log_probabilities if value is not None]
        return sum(values) if 0 < len(values) == len(self.call_log_probabilities) else None

    @property
    def tokens_left(self) -> int | None:
        return None if self.token_limit is None else max(0, self.token_limit - self.token_count)

    @property
    def is_out_of_tokens(self) -> bool:
        return self.is_token_limited or self.tokens_left == 0

    def describe_budget(self) -> str:
        """Returns the limit that ends the task, such as "8 turns"."""
        if self.is_out_of_tokens:
            return f"{self.token_limit:,} tokens"
        return f"{self.turn_budget} turns"

    def reset_budget(self, max_turns: int, max_tokens: int | None) -> None:
        self.turn_budget, self.token_limit, self.is_token_limited = max_turns, max_tokens, False
        self.turn_count = self.nudge_count = self.token_count = self.cached_token_count = 0
        self.seconds, self.reminded_at, self.redirected_at = 0, None, len(self.records)

    def add_usage(self, response: ModelResponse) -> None:
        self.token_count += response.prompt_tokens + response.reply_tokens
        self.cached_token_count += response.cached_tokens

    def add_record(self, record: ToolCallRecord) -> None:
        self.records.append(record)
        self.step_count += 1

    def add_user_message(self, text: str) -> None:
        self.messages.append(Message("user", text))

    def allows_nudge(self, reason: Reason) -> bool:
        """After the free nudges, only a failed check earns one, and only if calls have run."""
        is_earned = reason is Reason.CHECK_FAILED and len(self.records) > self.nudged_at
        return self.has_turns_left and (self.nudge_count < FREE_NUDGE_COUNT or is_earned)

    def add_nudge(self, text: str) -> None:
        if self.nudge_count < FREE_NUDGE_COUNT:
            self.turn_count -= 1
        self.nudge_count += 1
        self.nudged_at = len(self.records)
        self.add_user_message(text)

    def allows_reminder(self) -> bool:
        """The call syntax is repeated at most once for each step."""
        return self.has_turns_left and self.reminded_at != len(self.records)

    def add_reminder(self, text: str) -> None:
        self.turn_count -= 1
        self.reminded_at = len(self.records)
        self.add_user_message(text)

    def to_result(self, verdict: Verdict) -> Result:
        return build_result(
            verdict,
            self.verification.report,
            iterations_used=self.turn_count,
            iteration_budget=self.turn_budget,
            nudges=self.nudge_count,
            steps=self.steps,
            checks=self.checks,
            findings=self.findings,
            log_probability=self.log_probability,
            changed=self.changed_paths,
            seconds=round(self.seconds, 3),
            tokens=self.token_count,
            cached_tokens=self.cached_token_count,
        )


class Paused(Struct, frozen=True):
    """A call awaits approval, or a question its answer. Pass `state` to `resume_task`."""

    state: TaskState
    tool: str = ""
    preview: str = ""

    @property
    def question(self) -> str:
        return self.state.question
