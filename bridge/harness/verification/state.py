"""What the verifiers keep between the turns of a task. It is stored with the task's state."""

from msgspec import Struct

from codriver.bridge.harness.result import Verdict


class VerificationState(Struct, kw_only=True):
    # The model's last report, without its marker.
    report: str = ""
    # By path: the redacted text before the task changed the file, or None if it did not exist.
    original_texts: dict[str, str | None] = {}
    # The hash of the last review request, and its verdict. Equal evidence is not reviewed again.
    review_digest: str = ""
    review_verdict: Verdict | None = None
