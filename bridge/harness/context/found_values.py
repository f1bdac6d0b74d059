"""Selects, by structure alone, the output that compaction keeps verbatim."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from codriver.bridge.harness.context.messages import shorten_line
from codriver.bridge.harness.result import Step
from codriver.bridge.harness.state import FoundValue
from codriver.bridge.harness.tools.registry import describe_call

# An output or a line of up to this length is kept whole.
MAX_VALUE_LENGTH = 240
MAX_SOURCE_LENGTH = 60
MAX_VALUES_PER_STEP = 6
# The characters that the prompt adds to each value.
VALUE_OVERHEAD = 16
WORD = re.compile(r"[\w@./:+-]{4,}")
DIGIT_WORD = re.compile(r"\b[^\W\d]*+\d\w*")
# A word with a digit, `name=value`, `name: value`, `name{value}`, a URL or an address.
VALUE = re.compile(r"\d|\w ?[=:] ?\S|\w[{@]\w")
OPAQUE_WORD = re.compile(r"(?<![\w-])(?=[\w-]*\d)(?=[\w-]*[^\W\d])[\w-]{6,}|\w\{\w|\d\.\d+\.\d")


def extract_values(step_number: int, step: Step, model_words: set[str]) -> Iterator[FoundValue]:
    """Yields a short output whole, and otherwise its most distinctive lines."""
    if step.not_run or not (output := step.output.strip()):
        return
    subject = describe_call(step.tool, step.arguments).subject or step.tool
    texts = [output] if len(output) <= MAX_VALUE_LENGTH else _select_lines(output, model_words)
    for text in texts:
        if text not in subject:
            yield FoundValue(step_number, shorten_line(subject, MAX_SOURCE_LENGTH), text)


def retain_values(
    values: Iterable[FoundValue], model_words: set[str], max_length: int
) -> tuple[FoundValue, ...]:
    """Returns the values that fit in `max_length` characters.

    Values of the most common shape are evicted first, then those that the model never repeated.
    Within a group the middle one goes, so the earliest and the latest remain longest.
    """
    unique_values: dict[str, FoundValue] = {}
    for value in values:
        is_used = value.is_used or not model_words.isdisjoint(_find_value_words(value))
        unique_values.setdefault(value.text, replace(value, is_used=is_used))
    groups: dict[str, list[FoundValue]] = defaultdict(list)
    for value in unique_values.values():
        groups[_get_shape(value.text)].append(value)
    excess = sum(map(_get_length, unique_values.values())) - max_length
    while excess > 0:
        largest_group = max(groups.values(), key=len)
        candidates = largest_group if len(largest_group) > 2 else list(unique_values.values())
        first, *later = candidates
        candidates = [value for value in later if not value.is_used] or later or [first]
        evicted = candidates[(len(candidates) - 1) // 2]
        groups[_get_shape(evicted.text)].remove(evicted)
        excess -= _get_length(unique_values.pop(evicted.text))
    return tuple(unique_values.values())


def find_words(text: str) -> set[str]:
    return {word.strip("./:-") for word in WORD.findall(text)}


def _select_lines(output: str, model_words: set[str]) -> list[str]:
    lines = list(dict.fromkeys(_split_long_lines(output)))
    shape_counts = Counter(map(_get_shape, lines))

    def get_rank(line: str) -> tuple[bool, int, bool, bool]:
        is_used = any(map(VALUE.search, model_words & find_words(line)))
        shape_count = shape_counts[_get_shape(line)]
        return not is_used, shape_count, not OPAQUE_WORD.search(line), not VALUE.search(line)

    selected = set(sorted(lines, key=get_rank)[:MAX_VALUES_PER_STEP])
    return [line for line in lines if line in selected]


def _split_long_lines(output: str) -> Iterator[str]:
    """A long line, such as minified JSON, is split between words."""
    for line in filter(None, map(str.strip, output.splitlines())):
        while len(line) > MAX_VALUE_LENGTH:
            end = max(line.rfind(separator, 0, MAX_VALUE_LENGTH) for separator in " ,>") + 1
            yield line[: end or MAX_VALUE_LENGTH]
            line = line[end or MAX_VALUE_LENGTH :]
        yield line


def _find_value_words(value: FoundValue) -> set[str]:
    return set(filter(VALUE.search, find_words(value.text))) - find_words(value.source)


def _get_shape(text: str) -> str:
    return DIGIT_WORD.sub("0", text)


def _get_length(value: FoundValue) -> int:
    return len(value.text.encode(errors="replace")) + len(value.source) + VALUE_OVERHEAD
