"""Network namespaces that are isolated from the real network.

The test's own thread moves into `host`, and so does every podman that it starts. Any address may be
used here, public ones too: no packet can leave.
"""

import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from typing import NamedTuple

CLONE_NEWNET = 0x40000000
ETH_P_ALL = 3
TUNSETIFF, IFF_TUN_NO_PI = 0x400454CA, 0x1001
libc = ctypes.CDLL(None, use_errno=True)


class Packet(NamedTuple):
    protocol: str
    source: str
    destination: str
    port: int | None = None


class Namespace:
    def __init__(self):
        self._exit_stack = ExitStack()
        with _restore_namespace():
            _check_errno(libc.unshare(CLONE_NEWNET))
            self.file = self._exit_stack.enter_context(open("/proc/thread-self/ns/net"))  # noqa: SIM115
        self.path = f"/proc/{os.getpid()}/fd/{self.file.fileno()}"
        self.run_ip("link set lo up")

    @contextmanager
    def enter_namespace(self):
        with _restore_namespace():
            _check_errno(libc.setns(self.file.fileno(), CLONE_NEWNET))
            yield

    def run_ip(self, *commands):
        with self.enter_namespace():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def add_veth_pair(self, device, other, peer_device):
        self.run_ip(f"link add {device} type veth peer name {peer_device} netns {other.path}")
        self.run_ip(f"link set {device} up")
        other.run_ip(f"link set {peer_device} up")

    def add_tunnel(self, other):
        """A tun0 in each, with a thread that forwards packets between them as a VPN client does."""
        descriptors = [self._create_tun(), other._create_tun()]
        stopped = threading.Event()

        def forward_packets():
            while not stopped.is_set():
                for descriptor in select.select(descriptors, [], [], 0.1)[0]:
                    with suppress(OSError):
                        os.write(
                            descriptors[descriptor == descriptors[0]], os.read(descriptor, 65536)
                        )

        thread = threading.Thread(target=forward_packets)
        thread.start()
        for cleanup in (
            lambda: [os.close(descriptor) for descriptor in descriptors],
            thread.join,
            stopped.set,
        ):
            self._exit_stack.callback(cleanup)

    def _create_tun(self):
        with self.enter_namespace():
            descriptor = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", b"tun0", IFF_TUN_NO_PI))
        self.run_ip("link set tun0 up")
        return descriptor

    def create_socket(self, *arguments):
        with self.enter_namespace():
            return self._exit_stack.enter_context(socket.socket(*arguments))

    def start_server(self, port, handler):
        """Runs `handler(connection)` in a thread for each client, on every address."""
        server = self.create_socket(socket.AF_INET6)
        server.bind(("::", port))
        server.listen(64)
        self._exit_stack.callback(server.shutdown, socket.SHUT_RDWR)

        def handle_connection(connection):
            with connection, suppress(OSError):
                handler(connection)

        def accept_connections():
            with suppress(OSError):
                while True:
                    threading.Thread(
                        target=handle_connection, args=(server.accept()[0],), daemon=True
                    ).start()

        threading.Thread(target=accept_connections, daemon=True).start()

    def capture_packets(self, device):
        """Returns a function that gives the packets which have arrived since its last call."""
        raw = self.create_socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        raw.setsockopt(socket.SOL_SOCKET, 33, 1 << 24)  # SO_RCVBUFFORCE
        raw.bind((device, ETH_P_ALL))
        raw.setblocking(False)

        def read_packets():
            packets = []
            with suppress(BlockingIOError):
                while True:
                    data, (_, ether_type, direction, *_) = raw.recvfrom(128)
                    if direction != socket.PACKET_OUTGOING and (
                        packet := _parse_packet(ether_type, data)
                    ):
                        packets.append(packet)
            return packets

        return read_packets

    def close(self):
        self._exit_stack.close()


def _parse_packet(ether_type, data):
    if ether_type == 0x0806:
        return Packet("arp", str(ip_address(data[14:18])), str(ip_address(data[24:28])))
    if ether_type == 0x0800:
        protocol_number, source, destination, payload = data[9], data[12:16], data[16:20], data[20:]
    elif ether_type == 0x86DD:
        protocol_number, source, destination, payload = data[6], data[8:24], data[24:40], data[40:]
        if protocol_number == 0 or (protocol_number == 58 and payload[0] >= 130):
            return None  # neighbours and multicast groups
    else:
        return Packet(hex(ether_type), "", "")
    name = {1: "icmp", 6: "tcp", 17: "udp", 58: "icmp"}.get(protocol_number, str(protocol_number))
    port = int.from_bytes(payload[2:4]) if name in ("tcp", "udp") else None
    return Packet(name, str(ip_address(source)), str(ip_address(destination)), port)


@contextmanager
def _restore_namespace():
    with open("/proc/thread-self/ns/net") as previous:
        try:
            yield
        finally:
            _check_errno(libc.setns(previous.fileno(), CLONE_NEWNET))


def _check_errno(result):
    if result:
        raise OSError(ctypes.get_errno(), "these tests create network namespaces, and need root")
