"""Time `fthost data` on some rows and on ten times as many, in the same plan."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from bench import generated_config, run

MOST_RATIO = 11


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fthost", type=Path, required=True)
    fthost = parser.parse_args().fthost.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        config, figures = generated_config(Path(scratch)), []
        lines = "".join(json.dumps(row) + "\n" for row in json.loads(Path(scratch, "data/rows.json").read_text()))
        print("| Rows | Seconds | Leanest plan, MiB |\n|---|---|---|")
        for copies in [100, 1000]:
            Path(scratch, "many.jsonl").write_text(lines * copies)
            keys = [config, "dataset=many.jsonl", "max_samples=null", "--json"]
            leanest = json.loads(run([fthost, "plan", *keys], config.parent))["leanest_bytes"]
            started = time.perf_counter()
            run([fthost, "data", *keys, "--rows", 0], config.parent)
            figures.append((time.perf_counter() - started, leanest))
            print(f"| {100 * copies:,} | {figures[-1][0]:.1f} | {leanest >> 20} |", flush=True)
    (few, small), (many, large) = figures
    sys.exit(0 if many <= MOST_RATIO * few and small == large else f"The target is {MOST_RATIO} times, in one plan.")


if __name__ == "__main__":
    main()
