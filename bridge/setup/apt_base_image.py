"""Builds a base image from the host's apt sources, for hosts that can reach no registry."""

import re
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from codriver.bridge.models.server_address import strip_credentials
from codriver.bridge.setup import system_packages
from codriver.bridge.setup.steps import progress, run_command
from codriver.errors import ServiceError
from codriver.sandbox.backends.podman.client import Podman

# By the Origin of an archive: the components with the required packages, and its keyring.
ARCHIVES = {
    "Debian": ("main", "debian-archive-keyring"),
    "Ubuntu": ("main universe", "ubuntu-keyring"),
    "Kali": ("main", "kali-archive-keyring"),
}
TARGET_FORMAT = "$(ORIGIN)|$(CODENAME)|$(RELEASE)|$(REPO_URI)"
LIST_TARGETS = ("apt-get", "indextargets", "--format", TARGET_FORMAT, "Identifier: Packages")


class AptSources(Struct, frozen=True):
    origin: str
    codename: str
    lines: tuple[str, ...]


async def build_base_image(podman: Podman) -> tuple[str, str]:
    """Return the name of the new image and the name of its distribution."""
    if not shutil.which("apt-get"):
        raise ServiceError(
            "this machine has no apt sources to build a base from; "
            "give --base IMAGE, naming any Debian or Kali image that podman can get"
        )
    if not shutil.which("mmdebstrap"):
        await system_packages.install_packages("image", "mmdebstrap")
    if not (sources := parse_sources(_capture_stdout(*LIST_TARGETS))):
        await system_packages.update_apt_index("image")
        sources = parse_sources(_capture_stdout(*LIST_TARGETS))
    if not sources:
        raise ServiceError("apt lists no Debian, Ubuntu or Kali mirror; give --base IMAGE")
    progress.print_message(f"Building a base of {sources.origin} {sources.codename} with apt.")
    image = f"localhost/codriver-base-{sources.origin.lower()}"
    command = [
        "mmdebstrap",
        "--variant=minbase",
        f"--include={ARCHIVES[sources.origin][1]}",
        # mmdebstrap copies the host's name and DNS servers into the image.
        '--customize-hook=rm -f "$1/etc/hostname" "$1/etc/resolv.conf"',
        *(sources.codename, "-", *sources.lines),
    ]
    with TemporaryDirectory() as directory, Path(directory, "base.tar").open("wb") as archive:
        await run_command("image", command, read_proxy_variables(), stdout=archive)
        await podman.run_command("import", archive.name, image)
    return image, sources.origin


def parse_sources(targets: str) -> AptSources | None:
    """Select the first official archive and its updates; omit third parties and other releases."""
    rows = [row for line in targets.splitlines() if len(row := line.split("|")) == 4]
    mirrors = [
        (*row[:3], url)
        for row in rows
        if row[0] in ARCHIVES and (url := _resolve_mirror_url(row[3]))
    ]
    if not mirrors:
        return None
    origin, codename = mirrors[0][0], re.sub("-(updates|security)$", "", mirrors[0][1])
    lines = [
        f"deb {url} {suite} {ARCHIVES[origin][0]}"
        for mirror_origin, mirror_codename, suite, url in mirrors
        if mirror_origin == origin
        and re.fullmatch(f"{re.escape(codename)}(-updates|-security)?", mirror_codename)
        and not suite.endswith(("-backports", "-proposed"))
    ]
    return AptSources(origin, codename, tuple(dict.fromkeys(lines)))


def read_proxy_variables() -> dict[str, str]:
    """Return apt's proxy settings as environment variables for a build."""
    if not shutil.which("apt-config"):
        return {}
    config = _capture_stdout("apt-config", "dump")
    proxies = re.findall(r'(?im)^Acquire::(https?)::Proxy "(http.*)";', config)
    return {f"{scheme.lower()}_proxy": url for scheme, url in proxies}


def _resolve_mirror_url(uri: str) -> str | None:
    if uri.startswith("mirror+file:"):  # Cloud images list their mirrors in a file.
        mirror_list = Path(uri.removeprefix("mirror+file:")).read_text()
        uri = next(iter(re.findall(r"(?m)^http\S+", mirror_list)), "")
    # Credentials would be stored in the image, where the model could read them.
    return strip_credentials(uri) if uri.startswith(("http://", "https://")) else None


def _capture_stdout(*argv: str) -> str:
    return subprocess.run(argv, capture_output=True, text=True).stdout
