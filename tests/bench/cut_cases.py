"""Train the newer models of examples/cases at their real widths, and watch their memory from outside.

transformers writes each model, cut to a few layers. Each run has its case's config and its leanest plan on the CPU,
and trains, evaluates and saves.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import CASES, HERE, WORK, peer_python, run

# These are enough layers for each kind that the model has.
LAYERS = {"hybrid-qwen3.5": 4, "experts-qwen3": 2, "experts-gpt-oss": 2, "dense-gemma3": 2, "dense-gemma4": 4}
KEYS = ["dataset=rows.json", "template=empty", "max_steps=2", "gradient_accumulation_steps=1", "output_dir=out"]
KEYS += ["save_steps=1", "val_size=1", "eval_strategy=steps", "eval_steps=1", "--device", "cpu", "--json"]
MIB = 1 << 20


def workers_peak(host: int) -> int:
    """Returns the most resident memory that any living child of `host` has had, as Linux counts it."""
    peaks = [0]
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
        except (FileNotFoundError, ProcessLookupError):
            continue
        if int(fields["PPid"]) == host and "VmHWM" in fields:
            peaks.append(1024 * int(fields["VmHWM"].split()[0]))
    return max(peaks)


def stays_in_its_plan(fthost: Path, case: str, folder: Path) -> bool:
    config = CASES / case / "model/config.json"
    run([peer_python(), HERE / "peer_cut_model.py", config, folder / "model", "--layers", LAYERS[case]], folder)
    # The rows are longer than any case's cutoff_len. Few of their tokens are trained, since the head is most of a cut
    # model's work, but those are enough to fill its buffers.
    words = [f"w{token}" for token in random.Random(0).choices(range(1, 1000), k=4096)]
    row = {"instruction": " ".join(words), "output": " ".join(words[:300])}
    (folder / "rows.json").write_text(json.dumps([row] * 3))

    job = [str(CASES / case / "train.yaml"), *KEYS]
    planned = json.loads(run([fthost, "plan", *job], folder))["leanest_bytes"]
    seen = 0
    with (folder / "report.json").open("w") as report:
        host = subprocess.Popen([fthost, "train", *job, "--memory", str(planned)], cwd=folder, stdout=report)
        while host.poll() is None:
            seen = max(seen, workers_peak(host.pid))
            time.sleep(0.02)
    print(f"{case}: {seen // MIB:,} MiB seen, of {planned // MIB:,} MiB planned", flush=True)
    has_saved = (folder / "out/checkpoint-2/optimizer.safetensors").exists()
    return host.returncode == 0 and has_saved and planned * 3 / 4 < seen <= planned


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fthost", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=LAYERS, default=list(LAYERS))
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    verdicts = []
    for case in arguments.only:
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            verdicts.append(stays_in_its_plan(arguments.fthost.resolve(), case, Path(folder)))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
