import socket

import pytest

from codriver.bridge.adapters.web.address import build_base_url, create_listener, find_request_error
from codriver.bridge.config import Settings
from codriver.errors import UsageError


@pytest.mark.parametrize(
    ("options", "remediation"),
    [
        ({"host": "0.0.0.0"}, "--tls-cert and --tls-key, or .* --public-url"),
        ({"host": ""}, "--tls-cert"),
        ({"host": "0.0.0.0", "public_url": "http://room.example/"}, "HTTPS address"),
        ({"public_url": "room.example"}, "HTTPS address"),
        ({"public_url": "https://room.example:x/"}, "HTTPS address"),
        ({"tls_cert": "cert.pem"}, "together"),
    ],
)
def test_an_unsafe_address_is_refused_with_a_remediation(options, remediation):
    with pytest.raises(UsageError, match=remediation):
        create_listener(Settings(port=0, **options))


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(UsageError, match=f"port {port} is in use.*--port"):
            create_listener(Settings(port=port))


def test_links_name_the_address_that_members_open():
    assert build_base_url(Settings(host="::1"), 5) == "http://[::1]:5/"
    assert (
        build_base_url(Settings(public_url="https://a.example/room"), 5)
        == "https://a.example/room/"
    )


@pytest.mark.parametrize(
    ("host", "origin", "is_allowed"),
    [
        ("127.0.0.1:7700", None, True),
        ("localhost:9000", "http://localhost:9000", True),
        ("[::1]:7700", "http://[::1]:7700", True),
        ("room.example", "https://room.example", True),
        ("127.0.0.1:7700", "https://room.example", True),
        ("127.0.0.1:7700", "http://127.0.0.1:8000", False),
        ("127.0.0.1:7700", "null", False),
        ("room.example", "https://room.example.net", False),
        ("rebound.example:7700", "http://rebound.example:7700", False),
        ("[", None, False),
        ("", None, False),
    ],
)
def test_host_and_origin_are_validated(host, origin, is_allowed):
    assert (
        find_request_error("https://Room.example:443/", "http", host, origin) is None
    ) == is_allowed
