"""Time Qwen3.5, Gemma 3 and Qwen3 MoE beside transformers with PEFT, and print a table of the speed targets.

Each model has its real widths and random weights. It is cut to a few layers, and its vocabulary in proportion, so that
the head has its real share of the work.
"""

import json
import os
import random
import shutil
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import CASES, HERE, NATIVE_BF16, Bench, bench, best_product_rates, peer_python

STEPS = 3
# The first losses of both sides may differ by this share, so both do the same work.
LOSS_LIMIT = 3e-3


@dataclass(frozen=True)
class Model:
    name: str
    case: str
    layers: int
    row_len: int
    # The least share of the best product's rate that fthost must reach.
    least_share: float
    # The values of transformers' `experts_implementation` to choose the fastest from.
    peer_experts: tuple[str, ...] = ()


MODELS = [
    Model("Qwen3.5-9B", "hybrid-qwen3.5", layers=4, row_len=1024, least_share=0.7),
    Model("Gemma 3 27B", "dense-gemma3", layers=2, row_len=1024, least_share=0.7),
    Model("Qwen3-30B-A3B", "experts-qwen3", 4, row_len=2048, least_share=0.5, peer_experts=("eager", "grouped_mm")),
]


def write_row(folder: Path, row_len: int) -> list[str]:
    """Writes one row of random words for each side, and returns fthost's keys for training on every token of it."""
    ids = random.Random(0).choices(range(1, 1000), k=row_len - 1)
    (folder / "row.json").write_text(json.dumps([{"text": " ".join(f"w{token}" for token in ids)}]))
    (folder / "dataset_info.json").write_text('{"row": {"file_name": "row.json", "columns": {"prompt": "text"}}}')
    # fthost ends a document with the end token.
    (folder / "ids.json").write_text(json.dumps([*ids, 0]))
    return ["stage=pt", "packing=false", f"dataset_dir={folder}", "dataset=row", f"cutoff_len={row_len}"]


def time_peer(work: Bench, python: Path, model: Model, folder: Path) -> dict[str, float]:
    """Returns the result of the peer's fastest setting."""
    command = [python, HERE / "peer_lora.py", folder, folder / "ids.json", "--steps", STEPS]
    command += ["--adapter-config", work.scratch / "out/adapter_config.json"]
    command += ["--dtype", "bfloat16" if NATIVE_BF16 else "float32"]
    settings = [["--experts", experts] for experts in model.peer_experts] or [[]]
    results = [json.loads(work.run(*command, *setting)) for setting in settings]
    return max(results, key=lambda result: result["tokens_per_second"])


def measure(work: Bench, python: Path, model: Model) -> tuple[str, bool]:
    """Returns the model's line of the table, and whether it meets both targets."""
    folder = work.scratch / model.case
    cut = ["--layers", model.layers, "--cut-vocabulary"]
    weights = work.run(python, HERE / "peer_cut_model.py", CASES / model.case / "model/config.json", folder, *cut)
    # Only the frozen matrices count: attention, the scan and LoRA are work besides.
    gflop_per_token = 2e-9 * sum(json.loads(weights).values())
    keys = [f"model_name_or_path={folder}", "template=empty", "lora_rank=16", "gradient_accumulation_steps=1"]
    keys += [f"max_steps={STEPS}", *write_row(folder, model.row_len)]

    ours, theirs, best_rates = [], [], []
    for _ in range(work.rounds):
        report = work.ask("train", *keys)
        best_rates.append(max(best_product_rates(work, python).values()))
        peer = time_peer(work, python, model, folder)
        loss = report["log_history"][0]["loss"]
        print(f"{model.name}: first loss {loss:.4f}, and the peer's {peer['first_loss']:.4f}", flush=True)
        if abs(loss / peer["first_loss"] - 1) > LOSS_LIMIT:
            sys.exit("The two sides do not compute the same.")
        ours.append(report["tokens_per_second"])
        theirs.append(peer["tokens_per_second"])
    shutil.rmtree(folder)

    rates = [tokens * gflop_per_token for tokens in ours]
    lead = statistics.median(own / other for own, other in zip(ours, theirs, strict=True))
    share = statistics.median(own / best for own, best in zip(rates, best_rates, strict=True))
    shown = [", ".join(f"{figure:,.0f}" for figure in figures) for figures in [ours, theirs, rates, best_rates]]
    is_met = lead > 1 and share >= model.least_share
    target = f"{model.least_share}{'' if is_met else ': missed'}"
    cells = [model.name, shown[0], shown[1], f"{lead:.2f}", shown[2], shown[3], f"{share:.2f}", target]
    return f"| {' | '.join(cells)} |", is_met


def main(work: Bench) -> bool:
    os.environ["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    python = peer_python()
    results = [measure(work, python, model) for model in MODELS]
    print("\n| Model | Tokens/s | The peer's | Ratio | GFLOP/s | The best product's | Share | Target |")
    print("|---" * 8 + "|")
    for line, _ in results:
        print(line)
    return all(is_met for _, is_met in results)


if __name__ == "__main__":
    with bench(__doc__) as opened:
        sys.exit(not main(opened))
