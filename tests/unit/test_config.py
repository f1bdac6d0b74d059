import subprocess
import sys

import pytest

from codriver.bridge.api import open_sandbox
from codriver.bridge.config import Settings, load, split_targets, trust_local_file
from codriver.errors import UsageError

HELP_PROGRAM = "from codriver.bridge.cli.main import main; main(['--help'])"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CODRIVER_MODEL", raising=False)
    monkeypatch.delenv("CODRIVER_MODEL_URL", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "codriver.toml"


@pytest.fixture
def user_file(file):
    path = file.parent / "config/codriver/codriver.toml"
    path.parent.mkdir(parents=True)
    return path


def test_flag_overrides_variable_overrides_file(file, monkeypatch):
    file.write_text('model = "file"\nmax_turns = 3\ntimeout = 5\n')
    monkeypatch.setenv("CODRIVER_MAX_TURNS", "4")
    monkeypatch.setenv("CODRIVER_TIMEOUT", "6")
    settings = load(timeout="7", model=None)
    assert (settings.model, settings.max_turns, settings.timeout) == ("file", 4, 7)


def test_a_file_from_windows_reads_the_same(file):
    file.write_bytes(b'\xef\xbb\xbf\r\nMax-Turns = 3\r\n\r\n[IRC]\r\nnick = "ai"\r\n')
    settings = load(file)
    assert (settings.max_turns, settings.adapter_tables) == (3, {"irc": ({"nick": "ai"},)})


def test_paths_in_a_file_resolve_against_its_directory(file, tmp_path):
    (tmp_path / "client").mkdir()
    (tmp_path / "client/c.toml").write_text('scope_file = "scope.txt"\n[irc]\nPassword-File = "pw"')
    settings = load("client/c.toml")
    assert settings.scope_file == tmp_path / "client/scope.txt"
    assert settings.adapter_tables["irc"][0]["password_file"] == tmp_path / "client/pw"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('modle = "x"', "codriver.toml: unknown key `modle`; did you mean `model`"),
        ("max_turns = 0", "give 1 to 100"),
        ("max_turns = 1001", "give 1 to 1000"),
        ('max_turns = "many"', "max_turns is 'many'; give a whole number"),
        ('memory = "lots"', "give a size"),
        ("timeout = nan", "above 0"),
        ("home = 3", "home is 3; give a path"),
        ("irc = 3", "irc is 3; give a table"),
        ("adapter_tables = {}", "unknown key"),
        ("model = ", "codriver.toml"),
        ("max_turns = 2\nMAX-TURNS = 3", "twice"),
    ],
)
def test_an_invalid_setting_is_named(file, text, message):
    file.write_text(text)
    with pytest.raises(UsageError, match=message):
        load(file)


def test_a_list_of_ports_stays_with_its_host():
    assert split_targets("a.test:80,443, 192.0.2.1,192.0.2.2") == [
        "a.test:80,443",
        "192.0.2.1",
        "192.0.2.2",
    ]


@pytest.mark.parametrize(
    "text",
    [
        'model_url = "http://127.0.0.1:9/v1"',
        '\ufeff"Model-URL" = "http://127.0.0.1:9/v1"\r\n',
        'allow = ["192.0.2.0/24"]',
        'scope_file = "scope.txt"',
        'image = "localhost/other"',
        'podman_url = "unix:///absent"',
        'host = "0.0.0.0"',
        'home = "state"',
        'room = "other"',
        'model = "gpt-oss:120b-cloud"',
        '[irc]\nnick = "ai"',
    ],
)
def test_a_found_file_needs_trust(file, text):
    file.write_text(text)
    file.with_name("scope.txt").write_text("192.0.2.1")
    for load_settings in (load, open_sandbox):
        with pytest.raises(UsageError, match="codriver trust"):
            load_settings()
    expected = load(file)
    trust_local_file()
    assert load() == expected


@pytest.mark.parametrize("changed_name", ["codriver.toml", "scope.txt"])
def test_a_change_of_content_ends_trust(file, changed_name):
    file.write_text('scope_file = "scope.txt"\n')
    file.with_name("scope.txt").write_text("192.0.2.1\n")
    trust_local_file()
    with file.with_name(changed_name).open("a") as changed:
        changed.write("# edited\n")
    with pytest.raises(UsageError, match="not trusted"):
        load()


def test_trust_does_not_extend_to_a_copy_in_another_directory(file, monkeypatch):
    file.write_text('home = "state"')
    trust_local_file()
    (file.parent / "other").mkdir()
    (file.parent / "other/codriver.toml").symlink_to(file)
    monkeypatch.chdir("other")
    with pytest.raises(UsageError, match="not trusted"):
        load()


def test_an_untrusted_file_cannot_hide_the_users_file(file, user_file, capsys):
    user_file.write_text('model_url = "http://127.0.0.1:9"\nmax_turns = 2')
    file.write_text("max_turns = 3")
    assert (load().model_url, load().max_turns) == ("http://127.0.0.1:9", 3)
    assert capsys.readouterr().err.splitlines() == [
        f"codriver: using settings from {path}" for path in (user_file, file)
    ]


def test_a_flag_keeps_the_exclusions_of_the_file(file):
    file.write_text('allow = ["192.0.2.1", "!192.0.2.2"]')
    assert load(file, allow=["192.0.2.0/24"]).allow == ("192.0.2.0/24", "!192.0.2.2")


def test_exclusions_from_every_source_are_merged(file, user_file, monkeypatch):
    user_file.write_text('allow = "198.51.100.1 !192.0.2.1"\nscope_file = "scope.txt"')
    user_file.with_name("scope.txt").write_text("198.51.100.2\n!192.0.2.2")
    file.write_text('allow = ["198.51.100.3", "!192.0.2.3"]\nscope_file = "scope.txt"')
    file.with_name("scope.txt").write_text("198.51.100.4\n!192.0.2.4")
    file.with_name("flag.txt").write_text("203.0.113.1\n!192.0.2.6")
    monkeypatch.setenv("CODRIVER_ALLOW", "198.51.100.5,!192.0.2.5")
    scope = load(file, allow=["192.0.2.0/24"], scope_file="flag.txt").build_sandbox_spec().allow
    assert set(scope) == {"192.0.2.0/24", "203.0.113.1", *(f"!192.0.2.{n}" for n in range(1, 7))}


def test_help_shows_defaults_without_importing_the_settings():
    command = [sys.executable, "-Ximporttime", "-c", HELP_PROGRAM]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"(default: {Settings().port})" in " ".join(process.stdout.split())
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"msgspec", "asyncio"}
