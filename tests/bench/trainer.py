"""Time a guest's own training loop beside run-exp, and its sampling beside transformers' generate."""

import json
import statistics
import subprocess
import sys
import time

from harness import HERE, MODEL, Bench, Guest, bench, guest_config, peer_python

STEPS, ROWS, PROMPTS, NEW_TOKENS = 5, 4, 16, 64
TRAINING = guest_config(per_device_train_batch_size=ROWS, max_steps=STEPS, memory_budget="1GiB")
SAMPLING = {key: TRAINING[key] for key in ["model_name_or_path", "template", "cutoff_len", "bf16", "dataset"]}


def own_loop(guest: Guest) -> tuple[float, float, str]:
    theirs = guest.ask("run_exp", TRAINING)["tokens_per_second"]
    guest.ask("open", TRAINING, "t")
    ours = guest.ask("call", "t", "tokens_per_second", STEPS, ROWS)
    guest.ask("drop", "t")
    return ours, theirs, "run-exp"


def sampling(guest: Guest) -> tuple[float, float, str]:
    """The prompts all differ, so none shares a prefill. The trainer has its default plan, the leanest."""
    guest.ask("open", SAMPLING, "t")
    rows = guest.ask("call", "t", "examples", "train", 0, PROMPTS)
    prompts = [row["tokens"][: row["weights"].index(1)] for row in rows]
    started = time.perf_counter()
    found = guest.ask("call", "t", "sample", prompts, {"max_new_tokens": NEW_TOKENS, "stop": []})
    ours = sum(len(completion["tokens"]) for completion in found) / (time.perf_counter() - started)
    guest.ask("drop", "t")
    command = [peer_python(), HERE / "peer_sample.py", MODEL, str(NEW_TOKENS)]
    peer = json.loads(subprocess.check_output(command, input=json.dumps(prompts), text=True))
    return ours, peer["tokens_per_second"], f"generate ({peer['setting']})"


def main(work: Bench) -> bool:
    met = True
    with work.guest() as guest:
        for measure, target in [(own_loop, 0.95), (sampling, 2.0)]:
            ratios = []
            for _ in range(work.rounds):
                ours, theirs, peer = measure(guest)
                print(f"{measure.__name__}: {ours:.0f} tokens/s, and {peer} {theirs:.0f}", flush=True)
                ratios.append(ours / theirs)
            print(f"{measure.__name__}: the median ratio is {statistics.median(ratios):.2f}; the target is {target}")
            met &= statistics.median(ratios) >= target
    return met


if __name__ == "__main__":
    with bench(__doc__) as opened:
        sys.exit(not main(opened))
