"""Extracts from a task's English text its files, their roles, and the expected kind of answer."""

import re
from functools import lru_cache
from typing import Literal

from msgspec import Struct

FileRole = Literal["input", "output", "other"]

MAX_NAMES = 24
URL = r"\w+://\S*[^\s.,;)?]"
NAME = re.compile(
    r"(?<![\w*$@.:/\\{-])(?:~?\.{0,2}/[\w.+-][\w.+/-]*|\.?[\w+-]+(?:/[\w.+-]+)*\.[A-Za-z][\w.]*"
    r"|[\w+-]+/[\w.+/-]*)(?![\w*@({])"
)
NOT_A_FILE = re.compile(
    r".*\.(com|org|net|io|edu|gov|local|lan|test|example|internal|invalid)|e\.g|i\.e|and/or"
    r"|[\d./]+|\d+/(tcp|udp)|[A-Z]+/[A-Z\d.]+|/dev/.*"
)
NOT_A_NAME = (
    r"(?!(?:a|an|and|as|at|in|into|is|it|its|of|or|on|to|the|that|then|this|with|for|from|under|new"
    r"|inside|has|have|holds?|contains?|uses?|tree|structure|where|which|names?|size|path|itself"
    r"|called|named|same|whole|current|home|parent|root|empty|git|hidden|largest|\w+ing)\b)"
)
DIRECTORY_NAME = re.compile(
    rf"\b(?:(?:folder|directory|dir|file) (?:called|named)|folder|directory) {NOT_A_NAME}"
    rf"([\w-]+)(?![\w/-]|\.\w)|\bthe {NOT_A_NAME}([\w-]+) (?:folder|directory)\b"
)
QUOTED = re.compile(r"""(?<!\w)(['"`])(\S(?:.*?\S)?)\1(?!\w)""")
NAME_QUALIFIERS = (
    r"(?:\b(?:a|an|the|new|empty|existing|text|python3?|bash|shell|executable|file|script|program"
    r"|folder|directory|path|archive|called|named)\s+)*[`'\"]?$"
)
CREATE_VERBS = r"create|write|generate|produce|touch|mkdir|(?:make|build|add|need)(?= an? )"
OUTPUT_VERBS = (
    r"save|write|store|put|copy|move|rename|pack|compress|archive|zip|tar|extract|unpack|export"
    r"|dump|convert|download|redirect|output|merge|combine|concatenate|join|back|decode|encode"
    r"|decrypt|encrypt|sort|append|create|generate|record|clone|list|collect"
)
INPUT_VERBS = (
    r"copy|move|rename|extract|unpack|unzip|decompress|compress|pack|read|run|execute|decode|encode"
    r"|decrypt|encrypt|fix|sort|convert|apply|restore|import|parse|source|up|of|from|in|on|does"
)
QUESTION = (
    r"\?|^(what|which|who|how|where|when|count)\b|\b(tell|show|give|get) me\b|\blet me know\b"
    r"|\bfind (out|which|what)\b|(^|and )report\b"
)
# An imperative with one step, which asks for something to be shown.
DISPLAY_REQUEST = (
    r"^(\w+ly )?(find|list|show|print|display|search|look|identify|calculate|compute|count|check"
    r"|crack)(e?s)?\b"
)
POLITE_REQUEST = r"^(can|could|would|will) you\b(.*?)\??$"
YES_OR_NO = (
    r"(^|[.,;:] )(is|are|does|do|did|has|have|can|was)\b(?!.*\b(wh\w+|how) ).*\?|\bwhether\b"
)
VERBS = (
    rf"{OUTPUT_VERBS}|make|run|execute|delete|remove|add|commit|tell|show|report|start|stop|check|decompress"
    r"|replace|change|set|count|print|fetch|find|read|gzip"
)
EXPECTED = (
    r"\b(?:should (?:be|return|give|print)|instead of) (\d+)\b|\bprints ([A-Z][a-z]+"
    rf"(?:,? (?!(?:and|then|when|if|on|to|in|with|for|followed|\w+ce|{VERBS})\b)[A-Z]?[a-z]+\b)*!?)"
)


class TaskAnalysis(Struct, frozen=True, kw_only=True):
    text: str
    names: dict[str, FileRole]
    protected: tuple[str, ...]
    # A value that the last command has to print.
    expected: str
    is_question: bool
    is_yes_or_no: bool

    @property
    def search_directory(self) -> str:
        """The directory in which a question says that its file is."""
        named = re.search(r"\b(?:under|below|beneath|somewhere in) (/[\w./-]*\w)", self.text)
        return named[1] if named and self.is_question else ""

    def has_words(self, pattern: str) -> bool:
        """Whether the task's prose, without its file names, has these words."""
        return bool(re.search(rf"\b(?:{pattern})\b", mask_names(self.text), re.I))


def mask_names(text: str) -> str:
    return NAME.sub(" FILE ", re.sub(URL, " URL ", text))


def asks_question(text: str) -> bool:
    text = re.sub(POLITE_REQUEST, r"\2", text.strip().lower())
    shows = re.search(DISPLAY_REQUEST, text) and not split_steps(text)[1:]
    return bool(
        re.search(QUESTION, text) or shows and not re.search(r"\b(to|into) FILE", mask_names(text))
    )


def split_steps(text: str) -> list[str]:
    return re.split(
        rf"[,;.]? (?:and )?then |; |(?:[,.:?]|,? and) (?=(?:{VERBS}) )", text, flags=re.I
    )


def find_file_names(text: str) -> list[tuple[str, int]]:
    """Returns the words that look like paths, each with its offset in `text`."""
    text = re.sub(URL, lambda url: " " * len(url[0]), text)
    found = []
    for quoted in QUOTED.finditer(text):
        if re.fullmatch(r"[\w -]+ [\w-]+\.[a-z]\w{1,3}", quoted[2]) and quoted[1] != "`":
            found.append((quoted[2], quoted.start(2)))
            text = text.replace(quoted[0], " " * len(quoted[0]))
    found += [(match[0].rstrip("."), match.start()) for match in NAME.finditer(text)]
    return [
        (name.rstrip("/") or name, offset)
        for name, offset in found
        if not NOT_A_FILE.fullmatch(name)
    ]


@lru_cache(maxsize=16)
def analyze_task(text: str) -> TaskAnalysis:
    directories = [
        (m[m.lastindex or 0], m.start(m.lastindex or 0)) for m in DIRECTORY_NAME.finditer(text)
    ]
    names: dict[str, FileRole] = {}
    for name, offset in sorted(find_file_names(text) + directories, key=lambda found: found[1])[
        :MAX_NAMES
    ]:
        names.setdefault(name, _classify_role(text[max(0, offset - 200) : offset].lower()))
    lowered = text.strip().lower()
    is_question = asks_question(split_steps(text)[-1]) or (
        asks_question(text) and "output" not in names.values()
    )
    return TaskAnalysis(
        text=text,
        names=names,
        protected=_find_protected_names(text, names),
        expected=expected[1] or expected[2] if (expected := re.search(EXPECTED, text)) else "",
        is_question=is_question,
        is_yes_or_no=is_question and bool(re.search(YES_OR_NO, lowered)),
    )


def _classify_role(before: str) -> FileRole:
    sentence = re.split(r"[.?!;] |\n", before)[-1]
    if re.search(r"\b(if|unless|not|never|how|would|without)\b|n't", sentence.split(",")[-1][-60:]):
        return (
            "other"
            if not re.search(rf"\b({OUTPUT_VERBS})\b.*\b(to|into) {NAME_QUALIFIERS}", sentence)
            else "output"
        )
    clause = split_steps(sentence)[-1]
    if (
        re.search(rf"\b({CREATE_VERBS})\s+{NAME_QUALIFIERS}", clause)
        or re.search(rf"\b({OUTPUT_VERBS})\b.*\b(to|into|as)\s+{NAME_QUALIFIERS}", clause)
        or re.search(
            rf"\b(save|store|put|write|record|list) (\S+ ){{1,8}}in\s+{NAME_QUALIFIERS}", clause
        )
    ):
        return "output"
    is_destination = re.search(
        rf"\b({CREATE_VERBS}|save|store|put)\b.*\b(in|on)\s+{NAME_QUALIFIERS}", clause
    )
    return (
        "input"
        if re.search(rf"\b({INPUT_VERBS})\s+{NAME_QUALIFIERS}", clause) and not is_destination
        else "other"
    )


def _find_protected_names(text: str, names: dict[str, FileRole]) -> tuple[str, ...]:
    prohibition = (
        r"(?:(?:do not|don't|never|without|must not) "
        r"(?:edit|modif|chang|touch|alter|delet|remov)\w*"
        r"(?: or \w+)?|leav(?:e|ing)(?= \S+ (?:\w+ )?(?:alone|untouched|unchanged|as it is)))"
        r" (?:the )?(?:file |script )?(\S+)"
    )
    inputs = [name for name, role in names.items() if role == "input"]
    found = []
    for target in re.findall(prohibition, text, re.I):
        target = target.rstrip(".,;)").strip("`'\"")
        if target in names:
            found.append(target)
        elif target in ("it", "script", "original") and len(inputs) == 1:
            found += inputs
    return tuple(found)
