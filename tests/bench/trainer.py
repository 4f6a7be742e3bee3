"""Time a guest's own training loop beside run-exp, and its sampling beside transformers' generate."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import HERE, WORK, generated_config, peer_python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, ROWS, PROMPTS, NEW_TOKENS = 5, 4, 16, 64
SHARED = {"model_name_or_path": MODEL, "template": "smollm2", "cutoff_len": 512, "bf16": True}
TRAINING = SHARED | {
    "do_train": True,
    "dataset": "generated",
    "disable_shuffling": True,
    "per_device_train_batch_size": ROWS,
    "max_steps": STEPS,
    "logging_steps": 1,
    "output_dir": "saves/out",
    "overwrite_output_dir": True,
    "memory_budget": "1GiB",
}


def ask(guest: subprocess.Popen, *request: object):
    print(json.dumps(request), file=guest.stdin, flush=True)
    answer = json.loads(guest.stdout.readline())
    if isinstance(answer, dict) and "error" in answer:
        sys.exit(answer["error"]["message"])
    return answer


def own_loop(guest: subprocess.Popen) -> tuple[float, float, str]:
    theirs = ask(guest, "run_exp", TRAINING)["tokens_per_second"]
    ask(guest, "open", TRAINING, "t")
    ours = ask(guest, "call", "t", "tokens_per_second", STEPS, ROWS)
    ask(guest, "drop", "t")
    return ours, theirs, "run-exp"


def sampling(guest: subprocess.Popen) -> tuple[float, float, str]:
    """The prompts all differ, so none shares a prefill. The trainer has its default plan, the leanest."""
    ask(guest, "open", SHARED | {"dataset": "generated"}, "t")
    rows = ask(guest, "call", "t", "examples", "train", 0, PROMPTS)
    prompts = [row["tokens"][: row["weights"].index(1)] for row in rows]
    started = time.perf_counter()
    found = ask(guest, "call", "t", "sample", prompts, {"max_new_tokens": NEW_TOKENS, "stop": []})
    ours = sum(len(completion["tokens"]) for completion in found) / (time.perf_counter() - started)
    ask(guest, "drop", "t")
    command = [peer_python(), HERE / "peer_sample.py", MODEL, str(NEW_TOKENS)]
    peer = json.loads(subprocess.check_output(command, input=json.dumps(prompts), text=True))
    return ours, peer["tokens_per_second"], f"generate ({peer['setting']})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fthost", type=Path, required=True)
    parser.add_argument("--guest", type=Path, required=True, help="tests/guest, built")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, met = parser.parse_args(), True
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        generated_config(Path(scratch))
        command, pipe = [arguments.fthost.resolve(), "run", arguments.guest.resolve()], subprocess.PIPE
        with subprocess.Popen(command, cwd=scratch, stdin=pipe, stdout=pipe, text=True) as guest:
            for measure, target in [(own_loop, 0.95), (sampling, 2.0)]:
                ratios = []
                for _ in range(arguments.rounds):
                    ours, theirs, peer = measure(guest)
                    print(f"{measure.__name__}: {ours:.0f} tokens/s, and {peer} {theirs:.0f}", flush=True)
                    ratios.append(ours / theirs)
                print(
                    f"{measure.__name__}: the median ratio is {statistics.median(ratios):.2f}; the target is {target}"
                )
                met &= statistics.median(ratios) >= target
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
