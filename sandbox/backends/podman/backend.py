"""A sandbox as a podman container: its names, its confinement and its lifecycle."""

import os
import re
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from codriver.errors import UsageError
from codriver.sandbox.backends.podman import limits
from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.backends.podman.home_id import get_home_id
from codriver.sandbox.backends.podman.seccomp import build_seccomp_arguments
from codriver.sandbox.backends.podman.sidecar import SIDECAR_LABEL, PodmanFirewall
from codriver.sandbox.backends.protocol import PersistentSandboxInfo
from codriver.sandbox.backends.state_directory import StateDirectory
from codriver.sandbox.protocol import WORKSPACE, SandboxError, SandboxSpec
from codriver.sandbox.rpc.bundle import BOOTSTRAP_SOURCE
from codriver.sandbox.rpc.connection import AgentConnection, Connect
from codriver.sandbox.scope.sidecar_client import NetworkAccess
from codriver.sandbox.streams import stream_host_process

HOME_LABEL, OWNER_LABEL = "io.codriver.home", "io.codriver.owner"
PERSISTENT_LABEL, EPHEMERAL_LABEL = "io.codriver.kept", "io.codriver.throwaway"
CAPABILITIES = "CHOWN,DAC_OVERRIDE,FOWNER,FSETID,KILL,NET_BIND_SERVICE,SETGID,SETUID,SYS_CHROOT"
CONFINEMENT = (
    *("--cap-drop=ALL", f"--cap-add={CAPABILITIES}", "--security-opt=no-new-privileges"),
    *("--http-proxy=false", "--no-hosts", "--hostname=sandbox", "--user=0", "--pull=never"),
    *("--log-driver=none", "--stop-signal=KILL", "--init=false", "--systemd=false"),
)
HELPER_CONFINEMENT = (
    *("--network=none", "--read-only", "--security-opt=no-new-privileges", "--user=0"),
    *("--cap-drop=all", "--cap-add=CHOWN,DAC_OVERRIDE,FOWNER,FSETID,SETFCAP,SYS_PTRACE"),
    *("--rm", "--pull=never", "--log-driver=none", "--entrypoint="),
)
ENVIRONMENT = {
    "TERM": "xterm-256color",
    "LANG": "C.UTF-8",
    "USER": "root",
    "DEBIAN_FRONTEND": "noninteractive",
    # Without it, pip refuses to install outside a virtual environment on Debian and Kali.
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER", "SYSTEMD_PAGER"), "cat"),
}
_NO_PYTHON = re.compile(
    r"python3.*(not found|no such file|denied|format error|librar)|No module|Python frame", re.I
)
# systemd before 252 does not delegate this controller to rootless podman.
_NO_CPU_CONTROLLER = re.compile(r"controller .cpu. is not available|cpu\.(weight|shares)")


class PodmanBackend:
    """Implements SandboxBackend, which documents the methods that the two share."""

    def __init__(self, spec: SandboxSpec, ephemeral_id: str | None = None) -> None:
        self.spec, self.image = spec, spec.image
        self.state = StateDirectory(spec, ephemeral_id)
        self.podman = Podman(spec.podman_url)
        home_id = get_home_id(spec.home)
        self.labels = {HOME_LABEL: home_id}
        if spec.name:
            self.labels[PERSISTENT_LABEL] = spec.name
            # The suffix distinguishes a sandbox named "x-guard" from the sidecar of "x".
            self.name = f"codriver-{home_id}-{spec.name}-box"
        else:
            self.labels |= {EPHEMERAL_LABEL: self.state.path.name, OWNER_LABEL: str(os.getpid())}
            self.name = f"codriver-{self.state.path.name}"
        self.firewall = PodmanFirewall(self.podman, self.name, spec, self.labels)
        self.recreated = self.workspace_recreated = False
        self._volume = f"{self.name}-workspace"
        self._recovery_image = f"localhost/codriver-wreck:{self.name}"
        # Exists if the container should, and holds the URL of the podman service that has it.
        self._marker_file = self.state.path / "podman"
        self._may_exist = bool(spec.name)
        self._limits = limits.Limits()

    async def prepare_start(self) -> None:
        self._limits = limits.load_limits(self.spec, self.state.path)
        if not self.spec.name:
            self._write_marker_file()
            return
        filters = (f"label={key}={value}" for key, value in self.labels.items())
        containers = await self.podman.list_containers(*filters)
        for container in containers:
            if SIDECAR_LABEL not in container["Labels"]:
                await self._require_same_image_and_process_limit(container)
            elif limits.is_explicit(self.spec, "network"):
                network = await self.firewall.get_network_mode()
                if network != self.spec.network:
                    raise limits.build_mismatch_error(self.spec, "network", network)
        # podman removes a volume only together with its container.
        exists = any(self.name in container["Names"] for container in containers)
        self.recreated = not exists and self._marker_file.exists()
        volumes = await self.podman.run_command("volume", "ls", "-q") if self.recreated else b""
        self.workspace_recreated = self.recreated and self._volume.encode() not in volumes.split()

    async def start_container(self, access: NetworkAccess, connect: Connect) -> AgentConnection:
        if self._may_exist and (found := await self.podman.list_containers(f"name=^{self.name}$")):
            self.image = found[0]["Image"].removesuffix(":latest")
            if found[0]["State"] == "paused":
                await self.podman.run_command("unpause", self.name)
            if found[0]["State"] != "exited":
                await self.stop_container()
            try:
                connection = await self._attach_agent(connect, "start", "-a", self.name)
            except SandboxError as error:
                if not _NO_PYTHON.search(str(error)):
                    raise
            else:
                await self._update_limits(connection)
                return connection
            # A command destroyed the container's Python. The remaining files are kept as an image.
            if self.spec.name:
                await self.podman.run_command("commit", "--quiet", self.name, self._recovery_image)
            await self.remove_container()
        self._may_exist, self.image = True, self.spec.image
        return await self._create_container(access, connect, limits.CPU_WEIGHT)

    async def finish_start(self) -> None:
        self._write_marker_file()
        if self.spec.name:
            limits.save_limits(self._limits, self.state.path)
        await remove_orphans(self.spec)

    async def stop_container(self) -> None:
        await self.podman.run_command("stop", "--ignore", "--time=0", self.name)

    async def remove_container(self) -> None:
        await self.podman.run_command("rm", "-fv", "--ignore", "--depend", "--time=0", self.name)

    async def remove_container_and_volume(self) -> None:
        await self.remove_container()
        await self.podman.run_command("volume", "rm", "--force", self._volume)

    async def reset_containers(self) -> None:
        await self.remove_container()
        await self.firewall.remove_sidecar()
        self._marker_file.unlink(missing_ok=True)

    async def remove_all_resources(self) -> None:
        await self.remove_container_and_volume()
        await self.firewall.remove_sidecar()
        if self.spec.name:
            with suppress(SandboxError):
                await self.podman.run_command("rmi", self._recovery_image)
        self.state.remove_directory()

    async def belongs_to_another_home(self) -> bool:
        containers = await self.podman.list_containers(f"name=^{self.name}(-guard)?$")
        return any(it["Labels"].get(HOME_LABEL) != self.labels[HOME_LABEL] for it in containers)

    def build_exec_argv(self, argv: Sequence[str], *, terminal: bool = False) -> list[str]:
        options = ("-it" if terminal else "-i", self.podman.detach_keys_option)
        return self.podman.build_argv("exec", *options, self.name, *argv)

    def stream_process(
        self, argv: Sequence[str], *, stdin: AsyncIterable[bytes] | None = None
    ) -> AsyncIterator[bytes]:
        return stream_host_process(self.build_exec_argv(argv), stdin)

    async def get_image_id(self) -> str:
        return str((await self.podman.inspect_object("container", self.name))["Image"])

    async def resolve_image_id(self) -> str:
        with suppress(SandboxError):
            return str((await self.podman.inspect_object("image", self.spec.image))["Id"])
        return ""

    async def run_in_image(self, argv: Sequence[str]) -> bytes:
        image_id = await self.get_image_id()
        return await self.podman.run_command("run", *HELPER_CONFINEMENT, image_id, *argv)

    async def stream_helper_process(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes]
    ) -> AsyncIterator[bytes]:
        # In the sandbox's PID namespace, the helper exits with the sandbox after a crash.
        options = ("-i", self.podman.detach_keys_option, f"--pid=container:{self.name}")
        arguments = (*HELPER_CONFINEMENT, *options, await self.get_image_id(), *argv)
        async for chunk in stream_host_process(self.podman.build_argv("run", *arguments), stdin):
            yield chunk

    async def _attach_agent(self, connect: Connect, *arguments: str) -> AgentConnection:
        # When memory runs out, conmon leaves a file named `oom` in its working directory.
        return await connect(self.podman.attach(*arguments, cwd=self.state.path))

    async def _create_container(
        self, access: NetworkAccess, connect: Connect, *cpu_options: str
    ) -> AgentConnection:
        arguments = (
            *(*cpu_options, *CONFINEMENT, f"--name={self.name}"),
            *self.firewall.build_run_arguments(access),
            *self._limits.build_run_arguments(),
            # A remote service would look for the profile on its own file system.
            *([] if self.podman.is_remote else build_seccomp_arguments(self.state.path)),
            *(f"--label={key}={value}" for key, value in self.labels.items()),
            *(f"--env={key}={value}" for key, value in ENVIRONMENT.items()),
            *(f"--volume={self._volume}:{WORKSPACE}", f"--workdir={WORKSPACE}"),
            *("--entrypoint=python3", "--", self.image, "-I", "-S", "-Xutf8", "-c"),
        )
        try:
            return await self._attach_agent(connect, "run", *arguments, BOOTSTRAP_SOURCE)
        except SandboxError as error:
            if cpu_options and _NO_CPU_CONTROLLER.search(str(error)):
                await self.remove_container()
                return await self._create_container(access, connect)
            if not _NO_PYTHON.search(str(error)):
                raise
            await self.remove_container()
            raise SandboxError(
                f"the image {self.image} has no working python3;"
                " a sandbox needs bash and Python 3.9 or later"
            ) from None

    def _write_marker_file(self) -> None:
        self._marker_file.touch(0o600)
        self._marker_file.write_text(self.spec.podman_url or "local")

    async def _require_same_image_and_process_limit(self, container: dict[str, Any]) -> None:
        image = container["Image"].removesuffix(":latest")
        is_renamed = image != self.spec.image.removesuffix(":latest")
        if "image" in self.spec.explicit_settings and is_renamed:
            # Another spelling or tag of the same image is no change.
            requested = await self.podman.inspect_object("image", self.spec.image)
            has_same_name = container["Image"] in (requested["RepoTags"] or ())
            if requested["Id"] != container["ImageID"] and not has_same_name:
                raise limits.build_mismatch_error(self.spec, "image", image)
        if limits.is_explicit(self.spec, "processes"):
            details = await self.podman.inspect_object("container", self.name)
            if (limit := details["HostConfig"]["PidsLimit"]) != self.spec.processes:
                raise limits.build_mismatch_error(self.spec, "processes", limit)

    async def _update_limits(self, connection: AgentConnection) -> None:
        """Runs at every start, because podman 4 does not store an update."""
        arguments = self._limits.build_update_arguments()
        # The weight is for containers that were created without it.
        with suppress(SandboxError):
            await self.podman.run_command("update", limits.CPU_WEIGHT, *arguments, self.name)
            return
        try:
            if arguments:
                await self.podman.run_command("update", *arguments, self.name)
        except SandboxError as error:
            await connection.close()
            raise SandboxError(
                f"cannot apply the memory or cpus setting to the sandbox {self.spec.name}, "
                f"whose files are unchanged: {error}"
            ) from None


async def list_persistent_sandboxes(spec: SandboxSpec) -> list[PersistentSandboxInfo]:
    if not spec.home.exists():
        return []
    home_filter = f"label={HOME_LABEL}={get_home_id(spec.home)}"
    images = {
        container["Labels"][PERSISTENT_LABEL]: container["Image"]
        for container in await Podman(spec.podman_url).list_containers(home_filter)
        if PERSISTENT_LABEL in container["Labels"] and SIDECAR_LABEL not in container["Labels"]
    }
    return [
        PersistentSandboxInfo(name, image, StateDirectory(replace(spec, name=name)).is_locked())
        for name, image in sorted(images.items())
    ]


async def remove_persistent_sandbox(spec: SandboxSpec) -> None:
    backend = PodmanBackend(spec)
    with backend.state.acquire_lock():
        await backend.remove_all_resources()


async def remove_orphans(spec: SandboxSpec) -> None:
    """Removes the ephemeral sandboxes of processes that were killed."""
    ephemeral_spec = SandboxSpec(image=spec.image, home=spec.home, podman_url=spec.podman_url)
    # A sandbox writes its marker file only while it holds the lock.
    for marker_file in spec.home.glob("throwaways/*/podman"):
        with suppress(OSError, SandboxError, UsageError):
            if marker_file.read_text() != (spec.podman_url or "local"):
                continue
            backend = PodmanBackend(ephemeral_spec, marker_file.parent.name)
            with backend.state.acquire_lock():
                # A copied home lists the ephemeral sandboxes of its original.
                if await backend.belongs_to_another_home():
                    backend.state.remove_directory()
                else:
                    await backend.remove_all_resources()
