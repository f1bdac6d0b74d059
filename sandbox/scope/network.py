"""A sandbox's network: none, or that of a firewall sidecar which enforces the scope."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_interface

from codriver.errors import UsageError
from codriver.filesystem import write_atomically
from codriver.sandbox.protocol import SandboxError, SandboxSpec
from codriver.sandbox.scope.enforcer import ScopeEnforcer
from codriver.sandbox.scope.port_forwarding import PortForwarder
from codriver.sandbox.scope.scope_notes import build_notes
from codriver.sandbox.scope.sidecar_client import FirewallBackend, NetworkAccess
from codriver.sandbox.scope.targets import LISTEN, get_exclusions, normalise_targets, parse_target

SIDECAR_REQUIREMENTS = (
    "It needs Linux 5.16 or later, a working container network, and python3, nftables and "
    "iproute2 in the image"
)
SIDECAR_STOPPED = "its firewall sidecar has stopped; restart codriver"


class SandboxNetwork:
    def __init__(self, backend: FirewallBackend, spec: SandboxSpec) -> None:
        self.scope = normalise_targets(spec.allow)
        self._backend = backend
        self._enforcer = ScopeEnforcer(backend, spec.protected_addresses)
        self._sidecar = self._enforcer.sidecar
        # One `!TARGET` per line, so that a persistent sandbox's exclusions outlast its settings.
        self._exclusions_path = spec.name and spec.home / "sandboxes" / spec.name / "exclusions"
        self._forwarder = PortForwarder(backend.build_exec_argv, self._enforcer.is_reachable)
        # A container's network is fixed at creation, and a persistent one may get a scope later.
        self._needs_sidecar = bool(self.scope or spec.guarded or spec.name)
        self._failure = SIDECAR_STOPPED if self._needs_sidecar else "it was started with no scope"
        self._scope_lock = asyncio.Lock()

    async def start(self) -> NetworkAccess:
        """Returns once the rules are loaded, so the sandbox's container can start after it."""
        if self._needs_sidecar and not self._sidecar.is_running:
            self.scope = normalise_targets(self.scope + self._read_exclusions())
            self._write_exclusions(get_exclusions(self.scope))
            try:
                await self._start_sidecar()
            except BaseException as error:
                await self.stop()
                # This fails while a persistent sandbox depends on the sidecar, which must remain.
                with suppress(SandboxError):
                    await self.remove()
                if not isinstance(error, SandboxError):
                    raise
                self._failure = (
                    f"the firewall sidecar did not start ({error}). {SIDECAR_REQUIREMENTS}"
                )
                if _allows_any(self.scope):
                    raise SandboxError(f"cannot enforce the scope: {self._failure}") from None
                return NetworkAccess.NONE
        return self._enforcer.network.access

    async def stop(self) -> None:
        await self._forwarder.retain_ports(set())
        await self._sidecar.stop()

    async def remove(self) -> None:
        await self.stop()
        if self._needs_sidecar:
            await self._backend.remove_sidecar()

    async def set_scope(self, targets: Iterable[str], *, removed: Iterable[str] = ()) -> None:
        """After a UsageError the scope is unchanged. After a SandboxError there is no network.

        A persistent sandbox retains each of its exclusions that is not listed in `removed`.
        """
        removed = normalise_targets(removed)
        async with self._scope_lock:
            retained = [it for it in self._read_exclusions() if it not in removed]
            scope = normalise_targets([*targets, *retained])
            exclusions = get_exclusions(scope)
            if not self._sidecar.is_running:
                self.scope = exclusions
                self._write_exclusions(exclusions)
                if _allows_any(scope):
                    self.require_sidecar()
                return
            try:
                await self._apply_scope(scope)
            except SandboxError as error:
                self.scope = exclusions
                await self.stop()
                raise SandboxError(
                    f"cannot install the rules ({error}), so the sandbox has no network; "
                    "restart codriver to try again"
                ) from None
            finally:
                self._write_exclusions(get_exclusions(self.scope))

    def require_sidecar(self) -> None:
        """Raises SandboxError, with the cause, unless the firewall sidecar is running."""
        if not self._sidecar.is_running:
            raise SandboxError(f"the sandbox has no network: {self._failure}")

    async def collect_blocked_targets(self) -> list[str]:
        with suppress(SandboxError):
            return await self._enforcer.collect_blocked_targets()
        return []

    def get_notes(self) -> list[str]:
        if not self._sidecar.is_running:
            return [f"No network: {self._failure}."] * _allows_any(self.scope)
        return list(build_notes(self._enforcer))

    async def _start_sidecar(self) -> None:
        await self._enforcer.start_sidecar([parse_target(target) for target in self.scope])
        address = self._enforcer.network.interfaces[0].addresses[0]
        self._forwarder.sandbox_address = str(ip_interface(address).ip)
        await self._apply_scope(self.scope)
        self._failure = SIDECAR_STOPPED

    async def _apply_scope(self, scope: list[str]) -> None:
        targets = [parse_target(target) for target in scope]
        ranges = [ports for target in targets if target.host == LISTEN for ports in target.ports]
        listening_ports = {port for low, high in ranges for port in range(low, high + 1)}
        self._forwarder.open_ports(listening_ports)
        await self._enforcer.apply_targets(targets)
        self.scope = scope
        await self._forwarder.retain_ports(listening_ports)

    def _read_exclusions(self) -> list[str]:
        if not (self._exclusions_path and self._exclusions_path.exists()):
            return []
        entries = self._exclusions_path.read_text("utf-8-sig", "replace").split()
        try:
            return normalise_targets("!" + entry.removeprefix("!") for entry in entries)
        except UsageError as error:
            raise UsageError(f"{self._exclusions_path}: {error}") from None

    def _write_exclusions(self, exclusions: list[str]) -> None:
        if self._exclusions_path and exclusions != self._read_exclusions():
            content = "".join(f"{target}\n" for target in exclusions)
            write_atomically(self._exclusions_path, content.encode(), sync=True)


def _allows_any(scope: list[str]) -> bool:
    return scope != get_exclusions(scope)
