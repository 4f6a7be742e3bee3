"""Checks and times fthost on a real GPU, on a machine that has Python but needs no Rust and no network.

    scripts/gpu-check bundle                            in the repository; writes target/gpu-check.tar.gz
    tar xf gpu-check.tar.gz && gpu-check/gpu-check run  on that machine; takes under ten minutes

The bundle's kernels/ folder is what runs, so a kernel can be mended there with no rebuild.
"""

import argparse
import math
import subprocess
import sys
import time
from pathlib import Path

from . import HOME, Failure
from .bundle import write_bundle
from .parts import PARTS
from .runner import DEFAULT_TIME_LIMIT, run_parts
from .workload import FULL, SMALL


def seconds(text: str) -> float:
    value = float(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"found {text}; expected a number of seconds above zero")
    return value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)

    bundle = commands.add_parser("bundle", help="pack all that `run` needs into one archive")
    bundle.add_argument("--fthost", type=Path, metavar="FILE", help="the binary (default: make a release build)")
    bundle.add_argument("--guest", type=Path, metavar="FILE", help="test-guest.wasm (default: build it)")
    bundle.add_argument("--output", type=Path, metavar="FILE", help="the archive (default: target/gpu-check.tar.gz)")

    run = commands.add_parser("run", help="run the checks, from an unpacked bundle")
    run.add_argument(
        "--parts",
        nargs="+",
        choices=list(PARTS),
        default=list(PARTS),
        metavar="PART",
        help=f"the parts to run, most wanted first (default: {' '.join(PARTS)})",
    )
    run.add_argument("--small", action="store_true", help="a tiny model in place of the 8B, to try this script")
    run.add_argument(
        "--output",
        type=Path,
        default=HOME / "results" / time.strftime("%Y%m%d-%H%M%S"),
        metavar="DIR",
        help="the folder for the report and the logs (default: a new one under the bundle's results/)",
    )
    run.add_argument(
        "--time-limit",
        type=seconds,
        default=DEFAULT_TIME_LIMIT,
        metavar="SECONDS",
        help="the limit on the whole run; a longer one also stretches each part's budget (default: %(default)s)",
    )
    return parser.parse_args()


def main() -> int:
    """Returns 0 if nothing failed, 1 if a part failed or was not run, and 2 if the command could not do its work."""
    arguments = parse_arguments()
    try:
        if arguments.command == "bundle":
            write_bundle(arguments.fthost, arguments.guest, arguments.output)
            return 0
        if not (HOME / "fthost").is_file():
            raise Failure("`run` needs a bundle: make one with `scripts/gpu-check bundle`, and run its `gpu-check`")
        parts = {name: PARTS[name] for name in arguments.parts}
        workload = SMALL if arguments.small else FULL
        return 0 if run_parts(parts, workload, arguments.output, arguments.time_limit) else 1
    except (Failure, OSError, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
