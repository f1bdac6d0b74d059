"""Checks and builds the sandbox image: on Kali, or else on the host's apt sources."""

import hashlib
import re
from importlib.resources import files
from pathlib import Path

import msgspec

from codriver import defaults
from codriver.bridge.config import Settings
from codriver.bridge.setup import apt_base_image
from codriver.bridge.setup.steps import CheckResult, progress, run_command
from codriver.bridge.setup.system_packages import create_podman_client
from codriver.errors import ServiceError
from codriver.sandbox.backends.podman.client import Podman

CONTAINERFILE = Path(str(files("codriver.containers") / "Containerfile"))
HASH_LABEL = "io.codriver.recipe"
BASE_LABEL = "io.codriver.base"
# The images that setup builds, and the base that each name implies.
IMAGE_BASES = {
    defaults.IMAGE: None,
    "localhost/codriver-kali": "kali",
    "localhost/codriver-debian": "apt",
}


async def check_image(settings: Settings, base: str | None) -> CheckResult:
    podman = create_podman_client(settings)
    try:
        labels_json = await podman.run_command(
            "image", "inspect", "--format={{json .Labels}}", "--", settings.image
        )
    except ServiceError:
        return plan_image(settings, base)
    labels = msgspec.json.decode(labels_json, type=dict[str, str] | None) or {}
    if settings.image in IMAGE_BASES:
        if labels.get(HASH_LABEL) != _hash_containerfile():
            return plan_image(settings, base, "was built from another Containerfile")
        if base and labels.get(BASE_LABEL) != base:
            return plan_image(settings, base, "has another base")
    text = settings.image
    if labels.get(BASE_LABEL) == "apt":
        text += ", built from apt sources; `codriver setup --base kali` builds it on Kali"
    return CheckResult(text, ok=True)


def plan_image(settings: Settings, base: str | None, problem: str = "is absent") -> CheckResult:
    base = base or IMAGE_BASES.get(settings.image)
    kali, apt = "Kali", "a base made from this machine's apt sources, with mmdebstrap"
    base_text = {None: f"{kali}; failing that, on {apt}", "kali": kali, "apt": apt}.get(base, base)
    action = f"build the image (about 400 MB to download) on {base_text}"
    if settings.image not in IMAGE_BASES:
        action = f"pull {settings.image} (size not known yet)"
    return CheckResult(f"{settings.image} {problem}", plan=action)


async def install_image(settings: Settings, base: str | None) -> None:
    podman = create_podman_client(settings)
    if settings.image not in IMAGE_BASES:
        await run_command("image", podman.build_argv("pull", "--", settings.image))
    elif base := base or IMAGE_BASES[settings.image]:
        await _build_image(podman, base)
    else:
        try:
            await _build_image(podman, "kali")
        except ServiceError as error:
            cause = str(error).splitlines()[-1].strip()
            progress.print_message(f"Kali is unavailable; using another base.\n    {cause}")
            await _build_image(podman, "apt")


async def _build_image(podman: Podman, base: str) -> None:
    source, name = base, "custom"
    if base == "kali":
        source, name = re.findall(r"(?m)^ARG BASE=(\S+)", CONTAINERFILE.read_text())[0], "kali"
    elif base == "apt":
        source, name = await apt_base_image.build_base_image(podman)
    tag = f"localhost/codriver-{name.lower()}"
    argv = podman.build_argv(
        *("build", "--force-rm", "--layers=false"),
        # Use the host's routes and proxies to reach the mirrors.
        "--network=host",
        f"--build-arg=BASE={source}",
        *(f"--label={HASH_LABEL}={_hash_containerfile()}", f"--label={BASE_LABEL}={base}"),
        *(f"--tag={tag}", f"--tag={defaults.IMAGE}"),
        *(f"--file={CONTAINERFILE}", str(CONTAINERFILE.parent)),
    )
    await run_command("image", argv, apt_base_image.read_proxy_variables())
    progress.print_message(f"Built {tag}, also named {defaults.IMAGE}.")


def _hash_containerfile() -> str:
    return hashlib.sha256(CONTAINERFILE.read_bytes()).hexdigest()[:16]
