"""The machine as `codriver setup` has left it."""

from tests.support.process import codriver


def test_setup_again_finds_nothing_to_do(tmp_path):
    process = codriver("setup", home=tmp_path / "home")
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("ok   ") == 5
    assert "Setup will" not in process.stdout
    assert not (tmp_path / "home").exists()
