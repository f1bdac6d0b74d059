"""A TCP server in a temporary container, against which `codriver doctor` tests the firewall."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import cast

from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.protocol import SandboxError
from codriver.sandbox.streams import stream_host_process

PORT = 8000
SERVER_SOURCE = f"""
import itertools, socket
server = socket.create_server(("", {PORT}))
print("listening", flush=True)
for connection_count in itertools.count(1):
    with server.accept()[0] as connection:
        connection.sendall(b"%d" % connection_count)
"""
RUN_OPTIONS = (
    # The timeout removes the container if codriver is killed.
    *("--rm", "--timeout=300", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
    *("--pull=never", "--log-driver=none", "--entrypoint=python3"),
)


@asynccontextmanager
async def run_probe_target(podman: Podman, image: str, sidecar: str) -> AsyncIterator[str]:
    """Yields the server's address on the bridge network of the container `sidecar`.

    The server answers each connection to PORT with the number of connections that it has accepted.
    """
    name = f"{sidecar}-target"
    network, _ = await _get_network_and_address(podman, sidecar)
    options = (*RUN_OPTIONS, f"--name={name}", f"--network={network}")
    argv = podman.build_argv("run", *options, "--", image, "-I", "-S", "-c", SERVER_SOURCE)
    async with aclosing(cast(AsyncGenerator[bytes], stream_host_process(argv, None))) as output:
        try:
            await anext(output, None)
            yield (await _get_network_and_address(podman, name))[1]
        finally:
            await podman.run_command("rm", "--force", "--ignore", "--time=0", name)


async def _get_network_and_address(podman: Podman, container: str) -> tuple[str, str]:
    details = await podman.inspect_object("container", container)
    for network, settings in (details["NetworkSettings"].get("Networks") or {}).items():
        if settings["IPAddress"]:
            return network, settings["IPAddress"]
    raise SandboxError(f"the container {container} has no IPv4 address on a podman network")
