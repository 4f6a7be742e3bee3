"""Builds an fthost experiment from a script, and from every other .py file in or under its folder."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent


def copy_sources(source: Path, target: Path) -> None:
    """Leaves out what is hidden, virtual environments' packages, and the experiment's results."""
    for folder, inner, files in os.walk(source, followlinks=True):
        place = Path(folder).relative_to(source)
        inner[:] = [name for name in inner if name[0] != "." and name != "site-packages"]
        inner[:] = [name for name in inner if place / name != Path("saves")]
        for name in files:
            if name.endswith(".py") and name[0] != "." and Path(folder, name).is_file():
                (target / place).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(Path(folder, name), target / place / name)


def installed(package: str) -> Path:
    """Finds it without importing it."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        sys.exit(f"error: {sys.executable} has no package {package}; install the SDK with its dependencies")
    return Path(spec.origin).parent


def lay_out(stage: Path, script: Path, packages: Path | None) -> None:
    """Puts everything where entry/command.py looks for it."""
    copy_sources(script.parent, stage)
    copy_sources(installed("fthost"), stage / "sdk/fthost")
    copy_sources(HERE / "entry", stage / "sdk/entry")
    if packages:
        shutil.copytree(packages, stage / ".build/packages")
    if not (stage / ".build/packages/yaml").exists():
        copy_sources(installed("yaml"), stage / ".build/packages/yaml")
    shutil.copyfile(script, stage / script.name)
    (stage / ".build/main").write_text(script.name, "utf-8")


def componentize(stage: Path, output: Path) -> int:
    tool = [sys.executable, "-I", "-c", "import componentize_py; componentize_py.script()"]
    world = ["-d", str(HERE / "wit"), "-d", str(HERE / "entry/command.wit"), "-w", "fthost:python/command"]
    task = ["componentize", "-p", str(stage), "sdk.entry.command", "-o", str(output)]
    return subprocess.run(tool + world + task, env=os.environ | {"RUST_BACKTRACE": "0"}).returncode


def main() -> int:
    parser = argparse.ArgumentParser(prog="fthost-build", description=__doc__)
    parser.add_argument("script", type=Path, metavar="MAIN.py")
    parser.add_argument("output", type=Path, metavar="OUTPUT.wasm")
    parser.add_argument("--packages", type=Path, metavar="DIR", help="pure-Python ones, from `pip install --target`")
    given = parser.parse_args()
    if not given.script.is_file():
        parser.error(f"{given.script}: is not a file")
    if given.output.suffix != ".wasm":
        parser.error(f"{given.output}: expected a name that ends in .wasm")
    if given.packages and not given.packages.is_dir():
        parser.error(f"--packages: {given.packages} is not a folder")
    # Hidden, so that it is not copied into itself if the project is the folder for temporary files.
    with tempfile.TemporaryDirectory(prefix=".fthost-build-") as stage:
        lay_out(Path(stage), given.script, given.packages)
        return componentize(Path(stage), given.output)


if __name__ == "__main__":
    sys.exit(main())
