"""Show how time and memory grow at ten times the rows, the length, the calls and the runs at once."""

import json
import re
import sys
import time
from pathlib import Path

from harness import Bench, bench, guest_config

Cost = tuple[float, int]  # seconds and bytes


def rows(work: Bench, count: int) -> Cost:
    """They are tokenized, and one is trained."""
    lines = "".join(json.dumps(row) + "\n" for row in json.loads((work.scratch / "data/generated.json").read_text()))
    (work.scratch / "many.jsonl").write_text(lines * (count // 100))
    data = [f"dataset={work.scratch / 'many.jsonl'}", "max_samples=null"]
    report = work.ask("train", *data, "max_steps=1", "gradient_accumulation_steps=1")
    return report["seconds"], report["peak_bytes"]


def length(work: Bench, tokens: int) -> Cost:
    """One step on one row, in the leanest plan."""
    keys = [*work.long_rows, f"cutoff_len={tokens}", "max_steps=1"]
    report = work.ask("train", *keys, "--memory", work.ask("plan", *keys)["leanest_bytes"])
    return work.seconds_in_steps("out"), report["peak_bytes"]


def calls(work: Bench, count: int) -> Cost:
    """The memory is the host's own, after them."""
    with work.guest() as guest:
        guest.ask("budget")
        started = time.perf_counter()
        for _ in range(count):
            guest.ask("run_exp", guest_config())
        resident = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{guest.process.pid}/status").read_text())
        return time.perf_counter() - started, int(resident[1]) << 10


def runs(work: Bench, count: int) -> Cost:
    """The memory is the sum of their peaks."""
    with work.guest() as guest:
        guest.ask("budget")
        started = time.perf_counter()
        for index in range(count):
            guest.ask("start", guest_config(output_dir=f"saves/{index}", max_steps=4), str(index))
        peaks = [guest.ask("wait", str(index))["peak_bytes"] for index in range(count)]
        return time.perf_counter() - started, sum(peaks)


# With the most that time and memory may grow by. Attention's work grows with the square of the length.
GROWTHS = [
    ("Rows", rows, 10_000, 11, 1.05),
    ("Tokens in a row", length, 512, 30, 2),
    ("Calls", calls, 5, 11, 1.05),
    ("Runs at once", runs, 1, 11, 10.5),
]


def main(work: Bench) -> bool:
    print("| What grows | From | To | Seconds | MiB |\n|---|---|---|---|---|")
    verdicts = []
    work.ask("train", "max_steps=1")
    with work.guest() as guest:
        guest.ask("budget")  # It is compiled, and cached for the rest.
    for label, measure, few, slower, larger in GROWTHS:
        (short, small), (long, large) = measure(work, few), measure(work, 10 * few)
        verdicts.append(long <= slower * short and large <= larger * small)
        missed = "" if verdicts[-1] else f" missed: at most {slower} and {larger} times"
        costs = f"{short:.1f} to {long:.1f} | {small >> 20:,} to {large >> 20:,}"
        print(f"| {label} | {few:,} | {10 * few:,} | {costs} |{missed}", flush=True)
    return all(verdicts)


if __name__ == "__main__":
    with bench(__doc__) as opened:
        sys.exit(not main(opened))
