"""Packs the binary, the test guest, the kernels' sources, the reference data and this script into one archive."""

import os
import subprocess
import tarfile
from pathlib import Path

from . import HOME, MIB, Failure

# No part reads the files and folders with these names.
UNUSED = ["__pycache__", "expected.safetensors", "cases.safetensors", "gradients.safetensors"]


def write_bundle(fthost: Path | None, guest: Path | None, archive: Path | None) -> None:
    """Builds the binary and the guest, unless they are given."""
    root = HOME.parent
    if not (root / "host/backend/kernels").is_dir():
        raise Failure("`bundle` needs a checkout of fthost: run scripts/gpu-check there")
    for flag, given in [("--fthost", fthost), ("--guest", guest)]:
        if given is not None and not given.is_file():
            raise Failure(f"{flag}: {given} is not a file; leave the flag out to have it built")

    target = root / os.environ.get("CARGO_TARGET_DIR", "target")
    if fthost is None:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=root, check=True)
        fthost = target / "release/fthost"
    if guest is None:
        guest = Path(subprocess.check_output([HOME / "build-guest", "test-guest"], text=True).strip())
    contents = {
        "fthost": fthost,
        "guest.wasm": guest,
        "gpu-check": HOME / "gpu-check",
        "gpu_check": HOME / "gpu_check",
        "kernels": root / "host/backend/kernels",
    }
    for name in ["preference", "dora"]:
        contents[f"reference/{name}"] = root / "tests/reference" / name
    # Of the families, the parts train only those that have a config.
    for config in sorted(root.glob("tests/reference/*/train.yaml")):
        contents[f"reference/{config.parent.name}"] = config.parent

    archive = archive or target / "gpu-check.tar.gz"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz", compresslevel=6, dereference=True) as tar:
        for name, path in contents.items():
            tar.add(path, f"gpu-check/{name}", filter=lambda entry: None if Path(entry.name).name in UNUSED else entry)
    print(f"{archive}: {archive.stat().st_size / MIB:.0f} MiB")
