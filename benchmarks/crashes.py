"""Kills `codriver chat` at random points, and audits the log against what really ran.

python -m benchmarks.crashes [--kills 50] [--seed 1]
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.crashing import audit_recovery, run_until_killed
from tests.support.process import remove_persistent_sandboxes
from tests.support.scripted import ScriptedModel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    phases = rng.choices(["start", "tasks", "approvals", "undo"], [2, 4, 2, 2], k=args.kills)
    with tempfile.TemporaryDirectory() as directory, ScriptedModel() as model:
        home = Path(directory)
        try:
            printed = [run_until_killed(home, model, *run, rng) for run in enumerate(phases)]
            counts, faults = audit_recovery(home, model, printed)
        finally:
            remove_persistent_sandboxes(home)
    kills = Counter(f"kills during {phase}" for phase in phases)
    print("| What | Count |\n|---|---|")
    for label, count in (dict(sorted(kills.items())) | counts | {"faults": len(faults)}).items():
        print(f"| {label} | {count} |")
    print("\n".join(faults))
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
