"""Every case in tests/cases/shell.jsonl, each in a new shell in an empty /workspace."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).parents[2] / "cases"


def load_cases():
    lines = [line for path in sorted(CASES.glob("shell*.jsonl")) for line in path.open()]
    return [pytest.param(case["steps"], id=case["id"]) for case in map(json.loads, lines)]


@pytest.mark.parametrize("steps", load_cases())
async def test_shell_case(clean_sandbox, steps):
    for step in steps:
        result = await clean_sandbox.run(step["command"], step.get("timeout", 20))
        description = f"{step['command'][:80]!r} gave {result.exit_code}, {result.output[:300]!r}"
        if step.get("exit") == "timeout":
            assert result.timed_out and result.exit_code is None, description
        elif step.get("exit") == "nonzero":
            assert result.exit_code not in (0, None), description
        elif "exit" in step:
            assert result.exit_code == step["exit"], description
        if "output" in step:
            assert result.output.rstrip("\n") == step["output"].rstrip("\n"), description
        assert all(text in result.output for text in step.get("contains", ())), description
        assert not any(text in result.output for text in step.get("lacks", ())), description
