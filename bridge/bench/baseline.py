"""The plain tool loop that benchmarks compare with: no hints, and `DONE:` is trusted."""

from msgspec.structs import replace

from codriver.bridge.config import Settings
from codriver.bridge.harness.profile import ModelProfile, RunConfig
from codriver.bridge.harness.result import Reason, Verdict
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.verification import completion
from codriver.bridge.harness.verification.exit_status import build_failure_verdict
from codriver.bridge.harness.verification.verifier import VerificationContext
from codriver.bridge.models.protocol import ModelCapabilities
from codriver.bridge.run_config import build_run_config
from codriver.sandbox.protocol import FileStatus, TaskSandbox


def build_baseline_config(settings: Settings) -> RunConfig:
    return replace(
        build_run_config(settings),
        select_profile=lambda capabilities, _: BaselineProfile(capabilities),
    )


class BaselineProfile(ModelProfile):
    is_basic = True

    def __init__(self, capabilities: ModelCapabilities) -> None:
        super().__init__(capabilities)
        self.verifiers = [completion.verify_not_truncated, verify_last_exit_code]

    async def stat_initial_files(
        self, state: TaskState, sandbox: TaskSandbox
    ) -> dict[str, FileStatus]:
        return {}

    def explain_failures(self, record: ToolCallRecord, sandbox: TaskSandbox) -> list[str]:
        return []

    async def build_feedback(self, state: TaskState, sandbox: TaskSandbox) -> list[str]:
        return []


async def verify_last_exit_code(context: VerificationContext) -> Verdict | None:
    """Trusts a marker. Without one, only the last call's exit code counts."""
    if context.marker == "BLOCKED":
        return Verdict(Reason.BLOCKED, f"blocked: {context.claim}")
    if context.marker != "DONE":
        if not context.state.records:
            return await completion.verify_tool_ran(context)
        last_record = context.state.records[-1]
        if last_record.step.exit_code != 0 and last_record.failures:
            return build_failure_verdict(context.state, last_record.failures[-1], [])
        if completion.is_filler(context.claim):
            return completion.build_stalled_verdict()
    verdict = await completion.verify_no_unexecuted_call(context)
    return verdict or Verdict(Reason.COMPLETED, context.claim)
