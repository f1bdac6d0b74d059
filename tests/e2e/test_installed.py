"""An installed copy is complete, and runs a task outside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from tests.support.process import build_environment
from tests.support.scripted import make_shell_call

ROOT = Path(__file__).parents[2]
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
TOP_LEVEL_PACKAGES = ("bridge", "containers", "prompts", "sandbox")


def clone_repository(directory, symlinks):
    option = f"core.symlinks={str(symlinks).lower()}"
    subprocess.run(["git", "clone", "--quiet", "-c", option, ROOT, directory], check=True)
    assert (directory / "src/codriver/bridge").is_dir() == symlinks
    return directory


def list_package_files(clone):
    command = ["git", "ls-files", "src/codriver", *TOP_LEVEL_PACKAGES]
    paths = subprocess.check_output(command, cwd=clone, text=True).splitlines()
    return {path.removeprefix("src/codriver/") for path in paths} - set(TOP_LEVEL_PACKAGES)


@pytest.mark.parametrize(
    ("through_sdist", "symlinks"),
    [(True, True), (False, True), (False, False)],
    ids=["sdist", "clone", "clone without symlinks"],
)
def test_installed_copy_runs_task(through_sdist, symlinks, tmp_path, settings, model):
    source = clone = clone_repository(tmp_path / "clone", symlinks)
    if through_sdist:
        subprocess.run([sys.executable, "-m", "build", "-no", tmp_path, clone], check=True)
        [source] = tmp_path.glob("*.whl")
    target = tmp_path / "installed"
    subprocess.run([*PIP_INSTALL, "--no-compile", "--target", target, source], check=True)
    assert {path.name.split("-")[0] for path in target.iterdir()} == {"bin", "codriver"}
    package = target / "codriver"
    installed = {str(path.relative_to(package)) for path in package.rglob("*") if path.is_file()}
    assert installed == list_package_files(clone)

    model.add_replies(make_shell_call("whoami"), "DONE: root")
    # With -S, the dependencies are on the path but the editable checkout is not.
    python_path = f"{target}:{Path(msgspec.__file__).parents[1]}"
    environment = build_environment(settings.home, model, PYTHONPATH=python_path)
    command = [sys.executable, "-S", target / "bin/codriver", "run", "run whoami", "--json"]
    result = json.loads(subprocess.check_output(command, env=environment, cwd=tmp_path))
    assert (result["outcome"], result["steps"][0]["output"].strip()) == ("done", "root")


def test_editable_install_without_symlinks_names_the_cause(tmp_path):
    clone = clone_repository(tmp_path / "clone", symlinks=False)
    command = [*PIP_INSTALL, "--target", tmp_path / "installed", "--editable", clone]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode != 0
    assert "core.symlinks=true" in process.stdout + process.stderr
