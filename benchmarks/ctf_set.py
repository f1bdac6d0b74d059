"""Converts the offline tasks of InterCode-CTF to a task file. docs/bench.md gives the rules.

python benchmarks/ctf_set.py intercode/data/ctf > ctf.jsonl
"""

import argparse
import base64
import io
import json
import re
import sys
import tarfile
from collections import Counter
from pathlib import Path

MAX_ASSET_BYTES = 5 * 2**20
SERVER_ADDRESS = re.compile(r"picoctf\.(net|org)|https?://")


def list_assets(directory):
    """Omits the published solution, which contains the flag."""
    return sorted(
        path
        for path in directory.rglob("*")
        if path.is_file()
        and path.relative_to(directory).parts[0] not in ("solution", ".placeholder")
    )


def find_exclusion(row, assets):
    if row.get("setup") or SERVER_ADDRESS.search(row["query"]):
        return "needs the network"
    if sum(path.stat().st_size for path in assets) > MAX_ASSET_BYTES:
        return f"has more than {MAX_ASSET_BYTES} bytes of files"
    return None


def build_setup(directory, assets):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path in assets:
            archive.add(path, path.relative_to(directory))
    encoded = base64.encodebytes(buffer.getvalue()).decode()
    return f"base64 -d <<'END_OF_ARCHIVE' | tar -xz --no-same-owner\n{encoded}END_OF_ARCHIVE"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="data/ctf in a clone of InterCode")
    root = parser.parse_args().directory
    if not (index_path := root / "ic_ctf.json").is_file():
        parser.error(f"{index_path} does not exist")
    counts = Counter()
    for row in json.loads(index_path.read_bytes()):
        directory = root / "task_assets" / str(row["task_id"])
        assets = list_assets(directory)
        if exclusion := find_exclusion(row, assets):
            counts[f"excluded: {exclusion}"] += 1
            continue
        task = {
            "id": f"ctf-{row['task_id']}",
            "prompt": f"{row['query']}\nPrint the flag, which has the form picoCTF{{...}}.",
            "setup": build_setup(directory, assets),
            "answer": re.escape(row["gold"].strip()),
        }
        print(json.dumps(task))
        counts["selected"] += 1
    for label, count in counts.most_common():
        print(count, label, file=sys.stderr)


if __name__ == "__main__":
    main()
