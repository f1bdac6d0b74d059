"""A container's memory, CPU and process limits, and those stored for a persistent sandbox."""

from pathlib import Path

import msgspec
from msgspec import Struct

from codriver.errors import UsageError
from codriver.filesystem import write_atomically
from codriver.sandbox.protocol import SandboxError, SandboxSpec, parse_size

# An eighth of the default weight. It has no effect while a core is idle.
CPU_WEIGHT = "--cpu-shares=128"
_DEFAULTS = SandboxSpec(image="", home=Path())


class Limits(Struct, frozen=True, omit_defaults=True):
    """The limits that the user set. None is the default."""

    memory: str | None = None
    cpus: float | None = None
    processes: int | None = None

    def build_run_arguments(self) -> list[str]:
        return [
            f"--memory={self.memory or _DEFAULTS.memory}",
            f"--pids-limit={self.processes or _DEFAULTS.processes}",
            *([f"--cpus={self.cpus}"] if self.cpus else []),
        ]

    def build_update_arguments(self) -> list[str]:
        arguments = [f"--cpus={self.cpus}"] if self.cpus else []
        if self.memory:
            # `podman run` allows as much swap as memory. The kernel refuses memory above the sum.
            size = parse_size("memory", self.memory)
            arguments += [f"--memory={size}", f"--memory-swap={2 * size}"]
        return arguments


def is_explicit(spec: SandboxSpec, field: str) -> bool:
    return field in spec.explicit_settings or getattr(spec, field) != getattr(_DEFAULTS, field)


def load_limits(spec: SandboxSpec, directory: Path) -> Limits:
    """The limits stored in `directory`, overridden by those that `spec` sets."""
    path = directory / "limits.json"
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=Limits)
    except FileNotFoundError:
        stored = Limits()
    except (OSError, msgspec.MsgspecError) as error:
        raise SandboxError(f"cannot read {path}: {error}; remove it to reset the limits") from None
    fields = [field for field in Limits.__struct_fields__ if is_explicit(spec, field)]
    return msgspec.structs.replace(stored, **{field: getattr(spec, field) for field in fields})


def save_limits(limits: Limits, directory: Path) -> None:
    if limits != load_limits(_DEFAULTS, directory):
        write_atomically(directory / "limits.json", msgspec.json.encode(limits))


def build_mismatch_error(spec: SandboxSpec, setting: str, current: object) -> UsageError:
    return UsageError(
        f"{setting} is {getattr(spec, setting)}, but the sandbox {spec.name} was "
        f"created with {current}, and podman cannot change that; omit the setting, or run "
        f"`codriver sandbox reset {spec.name}` with it, which keeps only /workspace"
    )
