"""The state machine of one task. It is the only owner of a stop request."""

import asyncio
from collections.abc import Callable, Coroutine
from enum import Enum, auto

from codriver.bridge.harness.result import Verdict
from codriver.bridge.harness.state import Paused


class Phase(Enum):
    NEW = auto()
    RUNNING = auto()
    PAUSED = auto()
    STOPPING = auto()
    FINISHED = auto()


TRANSITIONS: dict[Phase, tuple[Phase, ...]] = {
    Phase.NEW: (Phase.RUNNING, Phase.STOPPING),
    Phase.RUNNING: (Phase.PAUSED, Phase.STOPPING, Phase.FINISHED),
    Phase.PAUSED: (Phase.RUNNING, Phase.STOPPING),
    Phase.STOPPING: (Phase.FINISHED,),
    Phase.FINISHED: (),
}


class TaskLifecycle:
    def __init__(self) -> None:
        self.phase = Phase.NEW
        self.stop_verdict: Verdict | None = None
        self._worker: asyncio.Task[Verdict | Paused] | None = None

    def request_stop(self, verdict: Verdict) -> None:
        """Cancels the work in progress. Has no effect on a stopping or finished task."""
        if Phase.STOPPING in TRANSITIONS[self.phase]:
            self._enter_phase(Phase.STOPPING)
            self.stop_verdict = verdict
            if self._worker:
                self._worker.cancel()

    async def run_worker(
        self, work: Callable[[], Coroutine[None, None, Verdict | Paused]]
    ) -> Verdict | Paused:
        """Runs `work` until it pauses or finishes. A stop request overrides its outcome."""
        if self.phase is Phase.STOPPING and self.stop_verdict:
            self._enter_phase(Phase.FINISHED)
            return self.stop_verdict
        self._enter_phase(Phase.RUNNING)
        self._worker = asyncio.create_task(work())
        outcome = None
        try:
            outcome = await self._worker
            return (outcome := self.stop_verdict or outcome)
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self.stop_verdict is None or (caller and caller.cancelling()):
                raise
            return self.stop_verdict
        finally:
            self._enter_phase(Phase.PAUSED if isinstance(outcome, Paused) else Phase.FINISHED)

    def _enter_phase(self, phase: Phase) -> None:
        if phase not in TRANSITIONS[self.phase]:
            raise RuntimeError(f"a task cannot go from phase {self.phase.name} to {phase.name}")
        self.phase = phase
