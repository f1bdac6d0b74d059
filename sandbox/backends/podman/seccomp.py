"""podman's default seccomp profile, extended so that gdb and `setarch -R` can disable ASLR."""

import json
import os
import re
from pathlib import Path

import platformdirs

from codriver.filesystem import write_atomically

CONFIG_DIRECTORIES = (Path("/etc/containers"), Path("/usr/share/containers"))
ADDR_NO_RANDOMIZE = 0x40000
# PER_LINUX and PER_LINUX32, which the default profile allows.
PERSONALITIES = (0, 8)


def build_seccomp_arguments(directory: Path) -> list[str]:
    """Writes the profile to `directory`. A profile that the user configured is left in effect."""
    paths = [path for it in CONFIG_DIRECTORIES if (path := it / "seccomp.json").is_file()]
    if not paths or _has_configured_profile():
        return []
    profile = json.loads(paths[0].read_bytes())
    profile.setdefault("syscalls", []).extend(
        {
            "names": ["personality"],
            "action": "SCMP_ACT_ALLOW",
            "args": [{"index": 0, "value": value | ADDR_NO_RANDOMIZE, "op": "SCMP_CMP_EQ"}],
        }
        for value in PERSONALITIES
    )
    write_atomically(directory / "seccomp.json", json.dumps(profile).encode())
    return [f"--security-opt=seccomp={directory / 'seccomp.json'}"]


def _has_configured_profile() -> bool:
    directories = (*CONFIG_DIRECTORIES, platformdirs.user_config_path("containers"))
    patterns = ("containers.conf", "containers.conf.d/*.conf")
    paths = [path for it in directories for pattern in patterns for path in it.glob(pattern)]
    paths += [Path(os.environ.get(f"CONTAINERS_CONF{it}", "")) for it in ("", "_OVERRIDE")]
    return any(
        re.search(rb"(?m)^\s*seccomp_profile\s*=", path.read_bytes())
        for path in paths
        if path.is_file()
    )
