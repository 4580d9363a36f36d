"""The `gpuemu` command. It stands outside that package, whose import a broken dependency would end with status 1."""

import sys

from gpuemu_core.base.mishaps import status_after


def main() -> None:
    try:
        from gpuemu import cli
    except Exception as error:  # noqa: BLE001 - shown
        sys.exit(status_after(error))
    cli.main()
