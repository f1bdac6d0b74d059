"""`codriver setup` and `codriver doctor`."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from codriver.bridge.cli.options import Subparsers, add_command
from codriver.errors import ServiceError, UsageError

if TYPE_CHECKING:
    from codriver.bridge.config import Settings


def register(commands: Subparsers) -> None:
    parser = add_command(commands, "setup", _handle_setup, "install what is missing")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    parser.add_argument(
        "--base",
        help="build the image on `kali`, on this machine's `apt` sources, or on an image "
        "(default: kali, or else apt)",
    )
    add_command(commands, "doctor", _handle_doctor, "report what is missing and how to install it")


async def _handle_doctor(settings: Settings, _: argparse.Namespace) -> int:
    from codriver.bridge.setup.installer import Installer

    installer = Installer(settings)
    await installer.check_components()
    print(installer.format_report())
    if installer.format_plan():
        print(f"\nRun `codriver setup`, which will:\n{installer.format_plan()}")
    return 0 if installer.is_ready() else ServiceError.exit_status


async def _handle_setup(settings: Settings, args: argparse.Namespace) -> int:
    from codriver.bridge.setup.installer import Installer

    installer = Installer(settings, args.base)
    await installer.check_components()
    print(installer.format_report(), flush=True)
    if installer.format_plan():
        print(f"\nSetup will:\n{installer.format_plan()}\n", flush=True)
        if not (args.yes or _confirm_plan()):
            print("Nothing was changed.")
            return 1
        await installer.install_components()
        print(f"\n{installer.format_report()}", flush=True)
    if not installer.is_ready():
        raise ServiceError("setup is not complete; fix the MISSING components, and run it again")
    print("\nAll is ready.")
    return 0


def _confirm_plan() -> bool:
    import signal

    # The event loop's handler would delay Ctrl-C until the user presses Enter.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return input("Go ahead? [Y/n] ").strip().lower() in ("", "y", "yes")
    except EOFError:
        print(file=sys.stderr)
        raise UsageError("standard input is closed; give --yes to skip the confirmation") from None
    except KeyboardInterrupt:
        return False
    finally:
        signal.signal(signal.SIGINT, handler)
