"""Installs a package from conda-forge into a folder of its own, without conda."""

import argparse
import asyncio
import os
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def install_package(spec: str, prefix: Path) -> None:
    """Installs the package that `spec` names, and all that it depends on, under `prefix`."""
    records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", help="a package and its version, such as traefik==3.7.1")
    parser.add_argument("prefix", type=Path, help="the folder to install into")
    arguments = parser.parse_args()
    asyncio.run(install_package(arguments.spec, arguments.prefix))
    # rattler's threads may still call into Python while it shuts down, which aborts the process.
    os._exit(0)


if __name__ == "__main__":
    main()
