"""Packs modules into one script that is sent at each start, so an image needs none of our code."""

import functools
import json
from pathlib import Path

AGENT_DIRECTORY = Path(__file__).parents[1] / "agent"
# The container's command. Persistent containers store it, so its input format cannot change.
BOOTSTRAP_SOURCE = """
import json, sys, types
sys.modules["ssl"] = None  # unused, and slow to import
for name, source in json.loads(sys.stdin.buffer.readline()):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
module.main()
"""
_IMPORTER_SOURCE = """
import sys
class Importer:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "codriver":
            if any(f"{module}.".startswith(f"{name}.") for module in SOURCES):
                return type(sys.__spec__)(name, self, is_package=True)
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        exec(compile(SOURCES.get(module.__name__, ""), module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Importer())
"""


def build_program(entry_module: str, *other_modules: str) -> str:
    """A script that makes these modules importable, and calls `entry_module.main()`."""
    root = Path(__file__).parents[3]
    sources = {
        name: (root / f"{name.replace('.', '/')}.py").read_text("utf-8")
        for name in (entry_module, *other_modules)
    }
    return f"SOURCES = {sources!r}{_IMPORTER_SOURCE}from {entry_module} import main\nmain()\n"


@functools.cache
def build_agent_bundle() -> bytes:
    """The line of input that BOOTSTRAP_SOURCE reads."""
    names = ["output", "redaction", "rpc.frames", "rpc.server"]
    names += [f"agent.{path.stem}" for path in AGENT_DIRECTORY.glob("[!_]*.py")]
    program = build_program(*(f"codriver.sandbox.{name}" for name in ("agent.main", *names)))
    return json.dumps([["bundle", program]]).encode() + b"\n"
