"""Show that `stage: dpo` raises held-out preference accuracy, and time it beside LLaMA-Factory.

The script makes pairs in which the chosen reply gives the answer plainly, and the rejected one pads the same answer.
The timed runs last less than an epoch, so both sides score every pair with the reference model.
LLaMA-Factory gets its best setting for this processor: no gradient checkpointing, the faster of two batch sizes and,
without avx512_bf16, a copy of the model in f32.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import HERE, MODEL, NATIVE_BF16, WORDS, WORK, peer_python, run

Pair = dict[str, str]

LEAST_SPEEDUP = 1.5
PAIRS_PER_STEP = 4
HELD_OUT_PAIRS = 40
CONFIG = {
    "model_name_or_path": MODEL, "stage": "dpo", "do_train": True, "finetuning_type": "lora", "lora_rank": 8,
    "lora_target": "all", "template": "smollm2", "dataset_dir": "data", "cutoff_len": 512, "bf16": True,
    "per_device_train_batch_size": 1, "gradient_accumulation_steps": PAIRS_PER_STEP, "disable_shuffling": True,
    "learning_rate": 3e-4, "lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no",
    "output_dir": "out", "overwrite_output_dir": True, "report_to": "none",
}  # fmt: skip
QUESTIONS = [
    ("What is {0} plus {1}?", lambda a, b: a + b),
    ("Which is larger, {0} or {1}?", max),
    ("Which is smaller, {0} or {1}?", min),
    ("What is {0} times {1}?", lambda a, b: a * b),
]
PLAIN = ["{}.", "It is {}.", "That is {}.", "The answer is {}."]
OPENINGS = ["That is a great question!", "I would be happy to help.", "Sure, let me think about it."]
CLOSINGS = ["I hope this helps!", "Let me know if you have any other questions.", "Feel free to ask for more."]


def padded_answers(rng: random.Random, count: int) -> list[Pair]:
    """Returns pairs with a different question each, so that no held-out question is trained on."""
    problems = [(*question, a, b) for question in QUESTIONS for a in range(2, 30) for b in range(30, 60)]
    pairs = []
    for question, solve, a, b in rng.sample(problems, count):
        chosen = rng.choice(PLAIN).format(solve(a, b))
        rejected = f"{rng.choice(OPENINGS)} {chosen} {rng.choice(CLOSINGS)}"
        pairs.append({"instruction": question.format(a, b), "chosen": chosen, "rejected": rejected})
    return pairs


def seeded_words(rng: random.Random, count: int) -> list[Pair]:
    """Returns pairs whose rows are about as long as Alpaca's. Speed does not depend on what they say."""

    def text(shortest: int, longest: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(shortest, longest))) + "."

    return [{"instruction": text(5, 25), "chosen": text(10, 200), "rejected": text(10, 200)} for _ in range(count)]


class PreferenceBench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments = arguments
        self.scratch = scratch
        rng = random.Random(0)
        answers = padded_answers(rng, arguments.held_out + arguments.steps * PAIRS_PER_STEP)
        datasets = {
            "held_out": answers[: arguments.held_out],
            "answers": answers[arguments.held_out :],
            "timed": seeded_words(rng, arguments.timed_steps * PAIRS_PER_STEP),
        }
        (scratch / "data").mkdir()
        for name, pairs in datasets.items():
            (scratch / f"data/{name}.json").write_text(json.dumps(pairs))
        columns = {"prompt": "instruction", "query": None, "chosen": "chosen", "rejected": "rejected"}
        info = {name: {"file_name": f"{name}.json", "ranking": True, "columns": columns} for name in datasets}
        (scratch / "data/dataset_info.json").write_text(json.dumps(info))
        (scratch / "dpo.yaml").write_text(json.dumps(CONFIG))

    def ours(self, *keys: str) -> dict[str, Any]:
        return json.loads(run([self.arguments.fthost.resolve(), "train", "dpo.yaml", *keys, "--json"], self.scratch))

    def held_out_accuracy(self, *keys: str) -> float:
        self.ours("do_train=false", "do_eval=true", "eval_dataset=held_out", "output_dir=scores", *keys)
        return json.loads((self.scratch / "scores/eval_results.json").read_text())["eval_rewards/accuracies"]

    def raises_accuracy(self) -> bool:
        """DPO's own rewards are all zero before training, so the comparison is of the replies' likelihoods.

        SimPO's reward is a reply's mean log-probability, so evaluating under that loss counts the pairs in which the
        chosen reply is the likelier one.
        """
        before = self.held_out_accuracy("pref_loss=simpo")
        self.ours("dataset=answers", f"max_steps={self.arguments.steps}")
        after = self.held_out_accuracy("pref_loss=simpo", "adapter_name_or_path=out")
        by_rewards = self.held_out_accuracy("adapter_name_or_path=out")
        print(f"Of {self.arguments.held_out} held-out pairs, the share in which the chosen reply has")
        print(f"  the higher mean log-probability: {before:.2f} before, {after:.2f} after {self.arguments.steps} steps")
        print(f"  the higher DPO reward: {by_rewards:.2f}", flush=True)
        return after > before and by_rewards > 0.5

    def is_fast_enough(self, python: Path) -> bool:
        timed = ["dataset=timed", f"max_steps={self.arguments.timed_steps}"]
        best = ["use_cpu=true", "disable_gradient_checkpointing=true", "output_dir=peer"]
        if not NATIVE_BF16:
            run([python, HERE / "peer_models.py", "dpo.yaml", self.scratch, "f32"], self.scratch)
            best += ["bf16=false", f"model_name_or_path={self.scratch / 'model-f32'}"]

        def theirs(batch_size: int) -> dict[str, Any]:
            accumulation = PAIRS_PER_STEP // batch_size
            batches = [f"per_device_train_batch_size={batch_size}", f"gradient_accumulation_steps={accumulation}"]
            return json.loads(run([python, HERE / "peer_run.py", "dpo.yaml", *timed, *best, *batches], self.scratch))

        print("\n| fthost, tokens/s | LLaMA-Factory | Its batch size | Ratio | Last losses |\n|---|---|---|---|---|")
        batch_sizes = [1, 2]
        ratios = []
        for _ in range(self.arguments.rounds):
            own = self.ours(*timed)
            peers = {batch_size: theirs(batch_size) for batch_size in batch_sizes}
            fastest, peer = max(peers.items(), key=lambda item: item[1]["tokens_per_second"])
            batch_sizes = [fastest]
            ratios.append(own["tokens_per_second"] / peer["tokens_per_second"])
            speeds = f"{own['tokens_per_second']:.0f} | {peer['tokens_per_second']:.0f}"
            losses = f"{own['log_history'][-1]['loss']:.4f}, {peer['losses'][-1]:.4f}"
            print(f"| {speeds} | {fastest} | {ratios[-1]:.2f} | {losses} |", flush=True)
        median = statistics.median(ratios)
        print(f"\nThe median ratio is {median:.2f}, and the target is at least {LEAST_SPEEDUP}.")
        return median >= LEAST_SPEEDUP


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fthost", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3, help="of the timed runs")
    parser.add_argument("--timed-steps", type=int, default=3, help="the first of them is not counted")
    parser.add_argument("--steps", type=int, default=16, help="of the run that is evaluated")
    parser.add_argument("--held-out", type=int, default=HELD_OUT_PAIRS, help="the number of pairs to evaluate")
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    python = peer_python()
    threads = len(os.sched_getaffinity(0))
    os.environ["OMP_NUM_THREADS"] = str(threads)
    print(f"{threads} threads, {'with' if NATIVE_BF16 else 'without'} avx512_bf16", flush=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        bench = PreferenceBench(arguments, Path(scratch))
        return all([bench.raises_accuracy(), bench.is_fast_enough(python)])


if __name__ == "__main__":
    sys.exit(not main())
