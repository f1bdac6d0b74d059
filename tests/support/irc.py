"""InspIRCd with Atheme's services on loopback, and an IRC client to play a user."""

import asyncio
import base64
import contextlib
import os
import shutil

import irctokens

from tests.support.servers import ChatUser, Daemon, create_certificate, is_listening, reserve_port
from tests.support.waiting import wait_until

PASSWORD = "correct-horse"

# The flood limits are those of Debian's example: 10 lines at once, then 1 a second. Without
# fake lag, a client that passes them is disconnected.
INSPIRCD = """
<server name="irc.test" description="test" network="test" id="1AA">
<admin name="test" nick="test" email="test@irc.test">
<path datadir="{directory}" logdir="{directory}" runtimedir="{directory}">
<pid file="{directory}/inspircd.pid">
<dns server="127.0.0.1" timeout="1">
<bind address="127.0.0.1" port="{port}" type="clients">
<bind address="127.0.0.1" port="{tls_port}" type="clients" sslprofile="tls">
<bind address="127.0.0.1" port="{link_port}" type="servers">
<sslprofile name="tls" provider="gnutls" certfile="{cert}" keyfile="{key}" dhfile="" hash="sha256"
    requestclientcert="no">
<connect allow="*" localmax="200" globalmax="200" resolvehostnames="no" useident="no"
    recvq="8192" threshold="{burst}" commandrate="{rate}" fakelag="no" pingfreq="120">
<link name="services.test" ipaddr="127.0.0.1" port="{link_port}" allowmask="127.0.0.0/8"
    sendpass="link" recvpass="link">
<uline server="services.test" silent="yes">
<sasl target="services.test" requiressl="no">
<chanhistory maxlines="50" prefixmsg="no" bots="yes">
<options defaultmodes="not">
"""
MODULES = """cap sha256 ssl_gnutls spanningtree services_account sasl ircv3 ircv3_accounttag
    ircv3_batch ircv3_servertime chanhistory svshold chghost"""

ATHEME = """
serverinfo {{ name = "services.test"; desc = "test"; numeric = "00A"; recontime = 1;
    netname = "test"; hidehostsuffix = "test"; adminname = "test"; adminemail = "test@irc.test";
    registeremail = "test@irc.test"; auth = none; casemapping = rfc1459; maxlogins = 100;
    maxusers = 100; loglevel = {{ error; info; network; }}; }};
uplink "irc.test" {{ host = "127.0.0.1"; port = {link_port}; password = "link"; }};
nickserv {{ nick = "NickServ"; user = "NickServ"; host = "services.test"; real = "NickServ";
    no_nick_ownership; }};
saslserv {{ nick = "SaslServ"; user = "SaslServ"; host = "services.test"; real = "SaslServ"; }};
general {{ flood_msgs = 0; }};
"""
SERVICES = """protocol/inspircd backend/opensex nickserv/main nickserv/logout saslserv/main
    saslserv/plain"""


class IrcServer:
    """Every name in `accounts` is registered, with PASSWORD."""

    def __init__(self, directory, accounts, burst=10, lines_per_second=1):
        self.port, self.tls_port, link_port = reserve_port(), reserve_port(), reserve_port()
        self.cert, key = create_certificate(directory)
        values = vars(self) | {"directory": directory, "link_port": link_port, "key": key}
        (directory / "inspircd.conf").write_text(
            INSPIRCD.format(**values, burst=burst, rate=lines_per_second * 1000)
            + "".join(f'<module name="{name}">\n' for name in MODULES.split())
        )
        (directory / "atheme.conf").write_text(
            "".join(f'loadmodule "modules/{name}";\n' for name in SERVICES.split())
            + ATHEME.format(**values)
        )
        (directory / "services.db").write_text(
            "DBV 12\n"
            + "".join(
                f"MU AAAAAA{number:03} {name} {PASSWORD} {name}@irc.test 1 1 +s default\n"
                for number, name in enumerate(accounts)
            )
        )
        inspircd = shutil.which("inspircd", path=f"{os.environ['PATH']}:/usr/sbin")
        assert inspircd and shutil.which("atheme-services"), "install inspircd and atheme-services"
        self.ircd = Daemon(
            [inspircd, "--nofork", "--runasroot", "--config", directory / "inspircd.conf"],
            directory / "inspircd.out",
        )
        self.services = Daemon(
            ["atheme-services", "-n", "-r", "-c", directory / "atheme.conf", "-D", directory]
            + ["-l", directory / "atheme.log", "-p", directory / "atheme.pid"],
            directory / "atheme.out",
        )

    async def start(self):
        self.ircd.start()
        await self.ircd.wait_until_ready(lambda: is_listening(self.port))
        self.services.start()
        await self.services.wait_until_ready(lambda: "synching" in self.services.log.read_text())

    async def stop(self):
        self.services.stop()
        self.ircd.stop()


class IrcUser(ChatUser):
    """Logged in to `account` if there is one. `lines` holds all that the server sent."""

    def __init__(self, server, channel, nick, account=None):
        super().__init__()
        self.server, self.channel, self.nick, self.account = server, channel, nick, account
        self.lines = []

    async def connect(self):
        reader, self.writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        self.lines = []
        self.reading = asyncio.create_task(self._read(reader))
        if self.account:
            self.send("CAP REQ sasl", "AUTHENTICATE PLAIN")
            await self.wait_for_command("AUTHENTICATE")
            proof = base64.b64encode(f"\0{self.account}\0{PASSWORD}".encode()).decode()
            self.send(f"AUTHENTICATE {proof}")
            await self.wait_for_command("903")
        self.send(f"NICK {self.nick}", "USER user 0 * user", "CAP END")
        await self.wait_for_command("001")
        self.send(f"JOIN {self.channel}")
        await self.wait_for_command("366")
        return self

    async def _read(self, reader):
        with contextlib.suppress(ConnectionError):
            async for raw in reader:
                line = irctokens.tokenise(raw)
                self.lines.append(line)
                if line.command == "PING":
                    self.send(f"PONG :{line.params[-1]}")
                elif line.command in ("PRIVMSG", "NOTICE"):
                    shown = self.public if line.params[0] == self.channel else self.private
                    shown.append(line.params[1])

    async def wait_for_command(self, command):
        await wait_until(
            lambda: any(line.command == command for line in self.lines),
            lambda: f"{command} in {self.lines}",
        )

    def send(self, *lines):
        self.writer.write("".join(f"{line}\r\n" for line in lines).encode())

    async def send_message(self, text):
        self.send(f"PRIVMSG {self.channel} :{text}")

    async def close(self):
        self.reading.cancel()
        self.writer.close()
