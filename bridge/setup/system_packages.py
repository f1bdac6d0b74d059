"""Checks podman, and installs it and its dependencies with the system's package manager."""

import getpass
import os
import re
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from codriver.bridge.config import Settings
from codriver.bridge.setup.scope_check import verify_scope
from codriver.bridge.setup.steps import CheckResult, run_as_root, run_command
from codriver.errors import ServiceError
from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.protocol import parse_size
from codriver.sandbox.session import AsyncSandbox

# Another apt process may hold the lock, as on a machine that has just booted.
APT = ("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-o", "DPkg::Lock::Timeout=600")
# Each manager's install command, and podman's packages. runc works on kernels that crun rejects.
# podman 4 connects containers with slirp4netns and iptables, and podman 5 with passt and nftables.
PACKAGE_MANAGERS = {
    "apt-get": (
        (*APT, "install", "-y", "--no-install-recommends"),
        "podman runc catatonit uidmap slirp4netns passt fuse-overlayfs iptables nftables "
        "dbus-user-session",
    ),
    "dnf": (
        ("dnf", "install", "-y"),
        "podman runc shadow-utils slirp4netns passt fuse-overlayfs nftables",
    ),
    "pacman": (
        ("pacman", "-S", "--needed", "--noconfirm"),
        "podman runc catatonit slirp4netns passt fuse-overlayfs nftables",
    ),
    "brew": (("brew", "install"), "podman"),
}
RUNTIME_PROGRAMS = ("runc", "catatonit", "nft")
# podman's default of 2 GiB is below a sandbox's memory limit.
MACHINE_MEMORY_OVERHEAD_MIB = 1024
SBIN_DIRECTORIES = ("/usr/sbin", "/sbin")
ID_FILES = (Path("/etc/subuid"), Path("/etc/subgid"))
ID_COUNT = 65536


def create_podman_client(settings: Settings) -> Podman:
    return Podman(settings.build_sandbox_spec().podman_url)


async def check_podman(settings: Settings) -> CheckResult:
    if missing := _find_missing_programs(settings):
        return _plan_podman_install(f"not installed: {', '.join(missing)}")
    try:
        podman = create_podman_client(settings)
        version = await podman.run_command("version", "--format", "{{.Client.Version}}")
        uid_map = await podman.run_command("info", "--format", "{{.Host.IDMappings.UIDMap}}")
    except ServiceError as error:
        if sys.platform == "darwin" and not settings.build_sandbox_spec().podman_url:
            return CheckResult("podman's virtual machine is not running", plan="start it (1 GB)")
        return CheckResult(str(error))
    if _is_rootless(settings) and uid_map.count(b"{") < 2:
        return CheckResult(
            "this user has no subordinate ids, which a rootless container needs",
            plan="add a range to /etc/subuid and /etc/subgid, with sudo",
        )
    return CheckResult(version.decode().strip() + ", rootless" * _is_rootless(settings), ok=True)


async def repair_podman(settings: Settings) -> None:
    if _find_missing_programs(settings):
        await install_podman(settings)
    if (await check_podman(settings)).ok:
        return
    if sys.platform == "darwin":
        if not (await Podman().run_command("machine", "list", "--quiet")).strip():
            memory_mib = (parse_size("memory", settings.memory) >> 20) + MACHINE_MEMORY_OVERHEAD_MIB
            await run_command("podman", ["podman", "machine", "init", f"--memory={memory_mib}"])
        await run_command("podman", ["podman", "machine", "start"])
    elif _is_rootless(settings):
        user = getpass.getuser()
        if ids := find_free_id_range(user, [p.read_text() for p in ID_FILES if p.exists()]):
            command = ["usermod", "--add-subuids", ids, "--add-subgids", ids, user]
            await run_as_root("podman", command)
        await Podman().run_command("system", "migrate")  # Otherwise podman keeps the old ids.


async def check_sandbox(settings: Settings) -> CheckResult:
    """Start an ephemeral sandbox with a firewall sidecar, as a room would, and test its scope."""
    with TemporaryDirectory() as home:
        spec = replace(settings.build_sandbox_spec(guarded=True), home=Path(home), allow=())
        try:
            async with AsyncSandbox(spec) as sandbox:
                result = await sandbox.run("true", 60)
                if result.exit_code != 0:
                    return CheckResult(f"its shell does not work ({result.output}); check --image")
                details = await verify_scope(sandbox)
        except ServiceError as error:
            if missing := _find_missing_runtime_programs(settings):
                return _plan_podman_install(f"{error}; not installed: {', '.join(missing)}")
            return CheckResult(str(error))
    text = f"starts, runs {sandbox.system}, and enforces its scope"
    return CheckResult(text, ok=True, details=details)


async def install_podman(_: Settings) -> None:
    manager = _find_package_manager()
    assert manager
    await install_packages("podman", *PACKAGE_MANAGERS[manager][1].split())


async def install_packages(job: str, *packages: str) -> None:
    manager = _find_package_manager()
    assert manager
    if manager == "apt-get":
        await update_apt_index(job)
    command = [*PACKAGE_MANAGERS[manager][0], *packages]
    await (run_command if manager == "brew" else run_as_root)(job, command)


async def update_apt_index(job: str) -> None:
    # An unreachable third-party source fails the update, but not the install that follows.
    await run_as_root(job, ["sh", "-c", "apt-get update || true"])


def find_free_id_range(user: str, files: list[str]) -> str | None:
    """Return a range above all allocated ones, or None if `user` has one in both `files`."""
    ranges = re.findall(r"(?m)^([^:\n]+):(\d+):(\d+)", "\n".join(files))
    if sum(owner == user for owner, _, _ in ranges) >= len(ID_FILES):
        return None
    first = max([100_000] + [int(start) + int(count) for _, start, count in ranges])
    return f"{first}-{first + ID_COUNT - 1}"


def _plan_podman_install(problem: str) -> CheckResult:
    if not (manager := _find_package_manager()):
        return CheckResult(f"{problem}; install podman and runc with this system's package manager")
    sudo = "sudo " if os.geteuid() and manager != "brew" else ""
    packages = PACKAGE_MANAGERS[manager][1]
    return CheckResult(problem, plan=f"install {packages} with {sudo}{manager} (about 60 MB)")


def _find_missing_programs(settings: Settings) -> list[str]:
    requirements = [["podman"]]
    if _is_rootless(settings):
        requirements += [["newuidmap"], ["slirp4netns", "pasta"]]
    return [
        alternatives[0] for alternatives in requirements if not any(map(shutil.which, alternatives))
    ]


def _find_missing_runtime_programs(settings: Settings) -> list[str]:
    """The absent programs that podman may need, depending on its version and configuration."""
    if not _is_local(settings):
        return []
    needs_pasta = _is_rootless(settings) or settings.network == "pasta"
    # podman also searches the sbin directories, which a user's PATH may lack.
    path = os.pathsep.join([*os.get_exec_path(), *SBIN_DIRECTORIES])
    programs = [*RUNTIME_PROGRAMS, *["pasta"] * needs_pasta]
    return [program for program in programs if not shutil.which(program, path=path)]


def _find_package_manager() -> str | None:
    return next(filter(shutil.which, PACKAGE_MANAGERS), None)


def _is_local(settings: Settings) -> bool:
    return sys.platform == "linux" and not settings.build_sandbox_spec().podman_url


def _is_rootless(settings: Settings) -> bool:
    return _is_local(settings) and os.geteuid() != 0
