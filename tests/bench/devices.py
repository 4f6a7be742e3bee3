"""Time two workers beside one, and `offload=all` beside the leanest plan without it."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from bench import generated_config, run

TWO_WORKERS, OFFLOADED, OFFLOADED_MEMORY = 1.7, 0.7, "240MiB"


def compare(fthost: Path, config: Path, rounds: int, scratch: Path) -> bool:
    def ask(command: str, arguments: str) -> dict:
        output = [f"output_dir={scratch / 'out'}", "overwrite_output_dir=true", "--json"]
        return json.loads(run([fthost, command, config, *output, *arguments.split()], config.parent))

    leanest = ask("plan", "--device cpu")["leanest_bytes"]
    pairs = [
        ("--device cpu,cpu --threads 1", "--device cpu --threads 1 per_device_train_batch_size=2", TWO_WORKERS),
        (f"--device cpu offload=all --memory {OFFLOADED_MEMORY}", f"--device cpu --memory {leanest}", OFFLOADED),
    ]
    print("| Arguments | Tokens/s | Peak MiB | Last loss |\n|---|---|---|---|")
    verdicts = []
    for *sides, target in pairs:
        reports = [[ask("train", side) for side in sides] for _ in range(rounds)]
        for side, own in zip(sides, zip(*reports, strict=True), strict=True):
            speeds = ", ".join(f"{report['tokens_per_second']:.0f}" for report in own)
            peaks = " and ".join(f"{device['peak_bytes'] / 2**20:.1f}" for device in own[-1]["devices"])
            print(f"| `{side}` | {speeds} | {peaks} | {own[-1]['log_history'][-1]['loss']:.4f} |", flush=True)
        ratio = statistics.median(ours["tokens_per_second"] / other["tokens_per_second"] for ours, other in reports)
        verdicts.append((sides[0], ratio, target))
    for side, ratio, target in verdicts:
        print(f"\n`{side}`: {ratio:.2f} times its peer; the target is {target}.")
    return all(ratio >= target for _, ratio, target in verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fthost", type=Path, required=True)
    parser.add_argument("--config", type=Path, help="with a per_device_train_batch_size of 1")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        config = arguments.config.resolve() if arguments.config else generated_config(Path(scratch))
        sys.exit(not compare(arguments.fthost.resolve(), config, arguments.rounds, Path(scratch)))


if __name__ == "__main__":
    main()
