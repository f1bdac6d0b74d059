"""Tests a sandbox's firewall against a target in a temporary container."""

import shlex

from msgspec.structs import replace

from codriver.errors import ServiceError
from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.backends.podman.probe_target import PORT, run_probe_target
from codriver.sandbox.session import AsyncSandbox

# These modes have no route to another container.
USER_MODE_NETWORKS = ("slirp4netns", "pasta", "private")
CLIENT_SOURCE = """
import socket, sys
try:
    print(socket.create_connection(sys.argv[1:], 15).recv(16).decode())
except OSError as error:
    raise SystemExit(error)
"""


async def verify_scope(sandbox: AsyncSandbox) -> tuple[str, ...]:
    """Returns one line per observation. Raises ServiceError unless the scope is enforced.

    Both connections go to the same port, so only the scope can explain their different results.
    """
    sandbox.network.require_sidecar()
    spec = sandbox.spec
    if spec.network in USER_MODE_NETWORKS:
        async with AsyncSandbox(replace(spec, network="bridge")) as bridged:
            note = f"the firewall starts on {spec.network}; the connections were tested on a bridge"
            return (*await verify_scope(bridged), note)
    sidecar = f"{sandbox.backend.name}-guard"
    async with run_probe_target(Podman(spec.podman_url), spec.image, sidecar) as address:
        endpoint = f"{address}:{PORT}"
        command = shlex.join(["python3", "-I", "-S", "-c", CLIENT_SOURCE, address, str(PORT)])
        await sandbox.network.set_scope([f"{address}:{PORT + 1}"])
        refused = await sandbox.exec(command, 60)
        await sandbox.network.set_scope([endpoint])
        allowed = await sandbox.exec(command, 60)
    reply = allowed.output.strip()
    if refused.exit_code == 0 or (allowed.exit_code == 0 and reply != "1"):
        raise ServiceError(
            f"the scope is NOT enforced: a connection to {endpoint} arrived while it was out of "
            "scope; do not give a sandbox a network on this machine"
        )
    if allowed.exit_code != 0:
        raise ServiceError(
            f"an allowed connection to the test container at {endpoint} failed ({reply}); "
            "check that the host's firewall forwards traffic on podman's bridges"
        )
    return (
        f"out of scope: a connection to a test container at {endpoint} was refused",
        f"in scope: a connection to {endpoint} arrived, the only one that the container received",
    )
