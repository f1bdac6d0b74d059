"""Names the scope formats of other tools, for the error that refuses them. No I/O.

Exports are not converted: their instructions, paths and regular expressions can restrict a target
in ways that a firewall cannot enforce.
"""

import csv
import re
from itertools import islice, pairwise, product

MAX_SUGGESTED_TARGETS = 8
# A title may precede the header row.
MAX_HEADER_LINE = 10
_OCTET_ITEM = r"(?:\*|[0-9]{1,3}|[0-9]{0,3}-[0-9]{0,3})"
_OCTET = rf"{_OCTET_ITEM}(?:,{_OCTET_ITEM})*"
_NMAP_PATTERN = re.compile(rf"{_OCTET}(?:\.{_OCTET}){{3}}")
_COLUMN_NAME = re.compile(r"[^\W\d][\w ()/?-]*")
_LIST_FORMAT = "to a text file, one per line, under `In scope:` or `Out of scope:`"


def describe_nmap_pattern(host: str, prefix: str, suffix: str) -> str | None:
    """The fix for an octet list or an inner range, with each target in `prefix` and `suffix`."""
    if not _NMAP_PATTERN.fullmatch(host):
        return None
    *network, last = host.split(".")
    if "," not in last and all(map(str.isdigit, network)):
        return None
    choices = [[value for item in it.split(",") for value in _expand_item(item)] for it in network]
    addresses = islice(product(*choices, last.split(",")), MAX_SUGGESTED_TARGETS + 1)
    targets = [prefix + ".".join(octets) + suffix for octets in addresses]
    problem = "nmap's octet lists and ranges are not supported; give each target separately"
    if len(targets) > MAX_SUGGESTED_TARGETS:
        return f"{problem}, as in {' '.join(targets[:2])} (`nmap -n -sL {host}` lists them all)"
    return f"{problem}: {' '.join(targets)}" if targets else None


def describe_export(text: str) -> str | None:
    """The format of `text` and the fix, if it is JSON or a table with a header row."""
    if re.match(r'\s*(\{\s*["}]|\[\s*["{])', text):
        if re.search(r'"(include|exclude)"\s*:', text) and re.search(r'"scope"\s*:', text):
            return (
                "is a Burp Suite JSON export, which is not supported. Copy the hosts of its "
                f"enabled `include` and `exclude` rules {_LIST_FORMAT}, as HOST:PORT or "
                "*.DOMAIN without regular expressions. A scope cannot exclude a path, only its host"
            )
        return f"is JSON, which is not supported. Copy its targets {_LIST_FORMAT}"
    lines = [line[:4096] for line in text.splitlines() if line.strip()][: MAX_HEADER_LINE + 1]
    for (header, row), delimiter in product(pairwise(lines), ",;\t"):
        columns = [it.strip() for it in next(csv.reader([header], delimiter=delimiter))]
        names = list(filter(None, columns))
        if len(names) > 1 and all(map(_COLUMN_NAME.fullmatch, names)) and delimiter in row:
            return (
                "is a CSV table with a header, such as a bug-bounty export, which is not "
                f"supported. Copy the column of hosts and URLs {_LIST_FORMAT} as each row's "
                "eligibility and instructions require, and omit other assets such as mobile apps"
            )
    return None


def _expand_item(item: str) -> list[str]:
    low, separator, high = item.replace("*", "-").partition("-")
    if not separator:
        return [item]
    return [str(value) for value in range(int(low or 0), int(high or 255) + 1)]
