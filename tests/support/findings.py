"""Builds `report_finding` calls and nmap's XML."""

from xml.sax.saxutils import quoteattr

from tests.support.scripted import make_tool_call


def make_finding_call(title, evidence, **fields):
    defaults = {"severity": "high", "target": "10.0.0.1", "description": "", "remediation": ""}
    return make_tool_call("report_finding", title=title, evidence=evidence, **defaults | fields)


def build_host_xml(address, products, closed=(), reason="syn-ack"):
    ports = "".join(
        f'<port protocol="tcp" portid="{port}">'
        f'<state state="{"closed" if port in closed else "open"}"/>'
        f'<service name="svc" product={quoteattr(products.get(port, ""))}/></port>'
        for port in (*products, *closed)
    )
    return (
        f'<host><status state="up" reason="{reason}"/><address addr="{address}" addrtype="ipv4"/>'
        f'<address addr="00:11:22:33:44:55" addrtype="mac"/><ports>{ports}</ports></host>'
    )


def build_scan_xml(*hosts, start=1):
    prolog = '<?xml version="1.0" encoding="UTF-8"?><!DOCTYPE nmaprun>'
    return f'{prolog}<nmaprun start="{start}">{"".join(hosts)}</nmaprun>'
