from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.bridge.config import split_targets
from codriver.errors import UsageError
from codriver.sandbox.scope import address_policy, dns
from codriver.sandbox.scope.file_parser import parse_scope, read_scope_file
from codriver.sandbox.scope.targets import normalise_targets, parse_target

seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)


def normalise_target(target):
    return str(parse_target(target))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 10.0.0.1 ", "10.0.0.1"),
        ("10.0.0.1/32", "10.0.0.1"),
        ("10.0.0.0/255.255.255.0", "10.0.0.0/24"),
        ("10.0.0.0/24:443,80", "10.0.0.0/24:80,443"),
        ("10.0.0.*", "10.0.0.0/24"),
        ("10.0.*.*", "10.0.0.0/16"),
        ("10.0.0.1-20", "10.0.0.1-10.0.0.20"),
        ("10.0.0.1 – 10.0.1.9", "10.0.0.1-10.0.1.9"),
        ("10.0.0.1:8000-8100", "10.0.0.1:8000-8100"),
        ("2001:DB8:0::1", "2001:db8::1"),
        ("2001:0db8:0000::/48", "2001:db8::/48"),
        ("[2001:db8::1]:443", "[2001:db8::1]:443"),
        ("[2001:db8::/64]:443", "[2001:db8::/64]:443"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
        ("App.Example.COM.", "app.example.com"),
        ("*.example.com:443", "*.example.com:443"),
        ("3com.example", "3com.example"),
        ("web-01", "web-01"),
        ("https://user:pass@example.com/a?b=c#d", "example.com:443"),
        ("http://example.com:8080/", "example.com:8080"),
        ("https://*.example.com", "*.example.com:443"),
        ("http://[2001:db8::1]/", "[2001:db8::1]:80"),
        ("http://internet/", "internet.:80"),
        ("http://exclude", "exclude.:80"),
        ("! 10.0.0.5", "!10.0.0.5"),
        ("Exclude: db.example.com:22", "!db.example.com:22"),
        ("-10.0.0.5", "!10.0.0.5"),
        # An excluded URL excludes every port.
        ("!https://admin.example.com/", "!admin.example.com"),
        ("Internet:443", "internet:443"),
        ("listen:4444", "listen:4444"),
    ],
)
def test_target_is_normalised(text, expected):
    assert normalise_target(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("", "!", "*", "*.", "a.*.com", "a..b", "a b", "example.com/admin", "bücher.example"),
        *("010.0.0.1", "10.0.0.01-5", "0x7f.0.0.1", "0x7f000001", "2130706433", "10.1", "10.0.0"),
        *("10.0.0.256", "10.0.0.20-1", "10.0.0.1-300", "10.0.0.5/24", "10.0.0.0/33", "10.*"),
        *("10.0.1-3.5", "10.0.0.1o", "10.0.0.l", "10.0.0.1,10.0.0.2", "10.0.0.1-::1"),
        *("a:0", "a:65536", "a:", ":80", "a:http", "a:90-80", "fe80::1%eth0", "2001:db8::1:80:"),
        *("foo://a", "http://a\\@b/", "listen", "!internet", "packages:80", "a;drop", "a" * 5000),
        "- 10.0.0.1",
    ],
)
def test_ambiguous_target_is_rejected(text):
    with pytest.raises(UsageError, match="is not a target"):
        normalise_target(text)


CLIENT_FILE = """\
# Auftrag 14, Büro
In scope:
10.0.0.0/24    # office
https://app.example.com/#/login
* *.dev.example.com
10.0.0.0/24
10.0.0.9  # out of scope

OUT OF SCOPE:
10.0.0.1-5
"""
CLIENT_SCOPE = [
    "10.0.0.0/24",
    "app.example.com:443",
    "*.dev.example.com",
    "!10.0.0.9",
    "!10.0.0.1-10.0.0.5",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \t\n\n"])
def test_encoding_and_line_ends_do_not_change_the_scope(tmp_path, encoding, line_end):
    path = tmp_path / "scope.txt"
    path.write_bytes(CLIENT_FILE.replace("\n", line_end).encode(encoding))
    assert read_scope_file(path) == CLIENT_SCOPE


@pytest.mark.parametrize("line", ["010.0.0.1", "Internet", "listen:22", "a b", "Third parties:"])
def test_a_bad_line_is_named(line):
    with pytest.raises(UsageError, match="scope.txt, line 3: "):
        parse_scope(f"10.0.0.1\n\n{line}\n", "scope.txt")


@pytest.mark.parametrize("word", ["exclude", "Except", "not", "exclude:", "!", "-"])
def test_exclusion_word_between_targets_is_rejected(word):
    with pytest.raises(UsageError, match="is not a target"):
        normalise_targets(split_targets(f"10.0.0.0/24 {word} 10.0.0.5"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("10.0.0.1".encode("utf-16"), "save it as UTF-8"),
        (b"#" * (5 << 20), "over 4 MB"),
        (b"".join(b"h%d.test\n" % n for n in range(10_001)), "over 10000"),
        (b"# nothing yet\n", "no targets"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected(tmp_path, content, cause):
    if content:
        (tmp_path / "scope").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        read_scope_file(tmp_path / "scope")


FRAGMENTS = [
    *"0123456789.:/-*![]@,#% \n\t{};\"'\\xé٣²",
    "10.0.0.",
    "::",
    "::ffff:",
    "fd00",
    "http://",
]
FRAGMENTS += ["a", ".com", "internet", "listen", "exclude", "not", "/24", ":80", "10.0.0.0", "255"]


@settings(seeded, max_examples=1000)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=7).map("".join) | st.text(max_size=20))
def test_any_text_is_rejected_or_round_trips(text):
    for read in (lambda: [normalise_target(text)], lambda: parse_scope(text, "file")):
        try:
            targets = read()
        except UsageError:
            continue
        for target in targets:
            assert normalise_target(target) == target
            assert set(target) <= set("abcdefghijklmnopqrstuvwxyz0123456789.:/-_*![],")


ADDRESSES = st.ip_addresses(v=4) | st.ip_addresses(network="2001:db8::/32")
SPELLINGS = ["{}", " {}\t", "- {}", "* {} # web", '"{}",', "12. {}"]
EXCLUDED_SPELLINGS = [
    "!{}",
    "- ! {}",
    "-{}",
    "exclude {}",
    "Excluded: {}",
    "{} # fragile, out of scope",
]
LINES = st.tuples(ADDRESSES, st.sampled_from(SPELLINGS + EXCLUDED_SPELLINGS))


@settings(seeded, max_examples=150)
@given(st.lists(LINES), st.lists(LINES), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans())
def test_file_allows_exactly_its_targets_minus_exclusions(listed, excluded, line_end, uppercase):
    def format_lines(entries):
        return [spelling.format(address.exploded) for address, spelling in entries]

    text = line_end.join([*format_lines(listed), "Out of scope:", *format_lines(excluded)])
    targets = map(parse_target, parse_scope(text.upper() if uppercase else text, "file"))
    hosts = address_policy.build_policy(
        targets, address_policy.HostTopology(), {}, {}
    ).reachable_spans
    expected = {address for address, _ in listed} - {address for address, _ in excluded}
    expected -= {address for address, spelling in listed if spelling in EXCLUDED_SPELLINGS}
    # An address within a protected range is listed explicitly, and so allowed.
    assert hosts == address_policy.merge_spans(
        address_policy.to_spans(map(address_policy.encode_address, expected))
    )


small_spans = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)).map(sorted).map(tuple))


@seeded
@given(small_spans, small_spans)
def test_subtracting_spans_is_subtracting_sets(spans, removed):
    def expand_spans(spans):
        return {n for low, high in spans for n in range(low, high + 1)}

    assert expand_spans(address_policy.subtract_spans(spans, removed)) == expand_spans(
        spans
    ) - expand_spans(removed)


@pytest.mark.parametrize(
    ("scope", "allowed", "denied"),
    [
        ("internet", "8.8.8.8 2606:4700::1", "10.1.1.1 100.64.0.1 172.31.0.1 192.168.0.1 fd00::1"),
        ("internet", "", "169.254.169.254 168.63.129.16 224.0.0.251 255.255.255.255 fe80::1"),
        ("internet", "", "64:ff9b::a00:1 2002:a00:1::1 2a00:1::7 9.9.9.9"),
        ("0.0.0.0/0", "10.1.1.1", "10.88.0.7 10.88.0.1 169.254.0.1 9.9.9.9 2606:4700::1"),
        ("::/0", "2606:4700::1", "8.8.8.8 ff02::1 fd00:ec2::254"),
        ("10.88.0.0/24", "10.88.0.7", "10.88.0.1"),
        ("9.9.9.9 10.88.0.1", "9.9.9.9 10.88.0.1", ""),
        ("a.test b.a.test !*.a.test", "1.1.1.1", "2.2.2.2 169.254.169.254"),
    ],
)
def test_policy_allows_the_expected_addresses(scope, allowed, denied):
    protected_addresses = address_policy.parse_spans(["10.88.0.0/16", "10.88.0.1", "9.9.9.9"])
    topology = address_policy.HostTopology(
        protected_addresses, lans=address_policy.parse_spans(["2a00:1::/64"])
    )
    names = {"a.test": ["1.1.1.1", "169.254.169.254"], "b.a.test": ["2.2.2.2"]}
    addresses = {
        name: set(map(address_policy.encode_address, spans)) for name, spans in names.items()
    }
    hosts = address_policy.build_policy(
        map(parse_target, scope.split()), topology, addresses, {}
    ).reachable_spans
    candidates = f"{allowed} {denied}".split()
    assert [
        a
        for a in candidates
        if address_policy.contains_address(hosts, address_policy.encode_address(ip_address(a)))
    ] == allowed.split()


@seeded
@given(st.binary(max_size=40))
def test_any_datagram_is_refused_or_answered(tail):
    packet = b"id" + bytes(10) + b"\x01a" + tail
    try:
        query = dns.parse_query(packet)
    except ValueError:
        return
    reply = query.build_reply(dns.REFUSED)
    assert reply.startswith(b"id") and packet[12:].startswith(reply[12:])
