"""The sidecar's lifecycle: persistent sandboxes, crashes, network modes and the package proxy."""

import asyncio
import hashlib
import io
import json
import secrets
import signal
import ssl
import subprocess
import sys
import tarfile
import zipfile
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler
from ipaddress import ip_address, ip_network
from types import SimpleNamespace

import pytest

from codriver.errors import UsageError
from codriver.sandbox.backends.podman import sidecar
from codriver.sandbox.backends.podman.backend import remove_orphans, remove_persistent_sandbox
from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.protocol import SandboxError, SandboxSpec
from codriver.sandbox.scope import nftables
from codriver.sandbox.session import AsyncSandbox
from tests.sandbox.network_fixture import (
    HOST,
    MIRROR,
    NEIGHBOUR,
    PUBLIC,
    TARGET,
    TARGET6,
    collect_destinations,
    create_test_network,
    probe_endpoints,
)

ENDPOINTS = ((TARGET, 8000), (NEIGHBOUR, 8000))
CAPTURE_ARP_SENDERS = """
import socket
capture = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x0806))
with open("/tmp/senders", "w") as output:
    while True:
        print(socket.inet_ntoa(capture.recv(64)[14:18]), file=output, flush=True)
"""
# The start command that release 0.1.0 stored in each persistent sidecar.
RELEASED_START_SOURCE = """
import os
for device in set(os.listdir("/sys/class/net")) - {"lo", "bonding_masters"}:
    hook = f'type filter hook egress device "{device}" priority 0; policy drop;'
    if os.system(f"nft 'add table netdev shut; add chain netdev shut {device} {{ {hook} }}'"):
        raise SystemExit("nft failed")
import json; exec(json.loads(input()))"""
podman = Podman()


@pytest.fixture(scope="module")
def topology():
    with create_test_network() as topology:
        yield topology


@pytest.fixture
def spec(topology, image, tmp_path):
    topology.read_packets()
    return lambda **fields: SandboxSpec(**{"image": image, "home": tmp_path, **fields})


@asynccontextmanager
async def derive_image(image, script):
    name = f"codriver-test-{secrets.token_hex(4)}"
    try:
        await podman.run_command(
            "run", "--name", name, "--network=none", image, "sh", "-ec", script
        )
        await podman.run_command("commit", name, f"localhost/{name}")
        yield f"localhost/{name}"
    finally:
        await podman.run_command("rm", "--ignore", name)
        await podman.run_command("rmi", "--force", f"localhost/{name}")


async def send_udp_probes(name):
    for host, port in ENDPOINTS:
        probe = f"echo > /dev/udp/{host}/{port}; true"
        await podman.run_command("exec", name, "bash", "-c", probe)


async def assert_removed(name):
    assert not await podman.run_command("ps", "--all", "--quiet", "--filter", f"name={name}")
    assert name.encode() not in await podman.run_command("network", "ls", "--quiet")


async def get_address(sandbox):
    return (await sandbox.exec("ip -4 -brief address show eth0")).output.split()[2].split("/")[0]


async def test_sandboxes_share_no_broadcast_domain_and_no_range(topology, spec):
    async with AsyncSandbox(spec(allow=("0.0.0.0/0",))) as first:
        await first.write_file("/tmp/capture.py", CAPTURE_ARP_SENDERS)
        await first.run("python3 /tmp/capture.py & until [ -e /tmp/senders ]; do sleep 0.05; done")
        async with AsyncSandbox(spec(allow=(TARGET,))) as second:
            assert await probe_endpoints(second, *ENDPOINTS) == {(TARGET, 8000)}
            address = await get_address(second)
            gateway = (await second.exec("ip route show default")).output.split()[2]
            assert await probe_endpoints(first, (TARGET, 8000), (gateway, 8000)) == {(TARGET, 8000)}
            senders = (await first.read_file("/tmp/senders")).split()
            assert senders and address not in senders
            await probe_endpoints(first, (address, 8000))
            assert f"{address}:8000" in await first.network.collect_blocked_targets()
        await assert_removed(second.backend.name)


async def test_subnet_avoids_routes_of_every_table(topology, spec):
    routes = ["198.19.0.0/16 dev tun0 table 52", "10.89.0.0/17 dev tun0"]
    topology.host.run_ip(*(f"route add {route}" for route in routes))
    try:
        async with AsyncSandbox(spec(allow=(TARGET, "10.89.128.0/18"))) as sandbox:
            assert ip_address(await get_address(sandbox)) in ip_network("10.89.192.0/18")
            assert await probe_endpoints(sandbox, *ENDPOINTS) == {(TARGET, 8000)}
    finally:
        topology.host.run_ip(*(f"route delete {route}" for route in routes))


async def test_released_sidecar_starts_and_moves_to_its_own_network(topology, spec, monkeypatch):
    monkeypatch.setattr(sidecar, "DROP_EGRESS_SOURCE", "")
    monkeypatch.setattr(sidecar, "START_SOURCE", RELEASED_START_SOURCE)
    try:
        async with AsyncSandbox(spec(name="shared", network="podman")) as sandbox:
            await sandbox.write_file("/root/note", "retained")
        async with AsyncSandbox(spec(name="shared", allow=(TARGET,))) as sandbox:
            name = sandbox.backend.name
            details = json.loads(await podman.run_command("inspect", f"{name}-guard"))[0]
            assert list(details["NetworkSettings"]["Networks"]) == [f"{name}-net"]
            assert await probe_endpoints(sandbox, *ENDPOINTS) == {(TARGET, 8000)}
            assert await sandbox.read_file("/root/note") == "retained"
    finally:
        await remove_persistent_sandbox(spec(name="shared"))


async def test_persistent_sandbox_retains_exclusions_until_removed(topology, spec):
    network = "10.77.0.0/24"
    try:
        async with AsyncSandbox(spec(name="excluding", allow=(f"!{NEIGHBOUR}",))):
            pass
        async with AsyncSandbox(spec(name="excluding", allow=(network,))) as sandbox:
            assert await probe_endpoints(sandbox, *ENDPOINTS) == {(TARGET, 8000)}
            await sandbox.network.set_scope([NEIGHBOUR])
            assert not await probe_endpoints(sandbox, *ENDPOINTS)
            assert collect_destinations(topology) == {(TARGET, 8000)}
            await sandbox.network.set_scope([network], removed=[f"!{NEIGHBOUR}"])
        async with AsyncSandbox(spec(name="excluding", allow=(network,))) as sandbox:
            assert await probe_endpoints(sandbox, *ENDPOINTS) == set(ENDPOINTS)
    finally:
        await remove_persistent_sandbox(spec(name="excluding"))


async def test_with_no_scope_there_is_no_network(topology, spec):
    async with AsyncSandbox(spec()) as sandbox:
        assert (await sandbox.exec("ls /sys/class/net")).output.split() == ["lo"]
        assert await sandbox.network.collect_blocked_targets() == []
        with pytest.raises(SandboxError, match="started with no scope"):
            await sandbox.network.set_scope([TARGET])
        assert sandbox.network.scope == []


async def test_persistent_sandbox_applies_each_new_scope(topology, spec):
    try:
        for allow in ((), (TARGET,), (NEIGHBOUR, TARGET6), ()):
            async with AsyncSandbox(spec(name="persistent", allow=allow)) as sandbox:
                allowed = {(host, 8000) for host in allow}
                assert await probe_endpoints(sandbox, *ENDPOINTS, (TARGET6, 8000)) == allowed
                assert collect_destinations(topology) == allowed
                name = sandbox.backend.name
        # A manual start loads no rules.
        await podman.run_command("start", f"{name}-guard", name)
        await send_udp_probes(name)
        assert not collect_destinations(topology)
        async with AsyncSandbox(spec(name="persistent", allow=(TARGET,))) as sandbox:
            assert await probe_endpoints(sandbox, *ENDPOINTS) == {(TARGET, 8000)}
    finally:
        await remove_persistent_sandbox(spec(name="persistent"))
    await assert_removed(name)


async def test_killed_sidecar_allows_no_traffic(topology, spec):
    async with AsyncSandbox(spec(allow=(TARGET,))) as sandbox:
        await podman.run_command("kill", f"{sandbox.backend.name}-guard")
        await send_udp_probes(sandbox.backend.name)
        assert (NEIGHBOUR, 8000) not in collect_destinations(topology)
        assert await sandbox.network.collect_blocked_targets() == []
        with pytest.raises(SandboxError, match="no network"):
            await sandbox.network.set_scope([NEIGHBOUR])
        assert sandbox.network.scope == []
        await send_udp_probes(sandbox.backend.name)
        assert not collect_destinations(topology)


OWNER_PROGRAM = """
import asyncio, pathlib, sys
from codriver.sandbox.session import AsyncSandbox
from codriver.sandbox.protocol import SandboxSpec
async def main(image, home, target, other):
    spec = SandboxSpec(image=image, home=pathlib.Path(home), allow=(target,))
    async with AsyncSandbox(spec) as sandbox:
        probe = "echo > /dev/udp/$target/53; echo > /dev/udp/$other/53"
        await sandbox.run(f"target={target} other={other}; {probe}")
        await sandbox.run(f"while :; do {probe}; sleep 0.02; done &>/dev/null &")
        print(sandbox.backend.name, flush=True)
        await asyncio.sleep(300)
asyncio.run(main(*sys.argv[1:]))
"""


async def test_sidecar_exits_without_leaking_when_codriver_is_killed(
    topology, spec, image, tmp_path
):
    argv = [sys.executable, "-c", OWNER_PROGRAM, image, tmp_path, TARGET, NEIGHBOUR]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as owner:
        name = owner.stdout.readline().strip()
        owner.send_signal(signal.SIGKILL)
    try:
        async with asyncio.timeout(60):
            # Once both have exited, the capture holds every packet that the probe loop sent.
            await podman.run_command("wait", f"{name}-guard", name)
        assert collect_destinations(topology) == {(TARGET, 53)}
    finally:
        await remove_orphans(spec())
    await assert_removed(name)


async def test_rules_that_do_not_load_leave_no_network(topology, spec, monkeypatch):
    async with AsyncSandbox(spec(allow=(TARGET,))) as sandbox:
        monkeypatch.setattr(nftables, "build_ruleset", lambda *_: "no such command")
        with pytest.raises(SandboxError, match="cannot install the rules"):
            await sandbox.network.set_scope([TARGET, NEIGHBOUR])
        assert sandbox.network.scope == []
        assert not await probe_endpoints(sandbox, *ENDPOINTS)
        assert not collect_destinations(topology)


async def test_image_without_nftables_gets_no_network(topology, spec, image):
    async with derive_image(image, "rm /usr/lib/*/libnftables*") as broken_image:
        with pytest.raises(SandboxError, match="nftables"):
            await AsyncSandbox(spec(image=broken_image, allow=(TARGET,))).start()
        async with AsyncSandbox(spec(image=broken_image, guarded=True)) as sandbox:
            assert (await sandbox.exec("ls /sys/class/net")).output.split() == ["lo"]
            with pytest.raises(SandboxError, match="nftables"):
                await sandbox.network.set_scope([TARGET])


@pytest.mark.parametrize("network", ["host", "container:other", "ns:/proc/1/ns/net", "a,b"])
async def test_a_shared_namespace_is_refused(spec, network):
    with pytest.raises(UsageError, match="network is"):
        await AsyncSandbox(spec(network=network, allow=(TARGET,))).start()


async def test_behind_slirp4netns_scans_are_connect_scans(topology, spec):
    allow = ("10.0.0.0/8:8000,8002", f"!{NEIGHBOUR}")
    async with AsyncSandbox(spec(network="slirp4netns", allow=allow)) as sandbox:
        assert await probe_endpoints(sandbox, *ENDPOINTS, (HOST, 8000), ("10.0.2.2", 8000)) == {
            (TARGET, 8000)
        }
        scan = (await sandbox.run(f"nmap -v -n -Pn -p 8000-8002 {TARGET}")).output
        for line in ("Connect Scan", "8000/tcp open", "8001/tcp filtered", "8002/tcp closed"):
            assert line in scan
        assert (await sandbox.run(f"nmap -sS {TARGET}")).exit_code != 0
        assert any("-sT" in note for note in sandbox.network.get_notes())
        assert collect_destinations(topology) == {(TARGET, 8000), (TARGET, 8002)}
        assert not topology.host_connections


def build_package_files():
    """A Debian package and a wheel, with their indexes."""

    def build_tar(name, text):
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
        return data.getvalue()

    control = b"Package: probe\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n"
    members = {
        b"debian-binary": b"2.0\n",
        b"control.tar": build_tar("./control", control),
        b"data.tar": build_tar("./probe", b"from apt\n"),
    }
    deb = b"!<arch>\n" + b"".join(
        b"%-16s%-12d%-6d%-6d%-8d%-10d`\n%s" % (name, 0, 0, 0, 644, len(data), data)
        for name, data in members.items()
    )
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr("probe.py", "print('from pip')")
        archive.writestr("probe-1.dist-info/METADATA", "Name: probe\nVersion: 1\n")
        archive.writestr("probe-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        archive.writestr("probe-1.dist-info/RECORD", "")
    digest = hashlib.sha256(deb).hexdigest().encode()
    return {
        "/Packages": control + b"Filename: moved\nSize: %d\nSHA256: %s\n" % (len(deb), digest),
        "/probe.deb": deb,
        "/simple/probe/": b'<a href="/probe-1-py3-none-any.whl">probe</a>',
        "/probe-1-py3-none-any.whl": wheel.getvalue(),
    }


@pytest.fixture
def mirror(topology, tmp_path):
    """Serves every site on the mirror's address, as a CDN does, and records each request."""
    pem = tmp_path / "mirror.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=pip.test"
    )
    names = "-addext subjectAltName=DNS:pip.test"
    subprocess.run(f"{command} {names} -keyout {pem} -out {pem}".split(), check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    files, requests = build_package_files(), []
    context.sni_callback = lambda _socket, name, _context: requests.append(("TLS", name))
    redirects = {"/moved": "http://cdn.test/probe.deb", "/inward": "http://lan.test/probe.deb"}

    class Handler(BaseHTTPRequestHandler):
        def parse_request(self):
            parsed = super().parse_request()
            requests.append((self.command, self.headers["Host"]))
            return parsed

        def do_GET(self):
            path = self.path.replace("/./", "/")
            self.send_response(302 if path in redirects else 200 if path in files else 404)
            self.send_header("Location", redirects.get(path, ""))
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", len(files.get(path, b"")))
            self.end_headers()
            self.wfile.write(files.get(path, b""))

    topology.remote.start_server(80, lambda plain: Handler(plain, ("", 0), None))
    topology.remote.start_server(
        443, lambda c: Handler(context.wrap_socket(c, server_side=True), ("", 0), None)
    )
    topology.names |= {
        name: [MIRROR] for name in ("apt.test", "pip.test", "other.test", "lan.test")
    }
    topology.names["cdn.test"] = [PUBLIC]
    return SimpleNamespace(requests=requests, certificate=pem.read_text())


async def test_package_proxy_allows_only_the_mirrors(topology, spec, image, mirror):
    sources = """rm -f /etc/apt/sources.list.d/*
        echo 'deb [trusted=yes] http://apt.test/ ./' > /etc/apt/sources.list
        printf '[global]\\nindex-url = https://pip.test/simple\\n' > /etc/pip.conf"""
    async with (
        derive_image(image, sources) as mirror_image,
        AsyncSandbox(spec(image=mirror_image, allow=("packages",))) as sandbox,
    ):
        await sandbox.write_file("/tmp/ca.pem", mirror.certificate)
        await sandbox.run("socat TCP-LISTEN:80 /dev/null &")
        installed = await sandbox.run(
            "apt-get update && apt-get install -y probe && cat /probe && pip install --cert "
            "/tmp/ca.pem --disable-pip-version-check --target lib probe && python3 lib/probe.py"
        )
        assert "from apt" in installed.output and "from pip" in installed.output, installed.output
        assert await sandbox.network.collect_blocked_targets() == []

        mirror.requests.clear()
        topology.read_packets()
        for attempt in (
            f"http://{MIRROR}/Packages",
            "http://other.test/Packages",
            "-H 'Host: other.test' http://apt.test/Packages",
            "--connect-to other.test:443:pip.test:443 https://other.test/Packages",
            "--data secret http://apt.test/Packages",
            "http://apt.test:8000/",
        ):
            assert (await sandbox.exec(f"curl -kf {attempt}")).exit_code != 0, attempt
        assert not mirror.requests
        assert {port for _, port in collect_destinations(topology)} <= {
            80,
            443,
        }  # the installs' closing packets
        assert await sandbox.network.collect_blocked_targets() == [
            f"{MIRROR}:80",
            "apt.test:8000",
            "other.test:80,443",
        ]

        assert (await sandbox.exec("curl -f http://apt.test/inward")).exit_code != 0
        await sandbox.network.set_scope([])
        assert (await sandbox.exec("curl -f http://apt.test/Packages")).exit_code != 0
        assert mirror.requests == [("GET", "apt.test")]
