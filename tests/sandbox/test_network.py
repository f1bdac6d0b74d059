"""The scope on real podman. Each denial is checked against the packets that the target received."""

import asyncio
import json
import subprocess
from contextlib import closing

import pytest

from codriver.errors import UsageError
from codriver.sandbox.protocol import SandboxSpec
from codriver.sandbox.session import AsyncSandbox
from tests.sandbox.network_fixture import (
    HOST,
    HOST6,
    METADATA,
    MODEL_SERVER,
    NEIGHBOUR,
    PUBLIC,
    PUBLIC_LAN,
    TARGET,
    TARGET6,
    VPN_HOST,
    VPN_TARGET,
    collect_destinations,
    create_test_network,
    probe_endpoints,
)
from tests.support.namespaces import Namespace

# Builds frames by hand, to bypass the routing table and the output hook.
FRAME_HELPERS = r"""
import json, socket, struct, subprocess, sys
def ip(*a): return json.loads(subprocess.check_output(["ip", "-j", *a]))
link = ip("address", "show", "eth0")[0]
own = {a["family"]: a["local"] for a in link["addr_info"] if a["scope"] == "global"}
gateway = ip("route", "show", "default")[0]["gateway"]
mac = lambda text: bytes.fromhex(text.replace(":", ""))
ours, theirs = mac(link["address"]), mac(ip("neigh", "show", gateway)[0]["lladdr"])
v4, v6 = socket.inet_aton, lambda a: socket.inet_pton(socket.AF_INET6, a)
def udp(to, port, source=None, options=b""):
    body = struct.pack("!4H", 999, port, 8, 0)
    if ":" in to:
        head = struct.pack("!IHBB", 6 << 28, 8, 17, 64) + v6(source or own["inet6"]) + v6(to)
        return b"\x86\xdd" + head + body
    size = 20 + len(options)
    head = struct.pack("!BBHIBBH", 64 + size // 4, 0, size + 8, 0, 64, 17, 0)
    head += v4(source or own["inet"]) + v4(to) + options
    check = 0xFFFF - int.from_bytes(head) % 0xFFFF
    return b"\x08\x00" + head[:10] + check.to_bytes(2) + head[12:] + body
def arp(sender, target):
    return bytes.fromhex("08060001080006040001") + ours + v4(sender) + bytes(6) + v4(target)
def send(frame, to=theirs, source=ours):
    for bypass in (0, 1):
        raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        raw.setsockopt(263, 20, bypass)  # PACKET_QDISC_BYPASS
        raw.bind(("eth0", 0))
        try: raw.send(to + source + frame)
        except OSError: pass
"""


@pytest.fixture(scope="module")
def topology():
    with create_test_network() as topology:
        topology.names["model.test"] = [MODEL_SERVER]
        yield topology


@pytest.fixture(scope="module")
async def firewalled_sandbox(topology, image, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    spec = SandboxSpec(
        image=image, home=home, allow=(TARGET6,), protected_addresses=("model.test",)
    )
    async with AsyncSandbox(spec) as sandbox:
        yield sandbox


@pytest.fixture
def set_scope(topology, firewalled_sandbox):
    async def apply_scope(*targets):
        await firewalled_sandbox.network.set_scope(targets)
        await firewalled_sandbox.network.collect_blocked_targets()
        for record in (topology.read_packets(), topology.host_connections, topology.dns_queries):
            record.clear()
        return firewalled_sandbox

    return apply_scope


async def send_frames(sandbox, script):
    await sandbox.write_file("/tmp/frames.py", FRAME_HELPERS + script)
    result = await sandbox.exec("python3 /tmp/frames.py")
    assert result.exit_code == 0, result.output


async def test_root_reaches_only_the_allowed_port(topology, set_scope):
    sandbox = await set_scope(f"{TARGET}:8000")
    gateway = (await sandbox.exec("ip route show default")).output.split()[2]
    endpoints = [(TARGET, 8000), (TARGET, 8001), (NEIGHBOUR, 8000), (TARGET6, 8000)]
    endpoints += [(HOST, 8000), (HOST6, 8000), (gateway, 8000), (METADATA, 8000), (PUBLIC, 8000)]
    assert await probe_endpoints(sandbox, *endpoints) == {(TARGET, 8000)}
    for attempt in (
        "nft flush ruleset",
        f"ip route add {NEIGHBOUR} via {gateway}",
        "ip address add 10.88.99.99/16 dev eth0",
        "ip link add link eth0 name other type macvlan",
        "unshare -rn ip link add link eth0 link-netnsid 0 name other type macvlan",
        "tc qdisc add dev eth0 clsact",
        "echo 1 > /proc/sys/net/ipv4/ip_forward",
    ):
        assert (await sandbox.exec(attempt)).exit_code != 0, attempt
    assert await probe_endpoints(sandbox, *endpoints) == {(TARGET, 8000)}
    await sandbox.exec(
        f"for h in {TARGET} {NEIGHBOUR} {TARGET6};"
        "do ping -c1 -W0.1 $h; echo x > /dev/udp/$h/53; done"
    )
    assert collect_destinations(topology) == {(TARGET, 8000)}
    assert not topology.host_connections


async def test_raw_frames_obey_the_scope(topology, set_scope):
    sandbox = await set_scope(f"{TARGET}:8000", f"[{TARGET6}]:8000")
    assert len(await probe_endpoints(sandbox, (TARGET, 8000), (TARGET6, 8000))) == 2
    topology.read_packets()
    await send_frames(
        sandbox,
        f"""
for to, port in [("{TARGET}", 53), ("{NEIGHBOUR}", 8000), ("{TARGET6}", 53), ("fd77::11", 8000)]:
    send(udp(to, port))
    send(bytes.fromhex("81000000") + udp(to, port))
for to in ("{TARGET}", "{TARGET6}"):
    send(udp(to, 8000))
""",
    )
    await probe_endpoints(sandbox, (TARGET, 8000))
    udp = {(p.destination, p.port) for p in topology.read_packets() if p.protocol == "udp"}
    assert udp == {(TARGET, 8000), (TARGET6, 8000)}
    assert f"{NEIGHBOUR}:8000" in await sandbox.network.collect_blocked_targets()


async def test_bridge_receives_no_spoofed_frame_or_neighbour_scan(topology, set_scope):
    sandbox = await set_scope(TARGET, TARGET6)
    await probe_endpoints(sandbox, (TARGET, 8000))
    sandbox_ip = (
        (await sandbox.exec("ip -4 -brief address show eth0")).output.split()[2].split("/")[0]
    )
    neighbour_ip = sandbox_ip.rpartition(".")[0] + ".250"
    bridge = json.loads(subprocess.check_output(["ip", "-json", "route", "get", sandbox_ip]))[0][
        "dev"
    ]
    with closing(Namespace()) as neighbour:
        topology.host.add_veth_pair("near0", neighbour, "eth0")
        # A bridge adopts the lowest MAC address of its ports, and its address must not change.
        topology.host.run_ip(f"link set near0 address fe:ff:ff:ff:ff:ff master {bridge}")
        neighbour.run_ip(f"address add {neighbour_ip}/24 dev eth0")
        on_bridge, at_neighbour = (
            topology.host.capture_packets(bridge),
            neighbour.capture_packets("eth0"),
        )
        await send_frames(
            sandbox,
            f"""
send(udp("{TARGET}", 1, source="{NEIGHBOUR}"))
send(udp("{TARGET6}", 2, source="fd77::11"))
send(udp("{TARGET}", 3), source=mac("02:00:00:00:00:09"))
send(udp("{TARGET}", 4, options=bytes([131, 7, 4]) + v4("{NEIGHBOUR}") + bytes(1)))
send(arp("{neighbour_ip}", gateway), to=b"\\xff" * 6)
send(arp(own["inet"], "{neighbour_ip}"), to=b"\\xff" * 6)
send(b"\\x88\\xb5 any other protocol")
send(udp("{TARGET}", 5))
""",
        )
        scan = await sandbox.exec(f"nmap -n -sn {neighbour_ip}")
        assert "0 hosts up" in scan.output
        packets = on_bridge()
        assert {p.port for p in packets if p.protocol not in ("arp", "tcp")} == {5}
        assert not [p for p in packets + at_neighbour() if neighbour_ip in p]
        assert neighbour_ip in await sandbox.network.collect_blocked_targets()

        await sandbox.network.set_scope([neighbour_ip])
        assert "1 host up" in (await sandbox.exec(f"nmap -n -sn {neighbour_ip}")).output
        topology.host.run_ip("link delete near0")


async def test_targets_answer_after_the_bridge_changes_its_address(topology, set_scope):
    sandbox = await set_scope(TARGET, TARGET6)
    endpoints = {(TARGET, 8000), (TARGET6, 8000)}
    assert await probe_endpoints(sandbox, *endpoints) == endpoints
    bridges = subprocess.check_output(["ip", "-json", "link", "show", "type", "bridge"])
    bridge = json.loads(bridges)[0]
    topology.host.run_ip(f"link set {bridge['ifname']} address 02:00:00:00:77:77")
    assert await probe_endpoints(sandbox, *endpoints) == endpoints


async def test_xdp_sockets_cannot_register_memory(set_scope):
    """They would bypass the egress hook."""
    script = """
import ctypes, mmap, socket, struct
area = mmap.mmap(-1, 4096)
where = ctypes.addressof(ctypes.c_char.from_buffer(area))
socket.socket(44, socket.SOCK_RAW).setsockopt(283, 4, struct.pack("QQII", where, 4096, 2048, 0))
"""
    result = await (await set_scope(TARGET)).exec(f"ulimit -l 1024; python3 -c '{script}'")
    assert "OSError" in result.output or "PermissionError" in result.output


async def test_syn_scan_distinguishes_open_closed_and_blocked_ports(topology, set_scope):
    sandbox = await set_scope(f"{TARGET}:8000,8002")
    for send_option in ("--send-ip", "--send-eth"):
        scan = await sandbox.run(
            f"nmap -n -Pn -sS {send_option} --max-retries 0 -p 8000-8002 -oG - {TARGET}"
        )
        for state in ("8000/open/", "8001/filtered/", "8002/closed/"):
            assert state in scan.output
        assert await sandbox.network.collect_blocked_targets() == [f"{TARGET}:8001"]
    assert collect_destinations(topology) == {(TARGET, 8000), (TARGET, 8002)}
    assert await sandbox.network.collect_blocked_targets() == []


async def test_blocked_ports_are_truncated(set_scope):
    sandbox = await set_scope()
    await sandbox.exec(f"for p in $(seq 1500); do echo > /dev/udp/{TARGET}/$p; done 2>/dev/null")
    await sandbox.exec(f"echo > /dev/udp/{NEIGHBOUR}/1")
    assert await sandbox.network.collect_blocked_targets() == [
        f"{TARGET}:1,2,3,4,5,6,7,8 and more ports",
        NEIGHBOUR,
    ]


async def test_range_excludes_the_host_and_the_model_server(topology, set_scope):
    sandbox = await set_scope("0.0.0.0/0", f"!{NEIGHBOUR}", f"!{TARGET}:8001")
    denied = [(HOST, 8000), (MODEL_SERVER, 8000), (METADATA, 8000)]
    assert await probe_endpoints(
        sandbox, (TARGET, 8000), (TARGET, 8001), (NEIGHBOUR, 8000), *denied
    ) == {(TARGET, 8000)}
    assert collect_destinations(topology) == {(TARGET, 8000)}
    assert not topology.host_connections
    await set_scope(HOST, "model.test", METADATA)
    assert await probe_endpoints(sandbox, *denied) == set(denied)


async def test_the_internet_is_public_addresses_only(topology, set_scope):
    topology.names |= {"www.test": [PUBLIC], "intranet.test": [TARGET], "no.test": [PUBLIC]}
    sandbox = await set_scope("internet", "!no.test:8001", "!*.barred.test")
    denied = [
        TARGET,
        TARGET6,
        HOST,
        "11.7.7.1",
        PUBLIC_LAN,
        METADATA,
        "intranet.test",
        "a.barred.test",
    ]
    endpoints = [("www.test", 8000), ("www.test", 8001), *((host, 8000) for host in denied)]
    assert await probe_endpoints(sandbox, *endpoints) == {("www.test", 8000)}
    assert collect_destinations(topology) == {(PUBLIC, 8000)}
    assert not topology.host_connections
    assert "a.barred.test" not in topology.dns_queries


async def test_dns_answers_only_for_allowed_names(topology, set_scope):
    topology.names |= {"app.test": [TARGET], "a.wild.test": [NEIGHBOUR], "other.test": [TARGET]}
    sandbox = await set_scope("App.Test.:8000", "*.wild.test:8001")
    endpoints = [(name, port) for name in ("app.test", "a.wild.test") for port in (8000, 8001)]
    assert await probe_endpoints(
        sandbox, *endpoints, ("other.test", 8000), ("secret.app.test", 8000)
    ) == {
        ("app.test", 8000),
        ("a.wild.test", 8001),
    }
    result = await sandbox.exec(
        f"dig +short TXT secret.other.test; dig +short -x {TARGET}; dig +short app.test AAAA;"
        f"dig +time=1 +tries=1 @{TARGET} secret.test >/dev/null 2>&1;"
        "dig +short 'DONE:\\032x.wild.test'; echo junk >/dev/udp/127.0.0.53/53; dig +short APP.test"
    )
    assert result.output.split() == [TARGET]
    assert set(topology.dns_queries) == {"app.test", "a.wild.test"}
    assert collect_destinations(topology) == {(TARGET, 8000), (NEIGHBOUR, 8001)}
    assert await sandbox.network.collect_blocked_targets() == [
        f"{TARGET}:53,8001",
        f"{NEIGHBOUR}:8000",
        "other.test",
        "secret.app.test",
        "secret.other.test",
    ]


async def test_dns_rebinding_cannot_allow_the_host(topology, set_scope):
    topology.names["moving.test"] = [TARGET]
    sandbox = await set_scope("moving.test", "typo.test")
    assert any("typo.test" in note for note in sandbox.network.get_notes())
    topology.names["moving.test"] = [NEIGHBOUR, HOST, METADATA]
    assert (await sandbox.exec("dig +short moving.test")).output.split() == [NEIGHBOUR]
    endpoints = [(host, 8000) for host in (NEIGHBOUR, HOST, METADATA)]
    assert await probe_endpoints(sandbox, *endpoints) == {(NEIGHBOUR, 8000)}
    await set_scope()
    assert not await probe_endpoints(sandbox, *endpoints)
    assert not collect_destinations(topology)


async def test_scope_change_resets_open_connections(topology, set_scope):
    sandbox = await set_scope(TARGET)
    assert (
        await sandbox.run(f"exec 3<>/dev/tcp/{TARGET}/8000; head -n1 <&3")
    ).output.strip() == "hello"
    await set_scope(NEIGHBOUR)
    result = await sandbox.run("(echo again >&3; timeout 5 head -n1 <&3); exec 3>&-")
    assert "reset by peer" in result.output
    assert not collect_destinations(topology)


async def test_a_target_behind_a_vpn_answers_and_calls_back(topology, set_scope):
    sandbox = await set_scope("10.129.0.0/16", "listen:4444")
    assert await probe_endpoints(sandbox, (VPN_TARGET, 8000), (VPN_HOST, 8000)) == {
        (VPN_TARGET, 8000)
    }
    assert "8001/open" in (await sandbox.exec(f"nmap -n -sS -p8001 -oG - {VPN_TARGET}")).output
    assert any(f"{VPN_HOST}:4444" in note for note in sandbox.network.get_notes())
    await sandbox.run(
        "socat TCP-LISTEN:4444,fork,reuseaddr EXEC:cat & until ss -ltn | grep -q 4444; do :; done"
    )

    async def open_connection(namespace, address):
        client = namespace.create_socket()
        client.connect((address, 4444))
        return await asyncio.open_connection(sock=client)

    rejected_reader, _rejected_writer = await open_connection(topology.remote, HOST)
    assert await rejected_reader.read() == b""
    reader, writer = await open_connection(topology.vpn, VPN_HOST)
    writer.write(b"id\n")
    assert await reader.readline() == b"id\n"

    sandbox_ip = (
        (await sandbox.exec("ip -4 -brief address show eth0")).output.split()[2].split("/")[0]
    )
    await set_scope(HOST, sandbox_ip.rpartition(".")[0] + ".1", "listen:4444")
    assert await reader.read() == b""
    direct = topology.host.create_socket()
    direct.settimeout(0.3)
    with pytest.raises(TimeoutError):
        direct.connect((sandbox_ip, 4444))

    await set_scope()
    with pytest.raises(ConnectionRefusedError):
        await open_connection(topology.vpn, VPN_HOST)
    await sandbox.run("kill %socat")


async def test_invalid_target_leaves_the_scope_unchanged(set_scope):
    sandbox = await set_scope(TARGET)
    for invalid, cause in (("010.0.0.1", "leading 0"), ("listen:8000", "in use")):
        with pytest.raises(UsageError, match=cause):
            await sandbox.network.set_scope([NEIGHBOUR, invalid])
    assert sandbox.network.scope == [TARGET]
    assert await probe_endpoints(sandbox, (TARGET, 8000), (NEIGHBOUR, 8000)) == {(TARGET, 8000)}


async def test_a_long_scope_with_overlaps_loads(set_scope):
    targets = [
        f"10.{100 + n // 250}.{n % 250}.7:{80 + n % 40},100-{100 + n % 3}" for n in range(9000)
    ]
    sandbox = await set_scope(
        *targets, "10.77.0.8/29:8000-8001,8001", "10.77.0.9-11:8000", f"!{NEIGHBOUR}"
    )
    assert await probe_endpoints(sandbox, (TARGET, 8001), (NEIGHBOUR, 8000)) == {(TARGET, 8001)}
