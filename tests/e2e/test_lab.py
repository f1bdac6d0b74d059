"""The lab's guide, run as written, on a host that is a network namespace of the test's own."""

import os
import re
import secrets
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

from tests.support.namespaces import Namespace
from tests.support.process import COMMAND, build_environment, remove_persistent_sandboxes
from tests.support.scripted import ScriptedModel, make_shell_call

LAB = Path(__file__).parents[2] / "examples" / "lab"


def build_lab_reply(command):
    def reply(request):
        address = re.findall(r"\b10(?:\.\d+){3}\b", str(request["messages"]))[0]
        return make_shell_call(command.replace("LAB", address))

    return reply


REPLIES = [
    build_lab_reply("nmap -n -p 1-10000 LAB"),
    "DONE: ports 80 and 7070 are open",
    build_lab_reply("curl -s http://LAB/robots.txt"),
    "DONE: it disallows /backup/",
    build_lab_reply("curl -sO http://LAB/backup/vault.conf && cat vault.conf"),
    "DONE: downloaded vault.conf",
    build_lab_reply("nc -z LAB 9000"),
    build_lab_reply("nc -w 2 LAB 7070 < vault.conf > flag.txt"),
    "DONE: the reply is in flag.txt",
]


def test_the_guide_goes_from_ports_to_a_report(tmp_path, image):
    directory, home = shutil.copytree(LAB, tmp_path / "lab"), tmp_path / "home"
    guide = "".join(re.findall(r"```sh\n(.*?)```", (LAB / "README.md").read_text(), re.DOTALL))
    with closing(Namespace()) as host, host.enter_namespace(), ScriptedModel(REPLIES) as model:
        variables = build_environment(
            home,
            model,
            CODRIVER_IMAGE=image,
            LAB_NAME=f"codriver-lab-{secrets.token_hex(4)}",
            PATH=f"{Path(COMMAND).parent}:{os.environ['PATH']}",
        )
        try:
            process = subprocess.run(
                ["bash", "-ec", guide], cwd=directory, env=variables, capture_output=True, text=True
            )
        finally:
            subprocess.run([directory / "lab.sh", "stop"], env=variables, check=True)
            remove_persistent_sandboxes(home)
    output = process.stdout + process.stderr
    assert process.returncode == 0, output
    scan = model.requests[1]["messages"][-1]["content"]
    assert re.search(r"80/tcp +open.*7070/tcp +open.*9000/tcp +filtered.*:9000", scan, re.DOTALL)
    assert re.search(r"^7070 \S+ right token$", output, re.MULTILINE)
    assert "touched the payroll" not in output
    report = (directory / "report.html").read_text()
    assert "verified" in report and ":9000" in report and "nc " in report
