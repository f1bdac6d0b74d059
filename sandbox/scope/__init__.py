"""The network scope of a sandbox.

`targets` and `file_parser` parse a scope, `address_policy` converts it to address ranges, and
`nftables` formats those as rules. `network` runs the firewall sidecar, and `enforcer` updates it.
"""

from codriver.sandbox.scope.file_parser import read_scope_file
from codriver.sandbox.scope.spelling import check_spelling
from codriver.sandbox.scope.targets import PACKAGES, format_scope, normalise_targets

__all__ = ["PACKAGES", "check_spelling", "format_scope", "normalise_targets", "read_scope_file"]
