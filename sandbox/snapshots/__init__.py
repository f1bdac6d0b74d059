"""Snapshots of a sandbox's files: all of /workspace, and the rest as it differs from the image.

`transfer` gets a `listing` from the sandbox, a `manifest` records how that differs from the image,
and the `chunk_store` keeps the contents. `capture` is one pass of those steps, and `history` takes
and restores snapshots with them. A `file_scan` compares metadata, and copies nothing.
"""

from codriver.sandbox.snapshots.history import Snapshots

__all__ = ["Snapshots"]
