"""Build hook: an editable install imports the top-level packages through symbolic links."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SymlinkCheckHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "editable" and not Path(self.root, "src/codriver/bridge").is_dir():
            raise SystemExit(
                "an editable install needs src/codriver/bridge to be a symbolic link; clone with "
                "`git clone -c core.symlinks=true`, or run `pip install .` without --editable"
            )
