"""Prints a seeded sample of InterCode-ALFA as a task file. docs/bench.md gives the rules.

pip install --no-deps --target alfa icalfa==0.3.6
python benchmarks/public_set.py alfa tuning > tuning.jsonl
python benchmarks/public_set.py alfa report > report.jsonl
"""

import argparse
import asyncio
import json
import random
import re
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from codriver.bridge import config
from codriver.sandbox.session import AsyncSandbox

SEED, MAX_ANSWER_LENGTH = 1, 300
# Indexes among the gradable rows, in the seeded order. The later rows are reserved.
SPLITS = {"tuning": range(40), "report": range(40, 70)}
ROOTS = "/testbed /system /backup /workspace"
# A gzip file contains its creation time, so only its name and mode count.
FILES_DIGEST = (
    f"{{ find {ROOTS} -mindepth 1 -printf '%p %y %m %U %G %l\\n'; "
    f"find {ROOTS} -type f ! -name '*.gz' -exec md5sum {{}} +; }} 2>/dev/null "
    "| LC_ALL=C sort | md5sum | cut -c-32"
)
# What these print depends on the machine, the clock, the network or the data set's own image.
MACHINE_DEPENDENT_PATTERN = re.compile(
    r"(?<![\w/.-])(apt|apt-cache|bind|cal|crontab|curl|date|df|dig|dpkg|du|env|free|getconf|getent"
    r"|history|host|hostname|ifconfig|ip|jobs|last|locale|lsblk|lscpu|lsmem|lsof|netstat|nproc"
    r"|nslookup|pidof|ping|printenv|prlimit|ps|pstree|route|service|ssh|swapon|sysctl|ulimit|uname"
    r"|uptime|vmstat|w|wall|wget|who)(?![\w/.-])"
    r"|/proc|/sys/|/etc|/usr|/var|/bin|/dev/(?!null)|\$[A-Z]{3,}|setup_nl2b"
)


class Excluded(Exception):
    pass


class Effect(NamedTuple):
    words: list[str]
    # None if no file changed.
    files: str | None


async def measure_effect(sandbox, setup, command):
    async def read_output(script):
        return (await sandbox.exec(script)).output.strip()

    await sandbox.exec(f"find {ROOTS} -mindepth 1 -delete; rmdir /testbed /system /backup\n{setup}")
    before, root_entries = await read_output(FILES_DIGEST), await read_output("ls -A /")
    result = await sandbox.exec(f"exec 2>/tmp/errors\n{command}", 10)
    after = await read_output(FILES_DIGEST)
    if await read_output("ls -A /") != root_entries:
        await sandbox.recreate()
        raise Excluded("writes outside the graded directories")
    if result.exit_code != 0 or await read_output("cat /tmp/errors"):
        raise Excluded("a reference command fails")
    return Effect(result.output.split(), after if after != before else None)


async def build_grader(sandbox, setup, row):
    if MACHINE_DEPENDENT_PATTERN.search(f"{row['gold']} ; {row['gold2']}"):
        raise Excluded("is about the machine")
    first = await measure_effect(sandbox, setup, row["gold"])
    second = await measure_effect(sandbox, setup, row["gold2"])
    if first.files != second.files:
        raise Excluded("the reference commands disagree")
    if not first.files:
        return {"answer": build_answer_pattern(row["query"], first.words, second.words)}
    await asyncio.sleep(1.1)
    if (await measure_effect(sandbox, setup, row["gold"])).files != first.files:
        raise Excluded("depends on the time")
    return {"check": f'[ "$({FILES_DIGEST})" = {first.files} ]'}


def build_answer_pattern(prompt, first, second):
    shared = set(first) & set(second)
    words = [word for word in first if word in shared]
    ordered = re.search(r"(?i)sort|order|reverse", prompt)
    if not first or not second:
        raise Excluded("has nothing to grade")
    if (
        shared not in (set(first), set(second))
        or ordered
        and words != [w for w in second if w in shared]
    ):
        raise Excluded("the reference commands disagree")
    if len(" ".join(shared)) > MAX_ANSWER_LENGTH:
        raise Excluded("prints more than a summary holds")
    if re.search(r"\d\d:\d\d", " ".join(shared)):
        raise Excluded("depends on the time")
    group_prefix, words = ("(?>", words) if ordered else ("(?=", sorted(shared))
    answer = "(?s)^" + "".join(
        rf"{group_prefix}.*?(?<!\w){re.escape(word)}(?!\w))" for word in words
    )
    if re.search(answer, prompt):
        raise Excluded("has nothing to grade")
    return answer


async def main(assets, indexes):
    rows = []
    for number in range(1, 6):
        script = (assets / f"docker/setup_nl2b_fs_{number}.sh").read_text()
        # One script would remove the shell's working directory, and one creates a file in it.
        script = script.replace("rm -rf /workspace\n", "")
        setup = f"(cd /tmp\n{script}\n) >/dev/null 2>&1; true"
        records = json.loads((assets / f"datasets/nl2bash_fs_{number}.json").read_text())
        rows += [(f"alfa-{number}-{index}", setup, row) for index, row in enumerate(records)]
    random.Random(SEED).shuffle(rows)
    counts = Counter()
    async with AsyncSandbox(config.load(allow=()).build_sandbox_spec()) as sandbox:
        for name, setup, row in rows:
            try:
                grader = await build_grader(sandbox, setup, row)
            except Excluded as reason:
                counts[f"excluded: {reason}"] += 1
                continue
            task = {"id": name, "prompt": row["query"], "setup": setup, "solution": row["gold"]}
            if counts["gradable"] in indexes:
                print(json.dumps(task | grader))
            counts["gradable"] += 1
            if counts["gradable"] == indexes.stop:
                break
    for label, count in counts.most_common():
        print(count, label, file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where the icalfa package was installed")
    parser.add_argument("split", choices=SPLITS)
    args = parser.parse_args()
    asyncio.run(main(args.directory / "icalfa/assets", SPLITS[args.split]))
