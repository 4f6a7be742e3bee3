"""Time fthost and its peers in turn, and print a table of the speed targets.

fthost runs the config as written. LLaMA-Factory gets its best setting for this processor: no
gradient checkpointing and, without avx512_bf16, a copy of the model in f32.
"""

import json
import os
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

from harness import HERE, NATIVE_BF16, Bench, bench, best_product_rates, guest_config, peer_python

# Four for each weight of SmolLM2-135M that a token meets, and attention and LoRA besides.
GFLOP_PER_TOKEN = 0.55
LEAD = 3 if NATIVE_BF16 else 1.8
# Each line is a figure, or the ratio of two, with the least and the most that it may be.
TABLE = [
    ("Tokens/s, against LLaMA-Factory", "usual", "peer", LEAD, None),
    ("GFLOP/s, against the best product", "rate", "best rate", 0.6, None),
    ("Tokens/s in the leanest plan, against LLaMA-Factory", "leanest", "peer", 1, None),
    ("MiB of that plan, against LLaMA-Factory's peak", "leanest MiB", "peer MiB", None, 0.2),
    ("Tokens/s in rows of 2,048, against LLaMA-Factory", "long", "long peer", LEAD, None),
    ("Tokens/s in 8 bits, against bf16", "8 bits", "usual", 0.85, None),
    ("Tokens/s in 4 bits, against bf16", "4 bits", "usual", 0.85, None),
    ("Tokens/s of Mamba-2, against transformers", "mamba", "mamba peer", 3, None),
    ("Seconds of `fthost train` besides its steps", "start", None, None, 1),
    ("Seconds of a further `run-exp` besides its steps", "call", None, None, 0.5),
]


def further_call(work: Bench) -> float:
    with work.guest() as guest:
        guest.ask("run_exp", guest_config())
        started = time.perf_counter()
        guest.ask("run_exp", guest_config())
        return time.perf_counter() - started - work.seconds_in_steps("saves/out")


def one_round(work: Bench, python: Path) -> dict[str, float]:
    def ours(*keys: object) -> float:
        return work.ask("train", *keys)["tokens_per_second"]

    def theirs(model: str, *keys: object) -> dict:
        best = ["use_cpu=true", "disable_gradient_checkpointing=true", f"output_dir={work.scratch / 'peer'}"]
        best += [] if NATIVE_BF16 else ["bf16=false", f"model_name_or_path={work.scratch / model}-f32"]
        return json.loads(work.run(python, HERE / "peer_run.py", work.config, *keys, *best))

    found = {f"{bits} bits": ours(f"quantization_bit={bits}") for bits in [8, 4]}
    usual = work.ask("train")
    found |= {"usual": usual["tokens_per_second"], "start": usual["seconds"] - work.seconds_in_steps("out")}
    peer, leanest = theirs("model"), work.ask("plan")["leanest_bytes"]
    found |= {"peer": peer["tokens_per_second"], "peer MiB": peer["peak_rss_bytes"] / 2**20}
    found |= {"leanest": ours("--memory", leanest), "leanest MiB": leanest / 2**20}
    print(f"last loss: {usual['log_history'][-1]['loss']:.4f}, and the peer's {peer['losses'][-1]:.4f}", flush=True)

    rates = best_product_rates(work, python)
    print("GFLOP/s of the best products:", ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items()), flush=True)
    found |= {"rate": found["usual"] * GFLOP_PER_TOKEN, "best rate": max(rates.values())}

    long = [*work.long_rows, "cutoff_len=2048", "max_steps=3"]
    found |= {"long": ours(*long), "long peer": theirs("model", *long)["tokens_per_second"]}
    mamba = [f"model_name_or_path={work.scratch / 'mamba'}", "lora_target=in_proj", "max_steps=2"]
    found |= {"mamba": ours(*mamba), "mamba peer": theirs("mamba", *mamba)["tokens_per_second"]}
    return found | {"call": further_call(work)}


def main(work: Bench) -> bool:
    python, threads, figures = peer_python(), len(os.sched_getaffinity(0)), defaultdict(list)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    work.run(python, HERE / "peer_models.py", work.config, work.scratch, *([] if NATIVE_BF16 else ["f32"]))
    print(f"{threads} threads, {'with' if NATIVE_BF16 else 'without'} avx512_bf16", flush=True)
    for _ in range(work.rounds):
        for name, figure in one_round(work, python).items():
            figures[name].append(figure)

    def shown(name: str | None) -> str:
        return ", ".join(f"{figure:,.{0 if figure > 10 else 2}f}" for figure in figures[name])

    print("\n| Work | fthost | The other side | Median | Target |\n|---|---|---|---|---|")
    verdicts = []
    for label, own, other, least, most in TABLE:
        pairs = zip(figures[own], figures[other] or [1] * work.rounds, strict=True)
        median = statistics.median(a / b for a, b in pairs)
        verdicts.append(median >= least if least else median <= most)
        target = (f"at least {least}" if least else f"at most {most}") + ("" if verdicts[-1] else ": missed")
        print(f"| {label} | {shown(own)} | {shown(other)} | {median:.2f} | {target} |")
    return all(verdicts)


if __name__ == "__main__":
    with bench(__doc__) as opened:
        sys.exit(not main(opened))
