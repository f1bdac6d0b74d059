"""The firewall sidecar as a podman container."""

import os
import re
import sys

from codriver.errors import UsageError
from codriver.sandbox.backends.podman.bridge_networks import BridgeNetworks
from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.protocol import SandboxError, SandboxSpec
from codriver.sandbox.rpc.stream import ByteStream
from codriver.sandbox.scope.nftables import NetworkInterface
from codriver.sandbox.scope.sidecar_client import START_SOURCE, NetworkAccess, SidecarNetwork
from codriver.sandbox.scope.targets import Target, allows_ipv6

SIDECAR_LABEL = "io.codriver.guard"
# slirp4netns exposes the host and the host's resolver here, also behind a rootless bridge.
SLIRP_SERVICES = ["10.0.2.2", "10.0.2.3", "fd00::2", "fd00::3"]
# A manual `podman start` loads no rules, so a persistent sidecar first drops all egress traffic.
DROP_EGRESS_SOURCE = """
import os
for device in set(os.listdir("/sys/class/net")) - {"lo", "bonding_masters"}:
    hook = f'type filter hook egress device "{device}" priority 0; policy drop;'
    if os.system(f"nft 'add table netdev shut; add chain netdev shut {device} {{ {hook} }}'"):
        raise SystemExit("nft failed")
"""
CONFINEMENT = (
    *("--cap-drop", "ALL", "--cap-add", "NET_ADMIN,NET_BIND_SERVICE", "--user", "0"),
    *("--security-opt", "no-new-privileges", "--http-proxy=false", "--log-driver", "none"),
    *("--no-hosts", "--stop-signal", "KILL", "--pull", "never", "--entrypoint", "python3"),
)


class PodmanFirewall:
    def __init__(
        self, podman: Podman, container_name: str, spec: SandboxSpec, labels: dict[str, str]
    ) -> None:
        # In a shared namespace the rules would apply to the host, or to another container.
        if spec.network in ("host", "none") or not re.fullmatch(r"\w[\w.-]*", spec.network):
            raise UsageError(
                f"network is {spec.network!r}; give bridge, slirp4netns, pasta, "
                "or the name of a podman network"
            )
        self._podman, self._spec, self._container_name = podman, spec, container_name
        self._name = f"{container_name}-guard"
        self._label_options = [f"--label={key}={value}" for key, value in labels.items()]
        self._bridges = BridgeNetworks(podman, container_name, self._label_options)
        self._may_exist = bool(spec.name)

    async def start_sidecar(self, targets: list[Target]) -> ByteStream:
        state = await self._get_state() if self._may_exist else None
        self._may_exist = True
        if state not in (None, "exited"):
            await self.stop_sidecar()
        network = self._spec.network
        # A rootless bridge does not route IPv6. "private" selects slirp4netns or pasta.
        if network == "bridge" and allows_ipv6(targets) and os.geteuid() != 0:
            network = "private"
        await self._bridges.load_subnets()
        if state:
            if self._spec.network == "bridge":
                bridge_targets = targets if network == "bridge" else []
                await self._bridges.reconnect_sidecar(self._name, bridge_targets)
            return self._podman.attach("start", "--attach", self._name)
        if network == "bridge":
            network = await self._bridges.ensure_network(targets)
        source = DROP_EGRESS_SOURCE * bool(self._spec.name) + START_SOURCE
        return self._podman.attach(
            "run",
            *("--name", self._name, "--network", network, *CONFINEMENT, *self._label_options),
            *(f"--label={SIDECAR_LABEL}=1", self._spec.image, "-I", "-S", "-c", source),
        )

    async def stop_sidecar(self) -> None:
        await self._podman.run_command("stop", "--ignore", "--time=0", self._name)

    async def remove_sidecar(self) -> None:
        await self._podman.run_command("rm", "--force", "--ignore", "--time=0", self._name)
        await self._bridges.remove_networks()

    def describe_network(
        self, interfaces: list[NetworkInterface], is_rootless: bool
    ) -> SidecarNetwork:
        protected = self._bridges.get_sandbox_subnets()
        for interface in interfaces:
            protected += interface.gateways + ([] if interface.is_tap else interface.addresses)
        # On other systems podman runs in a virtual machine, behind a user-mode network stack.
        if is_rootless or sys.platform != "linux" or any(it.is_tap for it in interfaces):
            return SidecarNetwork(NetworkAccess.RELAYED, interfaces, protected + SLIRP_SERVICES)
        return SidecarNetwork(NetworkAccess.RAW, interfaces, protected)

    def build_exec_argv(self, *argv: str) -> list[str]:
        return self._podman.build_argv("exec", "-i", self._name, *argv)

    def build_run_arguments(self, access: NetworkAccess) -> list[str]:
        """The network options for the sandbox's own container."""
        if access is NetworkAccess.NONE:
            # nmap and ping need raw sockets, which reach only loopback here.
            return ["--network=none", "--cap-add=NET_RAW"]
        if access is NetworkAccess.RELAYED:
            return [f"--network=container:{self._name}", "--env=NMAP_UNPRIVILEGED=1"]
        # AF_XDP bypasses every nftables hook, and cannot work without locked memory.
        return [f"--network=container:{self._name}", "--cap-add=NET_RAW", "--ulimit=memlock=0:0"]

    async def get_network_mode(self) -> str:
        """The `network` setting that the existing sidecar was created with."""
        command = (await self._bridges.inspect_sidecar(self._name))["Config"]["CreateCommand"]
        network: str = command[command.index("--network") + 1]
        is_bridge = network == "private" or self._bridges.is_managed(network)
        return "bridge" if is_bridge and network != self._spec.network else network

    async def _get_state(self) -> str | None:
        options = ("--format={{.Names}} {{.State}}", f"--filter=name=^{self._container_name}")
        lines = (await self._podman.run_command("ps", "--all", *options)).decode().splitlines()
        states = {line.split()[0]: line.split()[1].lower() for line in lines}
        if self._container_name in states and self._name not in states:
            raise SandboxError("this sandbox was created without one; /sbx reset recreates it")
        return states.get(self._name)
