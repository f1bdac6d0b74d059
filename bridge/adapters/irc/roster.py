"""The nicks in an IRC channel, and their services accounts."""

import re
import string

from irctokens.line import Line

MAX_MENTIONS = 3
NICK = re.compile(r"[\w\[\]\\`^{|}-]+")
# The upper and lower case characters of each casemapping, besides the ASCII letters.
CASEMAPPINGS = {"rfc1459": ("[]\\~", "{}|^"), "rfc1459-strict": ("[]\\", "{}|")}


class Roster:
    def __init__(self) -> None:
        # Case-folded nick -> the account last seen with it.
        self.accounts: dict[str, str | None] = {}
        # Member id -> the nick of their last message, while they hold it.
        self.nicks: dict[str, str] = {}
        self._set_casemapping("rfc1459")

    def fold_case(self, name: str) -> str:
        return name.translate(self._lowercase_table)

    def is_same_name(self, first: str, second: str) -> bool:
        return self.fold_case(first) == self.fold_case(second)

    def apply_line(self, line: Line) -> None:
        match line.command, line.params:
            case "005", tokens:
                for token in tokens:
                    if token.startswith("CASEMAPPING="):
                        self._set_casemapping(token.partition("=")[2])
            case "353", [*_, names]:
                self.accounts |= {
                    self.fold_case(name.lstrip("~&@%+!")): None for name in names.split()
                }
            case "354", [_, nick, account]:
                self.accounts[self.fold_case(nick)] = None if account == "0" else account
            case "JOIN", _:
                self.accounts[self.fold_case(get_sender(line))] = get_tag(line, "account")
            case "NICK", [new_nick, *_]:
                self._remove_nick(get_sender(line))
                self.accounts[self.fold_case(new_nick)] = get_tag(line, "account")
            case (("PART" | "QUIT"), _):
                self._remove_nick(get_sender(line))
            case "KICK", [_, kicked, *_]:
                self._remove_nick(kicked)

    def record_speaker(self, nick: str, account: str | None, member_id: str) -> None:
        if (nick := self.fold_case(nick)) in self.accounts:
            self.accounts[nick], self.nicks[member_id] = account, nick

    def find_mentioned_accounts(self, text: str) -> list[str]:
        words = self.fold_case(text).split()
        return [name for name in self.accounts.values() if name and self.fold_case(name) in words]

    def suppress_highlights(self, text: str) -> str:
        """If `text` has over MAX_MENTIONS nicks, split each with word joiners."""
        mentioned = set(map(self.fold_case, NICK.findall(text))) & self.accounts.keys()
        if len(mentioned) <= MAX_MENTIONS:
            return text
        return NICK.sub(
            lambda m: "\u2060".join(m[0]) if self.fold_case(m[0]) in mentioned else m[0], text
        )

    def _remove_nick(self, nick: str) -> None:
        nick = self.fold_case(nick)
        self.accounts.pop(nick, None)
        self.nicks = {key: held_nick for key, held_nick in self.nicks.items() if held_nick != nick}

    def _set_casemapping(self, name: str) -> None:
        upper, lower = CASEMAPPINGS.get(name, ("", ""))
        self._lowercase_table = str.maketrans(
            string.ascii_uppercase + upper, string.ascii_lowercase + lower
        )


def get_sender(line: Line) -> str:
    return line.hostmask.nickname if line.source else ""


def get_tag(line: Line, name: str) -> str | None:
    return (line.tags or {}).get(name)
