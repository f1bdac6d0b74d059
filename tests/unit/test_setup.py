"""Setup's decisions, tested with stubs of the programs and the server that it uses."""

import asyncio
import hashlib
import json
import os
import signal
import socket
import sys

import pytest

from codriver import defaults, extras
from codriver.bridge.config import Settings
from codriver.bridge.models.ollama import DEFAULT_MODEL, SMOLLM2_MODEL, SMOLLM3_MODEL
from codriver.bridge.setup import (
    apt_base_image,
    model_install,
    ollama_server,
    sandbox_image,
    setup_extra,
    steps,
    system_packages,
)
from codriver.bridge.setup.installer import Installer
from codriver.errors import ServiceError
from tests.support.process import codriver
from tests.support.scripted import RawResponse
from tests.support.waiting import wait_until


class StubPrograms:
    """A PATH that holds only the scripts that a test adds, which log how they are called."""

    def __init__(self, directory):
        self.directory, self._log = directory, directory / "log"
        directory.mkdir()
        self._log.touch()

    def add_stub(self, name, script=""):
        path = self.directory / name
        path.write_text(f'#!/bin/sh\necho "{name} $*" >>{self._log}\n{script}\n')
        path.chmod(0o755)

    def get_calls(self, containing=""):
        return [line for line in self._log.read_text().splitlines() if containing in line]


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    programs = StubPrograms(tmp_path / "bin")
    for name in [name for name in os.environ if name.startswith(("CODRIVER_", "CONTAINER_"))]:
        monkeypatch.delenv(name)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OLLAMA_HOST", f"0.0.0.0:{unused.getsockname()[1]}")
    monkeypatch.setenv("PATH", str(programs.directory))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    return programs


def make_stream(*lines):
    return RawResponse("".join(json.dumps(line) + "\n" for line in lines).encode())


def test_doctor_reports_everything_missing_and_changes_nothing(programs, tmp_path):
    programs.add_stub("dnf")
    process = codriver("doctor", home=tmp_path / "home")
    assert process.returncode == 3
    for expected in ("not installed: podman", "dnf (about", "on Kali", "(24 MB)", "(3.4 GB)"):
        assert expected in process.stdout
    assert programs.get_calls() == []
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


@pytest.mark.parametrize(("answer", "status"), [("n\n", 1), ("what?\n", 1), ("", 2)])
def test_setup_does_nothing_without_consent(programs, tmp_path, answer, status):
    programs.add_stub("dnf")
    process = codriver("setup", home=tmp_path / "home", input=answer)
    assert (process.returncode, programs.get_calls()) == (status, [])
    assert "Setup will:" in process.stdout and "Traceback" not in process.stderr


def test_a_failed_chain_is_reported_and_the_other_finishes(programs, model, tmp_path):
    def handle_pull(body):
        model.routes["/api/show"] = {}
        return make_stream({"status": "pulling", "total": 9, "completed": 3}, {"status": "success"})

    programs.add_stub("sudo", '"$@"')
    programs.add_stub("pacman", "echo 'error: no mirror answers'; exit 1")
    model.routes["/api/pull"] = handle_pull
    arguments = ("setup", "--model", "requested", "--model-url", model.url)
    process = codriver(*arguments, home=tmp_path / "home", input="\n")
    assert process.returncode == 3
    assert "no mirror answers" in process.stdout
    assert "ok      model    requested" in process.stdout


@pytest.mark.parametrize("manager", ["apt-get", "dnf", "pacman", "brew"])
async def test_packages_come_with_sudo_unless_from_brew(programs, monkeypatch, manager):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    programs.add_stub(manager)
    programs.add_stub("sudo")
    await system_packages.install_podman(Settings())
    [install] = programs.get_calls("podman")
    assert manager in install
    assert ({"passt", "nftables"} <= set(install.split())) == (manager != "brew")
    assert install.startswith("sudo") == (manager != "brew")


async def test_without_sudo_the_error_names_the_command(programs, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    programs.add_stub("dnf")
    with pytest.raises(ServiceError, match="administrator run: dnf install -y podman"):
        await system_packages.install_podman(Settings())


async def test_a_rootless_user_gets_ids_above_all_others(programs, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setenv("LOGNAME", "me")
    monkeypatch.setattr(system_packages, "ID_FILES", (tmp_path / "subuid", tmp_path / "absent"))
    (tmp_path / "subuid").write_text("# ranges: a:b:c\nmeg:100000:65536\n\nother:200000:100\n")
    for name in ("newuidmap", "pasta", "sudo"):
        programs.add_stub(name)
    programs.add_stub("podman", "echo '[{0 1000 1}]'")
    assert "subordinate ids" in (await system_packages.check_podman(Settings())).text
    await system_packages.repair_podman(Settings())
    assert programs.get_calls("usermod") == [
        "sudo usermod --add-subuids 200100-265635 --add-subgids 200100-265635 me"
    ]
    assert system_packages.find_free_id_range("me", ["me:100000:65536"] * 2) is None


async def test_a_failed_sandbox_plans_the_missing_network_programs(programs, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(system_packages, "SBIN_DIRECTORIES", ())
    for name in ("apt-get", "runc", "catatonit", "slirp4netns"):
        programs.add_stub(name)
    programs.add_stub("podman", "exit 125")
    result = await system_packages.check_sandbox(Settings())
    assert not result.ok and "not installed: nft, pasta" in result.text
    assert {"passt", "nftables"} <= set(result.plan.split())


async def test_macos_gets_detach_keys_and_a_machine_above_the_memory_limit(programs, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    programs.add_stub("podman", '[ "$1" = machine ] || [ "$3" = machine ]')
    await system_packages.repair_podman(Settings())
    assert programs.get_calls("init") == ["podman machine init --memory=5120"]
    assert "=ctrl-" in system_packages.create_podman_client(Settings()).detach_keys_option


async def test_cancelled_step_terminates_its_children(programs, tmp_path):
    started = tmp_path / "started"
    programs.add_stub("slow", f"trap : TERM; /bin/sh -c ': >{started}; exec /bin/sleep 200'")
    step = asyncio.create_task(steps.run_command("job", ["slow"]))
    await wait_until(started.exists)
    step.cancel()
    await asyncio.wait([step], timeout=60)
    assert step.cancelled()


# The image


DEBIAN = """\
Vendor|bookworm|bookworm|https://vendor.example/apt/
Debian|bookworm|stable|http://me:secret@mirror.example/debian/
Debian|bookworm|stable|http://me:secret@mirror.example/debian/
Debian|bookworm-security|bookworm-security|http://mirror.example/security/
Debian Backports|bookworm-backports|bookworm-backports|http://mirror.example/debian/
Debian|sid|sid|http://mirror.example/debian/
Debian|bookworm|bookworm|cdrom://[Debian 12]/
"""


def test_only_the_official_archive_of_one_release_is_used():
    assert apt_base_image.parse_sources(DEBIAN).lines == (
        "deb http://mirror.example/debian/ stable main",
        "deb http://mirror.example/security/ bookworm-security main",
    )
    assert apt_base_image.parse_sources(DEBIAN.splitlines()[0]) is None


def test_an_ubuntu_cloud_image_gives_an_ubuntu_base(tmp_path):
    mirrors = tmp_path / "mirrors.txt"
    mirrors.write_text("# nearest first\nhttp://near.example/ubuntu/\tpriority:1\n")
    suites = ("noble", "noble-backports")
    targets = "".join(f"Ubuntu|noble|{suite}|mirror+file:{mirrors}/\n" for suite in suites)
    assert apt_base_image.parse_sources(targets) == apt_base_image.AptSources(
        "Ubuntu", "noble", ("deb http://near.example/ubuntu/ noble main universe",)
    )


async def test_kali_is_tried_first_and_debian_is_called_debian(programs, capsys):
    programs.add_stub("podman", 'case "$*" in *kali-rolling*) echo unreachable; exit 125;; esac')
    programs.add_stub("apt-get", f"echo '{DEBIAN}'")
    programs.add_stub("mmdebstrap")
    await sandbox_image.install_image(Settings(), None)
    first, second = programs.get_calls(" build ")
    assert "--tag=localhost/codriver-kali" in first
    assert f"--tag=localhost/codriver-debian --tag={defaults.IMAGE}" in second
    assert "Kali is unavailable" in capsys.readouterr().out
    with pytest.raises(ServiceError, match="unreachable"):
        await sandbox_image.install_image(Settings(), "kali")


async def test_the_image_is_rebuilt_when_its_containerfile_or_base_changes(
    programs, monkeypatch, tmp_path
):
    programs.add_stub("podman")
    await sandbox_image.install_image(Settings(), "kali")
    flags = programs.get_calls(" build ")[0].split()
    labels = dict(flag.split("=")[1:] for flag in flags if flag.startswith("--label"))
    programs.add_stub("podman", f"echo '{json.dumps(labels)}'")
    assert (await sandbox_image.check_image(Settings(), None)).ok
    assert not (await sandbox_image.check_image(Settings(), "apt")).ok
    monkeypatch.setattr(sandbox_image, "CONTAINERFILE", tmp_path / "Containerfile")
    sandbox_image.CONTAINERFILE.write_text("FROM other")
    assert not (await sandbox_image.check_image(Settings(), None)).ok
    assert (await sandbox_image.check_image(Settings(image="localhost/theirs"), None)).ok


# The server and the model


def install_ollama(script):
    program = ollama_server.get_data_directory() / "program/bin/ollama"
    program.parent.mkdir(parents=True)
    program.write_text(f"#!{sys.executable}\n{script}")
    program.chmod(0o755)
    (ollama_server.get_data_directory() / "installed").touch()


async def test_managed_ollama_starts_once_detached_on_loopback_and_without_keys(monkeypatch):
    monkeypatch.setenv("CODRIVER_API_KEY", "secret")
    await ollama_server.ensure_running(Settings())
    assert not ollama_server.get_data_directory().exists()
    install_ollama(
        "import os, socket, time\n"
        "print(dict(os.environ), flush=True)\n"
        "port = int(os.environ['OLLAMA_HOST'].rpartition(':')[2])\n"
        "server = socket.create_server(('127.0.0.1', port))\n"
        "time.sleep(120)\n"
    )
    await ollama_server.ensure_running(Settings(model_url="http://127.0.0.1:1"))
    assert not ollama_server.is_listening()
    await asyncio.gather(*(ollama_server.ensure_running(Settings()) for _ in range(3)))
    pid = int((ollama_server.get_data_directory() / "pid").read_text())
    try:
        await ollama_server.ensure_running(Settings())
        assert (
            os.getsid(pid) == pid == int((ollama_server.get_data_directory() / "pid").read_text())
        )
        log = (ollama_server.get_data_directory() / "log").read_text()
        assert "'OLLAMA_HOST': 'http://127.0.0.1:" in log and "CODRIVER_API_KEY" not in log
    finally:
        os.kill(pid, signal.SIGKILL)


async def test_ollama_that_exits_names_its_log():
    install_ollama("raise SystemExit(1)")
    with pytest.raises(ServiceError, match="did not start; see .*log"):
        await ollama_server.ensure_running(Settings())


async def test_unreachable_configured_server_is_not_replaced():
    installer = Installer(Settings(model_url=os.environ["OLLAMA_HOST"]))
    await installer.check_components()
    assert "MISSING server   cannot reach a model server" in installer.format_report()
    assert "Ollama" not in installer.format_plan()


@pytest.mark.parametrize("failure", [{"error": "no such host"}, {"status": "half way"}])
async def test_only_the_default_model_falls_back(model, monkeypatch, failure):
    imported = []

    async def import_fallback(server, offline_model):
        imported.append((server.url, offline_model.name))

    monkeypatch.setenv("OLLAMA_HOST", model.url)
    monkeypatch.setattr(model_install, "_import_model", import_fallback)
    model.routes["/api/pull"] = make_stream(failure)
    assert DEFAULT_MODEL in (await model_install.check_model(Settings())).plan
    with pytest.raises(ServiceError, match=f"cannot pull {DEFAULT_MODEL}"):
        await model_install.install_model(Settings(model=DEFAULT_MODEL))
    assert imported == []
    await model_install.install_model(Settings())
    assert imported == [(model.url, SMOLLM3_MODEL)]


@pytest.mark.parametrize("name", [SMOLLM2_MODEL, SMOLLM3_MODEL])
async def test_an_installed_offline_model_needs_no_setup(model, monkeypatch, name):
    monkeypatch.setenv("OLLAMA_HOST", model.url)
    model.routes |= {"/api/tags": {"models": [{"name": name}]}, "/api/show": {}}
    result = await model_install.check_model(Settings())
    assert result.ok and "weak fallback" in result.text


async def test_an_interrupted_import_resumes_and_cleans_up(model, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", model.url)
    converted = ollama_server.get_data_directory() / "import/SmolLM3-3B/model.gguf"
    converted.parent.mkdir(parents=True)
    converted.write_bytes(b"GGUF")
    blob = f"/api/blobs/sha256:{hashlib.sha256(b'GGUF').hexdigest()}"
    model.routes = {blob: RawResponse(b""), "/api/create": make_stream({"status": "success"})}
    await model_install.install_model(Settings(model=SMOLLM3_MODEL))
    assert [path for path, _ in model.request_log] == [blob, "/api/create"]
    assert "transfer-encoding" not in model.request_log[0][1]
    assert not converted.parent.exists()


async def test_setup_extra_is_planned_and_installed_only_if_missing(programs, monkeypatch):
    monkeypatch.setattr(extras.sys, "executable", "python")
    programs.add_stub("python")
    monkeypatch.setattr(setup_extra, "MODULES", ("json",))
    await setup_extra.install_extra("job")
    assert (programs.get_calls(), setup_extra.describe_extra()) == ([], "")

    monkeypatch.setattr(setup_extra, "MODULES", ("json", "absent_module"))
    assert "`setup` extra" in (await model_install.check_server(Settings())).plan
    programs.add_stub("python", "echo No module named pip; exit 1")
    for install in (model_install.install_server, model_install.install_model):
        with pytest.raises(ServiceError, match="(?s)No module named pip.*run: python -m pip"):
            await install(Settings(model=SMOLLM3_MODEL))
    packages = [word.partition(">")[0] for word in programs.get_calls()[0].split()[4:]]
    assert packages == ["gguf", "huggingface-hub", "numpy", "py-rattler"]


def test_a_full_disk_is_named_before_the_download(tmp_path):
    with pytest.raises(ServiceError, match="GB free; .* GB are required"):
        steps.require_free_space(tmp_path, 10**9)
