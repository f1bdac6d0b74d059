"""Classifies the headings and comments of a scope file.

Only the closed lists of this module let a target be allowed. The exclusion phrases only make a
file stricter: text that is in neither list is an error wherever it could apply to a target.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from codriver.errors import UsageError
from codriver.sandbox.scope.targets import Target, parse_target

EXCLUDE_PHRASES = (
    r"out[ _-]of[ _-](?:scope|bounds)|not (?:in[ _-]scope|allowed)|exclu(?:de[ds]?|sions?)"
    r"|off[ -]limits|forbidden|prohibited|(?:black|block|deny)[ -]?list"
    r"|do(?: not|n['’]t) (?:test|scan|touch)"
)
ALLOW_PHRASES = r"in[ _-]scope|included?|allowed|(?:white|allow)[ -]?list"
HEADING_SUFFIX = r"(?: (?:hosts|targets|addresses|ips|systems|assets|domains))?"
# No combination of these words may express a negation, a restriction or third-party ownership.
_LABELS = """
    a the and for of in our scope target host address addresses ip ipv asset system domain
    subdomain network net subnet range segment vlan lan wan wifi wlan wireless vpn dmz cidr list
    office branch hq headquarters campus building floor site datacenter datacentre dc cloud
    aws azure gcp main primary secondary internal external public private corporate corp guest
    lab test testing staging dev development qa uat prod production management core edge perimeter
    server workstation desktop laptop machine box vm container cluster node device printer
    router switch switches firewall gateway proxy load balancer controller camera user
    web website webserver www app application webapp api portal shop store blog wiki intranet
    frontend backend service login admin mail email file storage backup database db sql
    dns http https ssh ftp smtp smb rdp ldap linux windows active directory port url wildcard
    engagement pentest penetration assessment audit project phase week q north south east west
    büro bureau oficina ufficio kantoor escritório serveur servidor netz netzwerk réseau
"""
LABEL_WORDS = frozenset(_LABELS.split())


def is_heading(phrases: str, text: str) -> bool:
    normalised = " ".join(text.lower().strip(' \t#*=-[]():.,;!"').split())
    return bool(re.fullmatch(f"(?:{phrases}){HEADING_SUFFIX}", normalised))


def is_allow_heading(text: str) -> bool:
    return is_heading(ALLOW_PHRASES, text) and "!" not in text


def has_exclusion_clause(comment: str) -> bool:
    """Whether a trailing comment excludes its target, as `# payroll, do not test` does."""
    clauses = re.split(r"[,;:.(!–—#/]|\s-", comment)
    return any(is_heading(EXCLUDE_PHRASES, clause) for clause in clauses)


def is_label(text: str) -> bool:
    """Whether `text` has only LABEL_WORDS, numbers after them, and separator characters."""
    separators = r"-{2,}|(?<=\w)(?:-| [-–—] )(?=\w)|\.$|[\s#*=_/,;:&()\[\]]"
    words = [word for word in re.split(separators, text.strip().lower()) if word]
    stems = [word.rstrip("0123456789") for word in words]
    return all(stems[:1]) and all(
        not stem or stem in LABEL_WORDS or stem.removesuffix("s") in LABEL_WORDS for stem in stems
    )


def is_label_heading(text: str) -> bool:
    """`Web servers:` is a heading, whereas `web` and `web, db` may be host names."""
    has_heading_form = re.fullmatch(r"[^:]*:|\[[^:]*\]|[=*-]{2}[^:]*", text)
    return is_heading("scope|targets", text) or bool(has_heading_form and is_label(text))


def find_targets(comment: str) -> Iterator[Target]:
    """The addresses and dotted host names in `comment`, except those of email addresses."""
    for token in re.findall(r"[\w.:/*@-]+", comment, re.ASCII):
        addresses = re.findall(r"(?:\d{1,3}\.){3}(?:\d{1,3}|\*)(?:/\d+|-[\d.]*\d)?", token[:256])
        for text in addresses or [token.rstrip(".:").lstrip("-")]:
            with suppress(UsageError):
                target = parse_target(text)
                if target.span or (has_domain(target) and "@" not in text):
                    yield target


def has_domain(target: Target) -> bool:
    """False for names such as `Exceptions` or `O.O.S.`, which can be headings."""
    return bool(re.search(r"\.[^.]{2,}$", target.name))
