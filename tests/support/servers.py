"""Ports, certificates, processes and a base client for the tests' chat servers."""

import atexit
import datetime
import ipaddress
import socket
import subprocess

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.waiting import wait_until


def reserve_port():
    """The port stays bound, so that it is not reassigned while its server is down."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def create_certificate(directory, name="server", address="127.0.0.1"):
    """Writes a certificate and its key, and returns their paths."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(names, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    paths = directory / f"{name}.pem", directory / f"{name}.key"
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths


class Daemon:
    """A server process that writes to a log file."""

    def __init__(self, argv, log):
        self.argv, self.log, self.process = [str(word) for word in argv], log, None

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.argv, cwd=self.log.parent, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    async def wait_until_ready(self, condition):
        await wait_until(lambda: self.process.poll() is not None or condition(), self.log.read_text)
        assert self.process.poll() is None, self.log.read_text()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class ChatUser:
    """Collects a user's messages: `public` from the channel, `private` to them alone."""

    def __init__(self):
        self.public, self.private = [], []

    async def wait_for_message(self, text, min_count=1):
        await wait_until(
            lambda: self.count(text) >= min_count, lambda: f"{text!r} in {self.public}"
        )

    async def wait_for_any_message(self, text):
        """Wait for `text` in a public or private message."""
        await wait_until(
            lambda: any(text in line for line in self.public + self.private),
            lambda: f"{text!r} in {self.public} or {self.private}",
        )

    def clear_messages(self):
        self.public.clear()
        self.private.clear()

    def count(self, text):
        return sum(line.count(text) for line in self.public)
