"""Checks and installs the components, as two concurrent dependency chains."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Struct

from codriver.bridge.config import Settings
from codriver.bridge.setup import model_install as models
from codriver.bridge.setup import ollama_server, sandbox_image, system_packages
from codriver.bridge.setup.steps import CheckResult, progress
from codriver.errors import ServiceError
from codriver.filesystem import lock_file
from codriver.sandbox.output import printable

UNCHECKED = CheckResult("not checked yet")


class Component(Struct, frozen=True):
    name: str
    check: Callable[[Settings], Awaitable[CheckResult]]
    install: Callable[[Settings], Awaitable[None]]
    # The likely result, for when a missing dependency prevents the check.
    predict: Callable[[Settings], CheckResult] = lambda _: UNCHECKED


class Installer:
    def __init__(self, settings: Settings, base: str | None = None) -> None:
        self._settings = settings
        self._chains = (
            (
                Component("podman", system_packages.check_podman, system_packages.repair_podman),
                Component(
                    "image",
                    partial(sandbox_image.check_image, base=base),
                    partial(sandbox_image.install_image, base=base),
                    partial(sandbox_image.plan_image, base=base),
                ),
                Component("sandbox", system_packages.check_sandbox, system_packages.install_podman),
            ),
            (
                Component("server", models.check_server, models.install_server),
                Component("model", models.check_model, models.install_model, models.plan_model),
            ),
        )
        names = [component.name for chain in self._chains for component in chain]
        self._results = dict.fromkeys(names, UNCHECKED)

    async def check_components(self) -> None:
        await asyncio.gather(*map(self._check_chain, self._chains))

    async def install_components(self) -> None:
        """A failure in one chain does not stop the other."""
        lock_path = ollama_server.get_data_directory() / "setup.lock"
        try:
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            with lock_file(lock_path, wait=False):
                async with asyncio.TaskGroup() as group:
                    for chain in self._chains:
                        group.create_task(self._install_chain(chain))
        except BlockingIOError:
            raise ServiceError("another `codriver setup` is running; wait for it") from None
        except OSError as error:
            raise ServiceError(f"{error}; set XDG_DATA_HOME to a writable directory") from None

    def is_ready(self) -> bool:
        return all(result.ok for result in self._results.values())

    def format_report(self) -> str:
        return "\n".join(
            f"{'ok' if result.ok else 'MISSING':8}{name:9}{printable(result.text)}"
            + "".join(f"\n{'':17}{printable(line)}" for line in result.details)
            for name, result in self._results.items()
        )

    def format_plan(self) -> str:
        return "\n".join(f"  - {result.plan}" for result in self._results.values() if result.plan)

    async def _check_chain(self, chain: tuple[Component, ...]) -> None:
        blocker = None
        for component in chain:
            if blocker is None:
                result = self._results[component.name] = await self._check_component(component)
                blocker = None if result.ok else result
            elif blocker.plan:
                plan = component.predict(self._settings).plan
                self._results[component.name] = CheckResult(UNCHECKED.text, plan=plan)

    async def _install_chain(self, chain: tuple[Component, ...]) -> None:
        for component in chain:
            if self._results[component.name].ok:
                continue
            result = await self._check_component(component)
            if result.plan:
                progress.print_message(f"Setting up: {component.name}")
                try:
                    await component.install(self._settings)
                    result = await self._check_component(component)
                except (ServiceError, OSError) as error:
                    result = CheckResult(str(error))
            self._results[component.name] = result
            if not result.ok:
                return

    async def _check_component(self, component: Component) -> CheckResult:
        try:
            return await component.check(self._settings)
        except ServiceError as error:
            return CheckResult(str(error))
