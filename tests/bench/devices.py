"""Time two workers beside one, and `offload=all` beside the leanest plan without it."""

import statistics
import sys

from harness import Bench, bench

TWO_WORKERS, OFFLOADED, OFFLOADED_MEMORY = 1.7, 0.7, "240MiB"


def main(work: Bench) -> bool:
    leanest = work.ask("plan", "--device", "cpu")["leanest_bytes"]
    pairs = [
        ("--device cpu,cpu --threads 1", "--device cpu --threads 1 per_device_train_batch_size=2", TWO_WORKERS),
        (f"--device cpu offload=all --memory {OFFLOADED_MEMORY}", f"--device cpu --memory {leanest}", OFFLOADED),
    ]
    print("| Arguments | Tokens/s | Peak MiB | Last loss |\n|---|---|---|---|")
    verdicts = []
    for *sides, target in pairs:
        reports = [[work.ask("train", *side.split()) for side in sides] for _ in range(work.rounds)]
        for side, own in zip(sides, zip(*reports, strict=True), strict=True):
            speeds = ", ".join(f"{report['tokens_per_second']:.0f}" for report in own)
            peaks = " and ".join(f"{device['peak_bytes'] / 2**20:.1f}" for device in own[-1]["devices"])
            print(f"| `{side}` | {speeds} | {peaks} | {own[-1]['log_history'][-1]['loss']:.4f} |", flush=True)
        ratio = statistics.median(ours["tokens_per_second"] / other["tokens_per_second"] for ours, other in reports)
        verdicts.append((sides[0], ratio, target))
    for side, ratio, target in verdicts:
        print(f"\n`{side}`: {ratio:.2f} times its peer; the target is {target}.")
    return all(ratio >= target for _, ratio, target in verdicts)


if __name__ == "__main__":
    with bench(__doc__) as opened:
        sys.exit(not main(opened))
