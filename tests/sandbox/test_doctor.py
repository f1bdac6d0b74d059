"""The sandbox check of `codriver doctor`, on real podman."""

import re

from codriver.bridge.config import Settings
from codriver.bridge.setup.system_packages import check_sandbox
from codriver.sandbox.scope import nftables


async def test_one_connection_is_refused_and_one_arrives(image):
    result = await check_sandbox(Settings(image=image))
    assert result.ok, result.text
    assert re.search(r"at (\S+) was refused\n.* to \1 arrived", "\n".join(result.details))


async def test_a_firewall_without_rules_is_a_failure(image, monkeypatch):
    monkeypatch.setattr(nftables, "build_ruleset", lambda *_: "add table inet codriver\n")
    result = await check_sandbox(Settings(image=image))
    assert not result.ok and "NOT enforced" in result.text


async def test_a_firewall_that_cannot_start_is_a_failure(image):
    result = await check_sandbox(Settings(image=image, network="missing"))
    assert not result.ok and "the firewall sidecar did not start" in result.text
