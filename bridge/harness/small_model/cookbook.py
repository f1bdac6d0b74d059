"""Finds the worked examples that are nearest to a task, by the rare words that they share."""

import math
import re
from collections import Counter
from functools import cache, lru_cache
from itertools import pairwise

from msgspec import Struct

from codriver import prompts
from codriver.bridge.harness.shell_syntax import parse_commands
from codriver.bridge.harness.small_model import task_analysis

EXAMPLE_COUNT = 3
# An example that scores below this fraction of the best score misleads the model.
MIN_SCORE_RATIO = 0.68
STOP_WORD = re.compile(
    "an?|the|and|it|its|me|my|please|is|are|was|that|there|s|do|does|did|have|has|i|you|can|tell"
    "|result|for|with|of|on|at|be|this|them|their|then"
)
# Extensions that say what kind of work a file needs.
SIGNIFICANT_EXTENSION = r"\.(csv|json|py|sh|gz|tgz|tar|zip|log|conf|cfg|ini|env|yml|yaml|toml)\b"
# In a command as well as in its task, but not as a value.
IDIOM_WORDS = {
    *("localhost", "http", "file", "for", "print", "open", "gzip", "zero", "exit", "code"),
    *("line", "list", "title", "valid", "key", "same", "true", "off"),
}
EXTENSION = r"(?<= )\*?\.\w+(?= )"
# Stems that say too little to choose a recipe by.
VAGUE_VERBS = {"creat", "sav", "run", "show", "list", "check", "report"}
PAIR_WEIGHT = 0.4
KEYWORD_WEIGHT = 0.8
VERB_WEIGHT = 1.5
# For whether it asks or orders, and for its kind of file.
KIND_WEIGHT = 1.5
# A recipe's words that the task lacks ("not empty", "in place") make it do something else.
EXTRA_PENALTY = 0.3


class Recipe(Struct, frozen=True):
    task: str
    keywords: str
    sample: tuple[str, ...]
    command: str


@cache
def load_recipes() -> list[Recipe]:
    found = []
    for block in prompts.read_prompt_file("cookbook.txt").split("\n\n"):
        if block.startswith("? "):
            rows = block.strip().split("\n")
            task, keywords, sample = (
                [row[2:] for row in rows if row.startswith(prefix)] for prefix in ("? ", "~ ", "< ")
            )
            command = "\n".join(rows[len(task + keywords + sample) :])
            found.append(Recipe(task[0], " ".join(keywords), tuple(sample), command))
    return found


@lru_cache(maxsize=16)
def find_nearest_recipes(task: str) -> tuple[Recipe, ...]:
    """Returns the best match first. A step that it does not cover gets its own recipe."""
    ranked = _rank_recipes(task)
    chosen = ranked[:1]
    steps = task_analysis.split_steps(task)
    for step in steps[:4] if steps[1:] else ():
        covered = VAGUE_VERBS.union(*(_extract_stems(f"{r.task} {r.keywords}") for r in chosen))
        if not covered.issuperset(_extract_stems(step)[:1]):
            chosen += _rank_recipes(step)[:1]
    return tuple(dict.fromkeys(chosen + ranked))[: max(EXAMPLE_COUNT, len(chosen))]


def _rank_recipes(text: str) -> list[Recipe]:
    gains, costs = build_index()
    scores = [-cost for cost in costs]
    for term in _weigh_terms(text):
        for index, gain in gains.get(term, {}).items():
            scores[index] += gain
    best = sorted(enumerate(scores), key=lambda scored: -scored[1])[:EXAMPLE_COUNT]
    return [load_recipes()[index] for index, score in best if score >= best[0][1] * MIN_SCORE_RATIO]


@cache
def build_index() -> tuple[dict[str, dict[int, float]], list[float]]:
    """Returns each term's score by recipe index, and each recipe's initial penalty."""
    described = [_weigh_terms(_mask_values(recipe)) for recipe in load_recipes()]
    known = [
        dict.fromkeys(
            _extract_stems(f"{recipe.keywords} {recipe.command.split()[0]}"), KEYWORD_WEIGHT
        )
        | terms
        for recipe, terms in zip(load_recipes(), described, strict=True)
    ]
    recipe_counts = Counter(term for terms in known for term in terms)
    gains: dict[str, dict[int, float]] = {}
    costs = [0.0] * len(known)
    for index, terms in enumerate(known):
        for term, weight in terms.items():
            gain = weight * math.log(len(known) / recipe_counts[term])
            refund = EXTRA_PENALTY * gain * (term in described[index] and " " not in term)
            refund *= 3 if term == "GIT" else 1
            gains.setdefault(term, {})[index] = gain + refund
            costs[index] += refund
    return gains, costs


def find_task_values(recipe: Recipe) -> set[str]:
    """The names and values that a recipe's command takes from its task."""
    programs = {
        word for command in parse_commands(recipe.command) for word in command.program.split()
    }
    return find_literals(recipe.task) & find_literals(recipe.command) - programs


def find_literals(text: str) -> set[str]:
    return set(re.findall(r"(?<![\w-])\w[\w.]+\w", text)) - IDIOM_WORDS


def _mask_values(recipe: Recipe) -> str:
    task_values = find_task_values(recipe)
    return re.sub(
        r"(?<![\w./])\w+(?![\w./]*\w)",
        lambda m: "FILE" if m[0] in task_values else m[0],
        recipe.task,
    )


def _weigh_terms(text: str) -> dict[str, float]:
    prose = task_analysis.mask_names(text)
    words = _extract_stems(re.sub(f"{EXTENSION}|{task_analysis.QUOTED.pattern}", " ", prose))
    extensions = " ".join(re.findall(SIGNIFICANT_EXTENSION, re.sub(task_analysis.URL, "", text)))
    kinds = {
        "?" if task_analysis.asks_question(text) else "!": True,
        "WHETHER": task_analysis.analyze_task(text).is_yes_or_no,
        "LITERAL": task_analysis.analyze_task(text).expected,
        "SPACED": any(" " in name for name, _ in task_analysis.find_file_names(text)),
        "EXTENSION": re.search(EXTENSION, prose),
        "GIT": re.search(r"(?i)\b(git|repo(sitory)?|branch|commit\w*)\b", prose),
    } | {f".{word}": True for word in _extract_stems(extensions)}
    terms = dict.fromkeys(map(" ".join, pairwise(words)), PAIR_WEIGHT) | dict.fromkeys(words, 1.0)
    terms |= {verb: VERB_WEIGHT for verb in words[:1] if "!" in kinds and verb not in VAGUE_VERBS}
    return terms | {kind: KIND_WEIGHT for kind, is_present in kinds.items() if is_present}


def _extract_stems(text: str) -> list[str]:
    words = re.findall(r"sha-\d+|[a-z][a-z\d]*", text.lower())
    stems = (_stem_word(word) for word in words if not STOP_WORD.fullmatch(word))
    return [_load_synonyms().get(stem, stem) for stem in stems]


def _stem_word(word: str) -> str:
    return re.sub(r"(?<=...)(ing|ed|es|e|(?<!s)s|ly)$", "", word)


@cache
def _load_synonyms() -> dict[str, str]:
    rows = [list(map(_stem_word, row.split())) for row in prompts.load_table("coach")["synonyms"]]
    return {word: row[0] for row in rows for word in row}
