"""A scope file allows a target only where no heading or comment can mean otherwise."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.errors import UsageError
from codriver.sandbox.scope.file_parser import parse_scope, read_scope_file

TARGETS = {"NET": "192.0.2.0/24", "A": "192.0.2.7", "B": "192.0.2.9", "C": "198.51.100.3"}


def expand_targets(text):
    return re.sub(r"\b(NET|A|B|C)\b", lambda match: TARGETS[match[0]], text)


def parse_template(text):
    return parse_scope(expand_targets(text), "scope.txt")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NET # office\nC ; Web server 2\napp.test // staging API", "NET C app.test"),
        ("# office\nNET\n\n# --- Mail servers (DMZ) ---\nC", "NET C"),
        ("Targets:\nNET # Büro\nWeb servers:\nC", "NET C"),
        ("# Acme GmbH, jane@acme.test\nIn scope:\nC", "C"),
        ("# app.test review\n[in scope]\napp.test", "app.test"),
        ("# Acme GmbH, März\nNET\nC\n!B # fragile, ask Jane", "NET C !B"),
        ("NET\n# the printer is fragile\n!B", "NET !B"),
        ("# Ne pas oublier\n+C # n'importe quoi, A\n+dc01", "C dc01"),
        ("Out of scope:\nB\nIn scope:\nC\nNET", "!B C NET"),
        ("A\nOut of scope:\nB\nIn scope:\n+C", "A !B C"),
        ("In scope:\nTargets:\nNET\nOut of scope:\nTargets:\nB", "NET !B"),
        ("NET\nExclusions\nScope:\nA\n# Targets\nB\n# imprimantes\nC", "NET !A !B !C"),
        ("NET\n## Excluded hosts ##\n# do not scan these, ever\nB", "NET !B"),
        ("NET\n# exclusions\n!A\nB", "NET !A !B"),
        ("- A\n+ B\nBlacklist\n- C", "A B !C"),
        ('1. `A`,\n2) "B"\nC;', "A B C"),
        ("A # payroll, do not test\nB ; Excluded (old)\nC // db - out of scope", "!A !B !C"),
    ],
)
def test_unambiguous_file_loads(text, expected):
    assert parse_template(text) == expand_targets(expected).split()


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("NET\n# Out of scope (production)\nB", 3),
        ("NET\n# Do not scan these hosts\nB", 3),
        ("# Ne pas scanner\nC", 2),
        ("# 禁止扫描\n# office\nTargets:\nC", 4),
        ("In scope:\nNET\n# Nicht testen\n!A\nC", 5),
        ("In scope: # sauf ceux-ci\nC", 2),
        ("# Ne pas scanner\nC\n# Autorisé\nNET\n!B", 2),
        ("NET\nB # DO NOT ATTACK", 2),
        ("In scope:\nC # не трогать", 2),
        ("C # ❌", 1),
        ("NET # excluding B", 1),
        ("NET # -9", 1),
        ("NET # sauf l'imprimante\n!A", 1),
        ("NET\n# sauf B\n!A", 2),
        ("NET\n!A # und B.", 2),
        ("*.a.test\n!x.a.test # y.a.test too", 2),
        ("C\n# ^ no tocar", 1),
        ("C\n# ^ no tocar\nOut of scope:\nB", 1),
        ("NET\nExceptions\nB", 2),
        ("NET\nOOS\nB", 2),
        ("NET\nO.O.S.\nB", 2),
        ("NET\n- Ausnahmen\nB", 2),
        ("http://B/,URL,false", 1),
        ("https://a.test/;nein", 1),
        ("https://a.test/#interdit", 1),
        ("NET\nOut of scope:\nA ; B", 3),
        ("NET\nOut of scope:\na.test ; b.test", 3),
        ("NET\nOut of scope:\nA // B", 3),
        ("NET\nOut of scope:\nIn scope:\nB", 4),
        ("NET\nOut of scope:\n+B", 3),
        ("Out of scope:\nB\nNET", 3),
    ],
)
def test_ambiguous_line_is_named_with_the_plain_form(text, line_number):
    with pytest.raises(UsageError, match=rf"scope.txt, line {line_number}: .*Write \+.* or !"):
        parse_template(text)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("192.0.2.1,3,5", ": 192.0.2.1 192.0.2.3 192.0.2.5."),
        ("!192.0.2.1,7-9:443", ": !192.0.2.1:443 !192.0.2.7-9:443."),
        ("10.0.1-2.*", ": 10.0.1.* 10.0.2.*."),
        ("10.0.*.1", "as in 10.0.0.1 10.0.1.1 (`nmap -n -sL 10.0.*.1`"),
        ("*.*.*.1", "as in 0.0.0.1 0.0.1.1"),
    ],
)
def test_nmap_pattern_is_refused_with_the_equivalent_targets(entry, expected):
    with pytest.raises(UsageError, match=f"line 2: .*nmap's octet.*{re.escape(expected)}"):
        parse_template(f"NET\n{entry}")


BURP_EXPORT = '{\n"target":{"scope":{"exclude":[],"include":[{"host":"^a\\\\.test$"}]}}}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("identifier,asset_type,eligible_for_submission\na.test,URL,false", "a CSV table"),
        ('Acme scope\n\n"Target";"In scope"\n"a.test";"no"', "a CSV table"),
        ("Asset name\tType\n*.a.test\tWildcard", "a CSV table"),
        (BURP_EXPORT, "a Burp Suite JSON export"),
        ('["a.test"]', "JSON"),
    ],
)
def test_export_is_refused_with_its_format_and_the_fix(tmp_path, text, expected):
    path = tmp_path / "scope.txt"
    path.write_text(text, "utf-8-sig", newline="\r\n")
    with pytest.raises(UsageError, match=f"scope.txt is {expected}.*one per line"):
        read_scope_file(path)


PHRASES = st.sampled_from(
    [
        *("In scope", "Allowed", "Targets", "Scope", "Whitelist", "office", "Web servers"),
        *("Out of scope", "Exceptions", "Autorisé", "Im Umfang", "対象", "разрешено", "B", ""),
    ]
)
COMMENT_TEXT = PHRASES | st.text(st.characters(exclude_categories=["Cc", "Cs", "Zl", "Zp"]))
COMMENTS = st.builds("{} {}".format, st.sampled_from(["#", "//", ";", "##"]), COMMENT_TEXT)
HEADINGS = st.builds(
    str.format, st.sampled_from(["{}:", "[{}]", "== {} ==", "{}"]), PHRASES.filter("B".__ne__)
)
INSERTIONS = st.tuples(st.integers(0, 12), COMMENTS | HEADINGS | COMMENTS.map(" ".__add__))
ENTRIES = st.builds(
    str.format,
    st.sampled_from(["{}", "{}", "- {}", "!{}", "{} # out of scope", "{} # office"]),
    st.sampled_from([*TARGETS, "a.test", "*.test"]),
)
SECTIONS = st.tuples(
    st.sampled_from(["", "In scope:", "Out of scope:", "# Do not test", "Exclusions"]),
    st.lists(ENTRIES, min_size=1, max_size=3),
)


def assert_exclusions_remain(exclusions, lines):
    try:
        scope = parse_template("\n".join(lines))
    except UsageError as error:
        assert re.match(r"scope.txt, line \d+: ", str(error))
    else:
        assert exclusions <= set(scope), lines


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(SECTIONS, min_size=1, max_size=3), st.lists(INSERTIONS, min_size=1, max_size=3))
def test_inserted_heading_or_comment_never_lifts_an_exclusion(sections, insertions):
    lines = [line for heading, entries in sections for line in (heading, *entries)]
    try:
        exclusions = {target for target in parse_template("\n".join(lines)) if target[0] == "!"}
    except UsageError:
        return
    for position, text in insertions:
        for index, line in enumerate(lines):
            assert_exclusions_remain(exclusions, [*lines[:index], text, *lines[index:]])
            assert_exclusions_remain(exclusions, [*lines[:index], "In scope:", *lines[index:]])
            if text.startswith(" "):
                trailing = [*lines[:index], line + text, *lines[index + 1 :]]
                assert_exclusions_remain(exclusions, trailing)
        lines.insert(position, text)
        assert_exclusions_remain(exclusions, lines)
