#!/usr/bin/env python3
"""Write what PEFT and LLaMA-Factory compute when whole modules, or the rows of some tokens, are trained beside LoRA.

It reuses the tiny models beside this script. To keep the data small, most tensors are stored as a sketch: their
products with a few fixed patterns of signs. The relative error of a sketch estimates that of its tensor.
"""

import argparse
import contextlib
import json
import shutil
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers as hf
import yaml
from check_saved import load
from make_reference import Example, Json, backward, sft_loss, write_json
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn

HERE = Path(__file__).resolve().parent
SKETCH_SIZE = 16
STEPS = 3
# The decay is strong, so that it shows in the losses which tensors it spares.
WEIGHT_DECAY = 2.0
WHOLE = ["embed_tokens", "lm_head", "norm"]
# A tower has a q_proj too.
IN_TEXT = "language_model.layers.0.self_attn.q_proj"


@dataclass(frozen=True)
class Case:
    family: str
    additional_target: list[str] = field(default_factory=list)
    trains_rows: bool = False
    lora_target: list[str] = field(default_factory=lambda: ["q_proj", "v_proj"])


CASES = {
    "untied": Case("llama", WHOLE),
    "tied": Case("llama3", WHOLE),
    "tied_embedding_alone": Case("llama3", ["embed_tokens"]),
    "linear_layers": Case("llama", ["k_proj", "layers.0.self_attn.v_proj", "layers.1.mlp"]),
    "head_norms": Case("qwen3_yarn", ["norm"]),
    "gemma3": Case("gemma3_text", WHOLE),
    "per_layer_inputs": Case("gemma4_text", [*WHOLE, "embed_tokens_per_layer", "per_layer_model_projection"]),
    "gemma_experts": Case("gemma4_moe", ["norm", "norm_1", "norm_2", "router.proj"], lora_target=[IN_TEXT]),
    "router": Case("qwen3_moe", ["norm", "gate"]),
    "gated_delta": Case("qwen3_5_text", WHOLE),
    "short_conv": Case("lfm2", WHOLE),
    "mamba2": Case("mamba2", ["embeddings", "lm_head", "norm", "norm_f"], lora_target=["in_proj"]),
    "untied_rows": Case("llama", trains_rows=True),
    "tied_rows": Case("llama3", ["input_layernorm"], trains_rows=True),
    "rows_beside_a_whole_head": Case("llama", ["lm_head"], trains_rows=True),
    "rows_with_per_layer_inputs": Case("gemma4_text", trains_rows=True),
}

# These keys change llama3's train.yaml, whose model has tied embeddings.
NEW_ADAPTER = dict(adapter_name_or_path=None, lora_rank=2, lora_target="q_proj,v_proj", weight_decay=WEIGHT_DECAY)
RUNS = {
    "whole": NEW_ADAPTER | dict(additional_target="embed_tokens,lm_head,norm"),
    "loraplus": NEW_ADAPTER | dict(additional_target="embed_tokens,norm", loraplus_lr_ratio=4.0),
}


def sketch(tensor: Tensor) -> list[float]:
    """The sign of element i in pattern p is bit 16 + p of (i² + i) · 2654435761, modulo 2³²."""
    index = torch.arange(tensor.numel())
    mixed = (index * index + index) * 2654435761
    signs = 1 - 2 * ((mixed[None] >> (16 + torch.arange(SKETCH_SIZE))[:, None]) & 1)
    return [float(f"{value:.8g}") for value in (signs * tensor.detach().flatten().double()).sum(1).tolist()]


def read_batch(family: str) -> list[Example]:
    """The family's batch, with id 0 as the third token of each row. Most of the models have that as their padding."""
    batch = json.loads((HERE / family / "batch.json").read_text())
    for row in batch:
        row["input_ids"][2] = 0
    return batch


def chosen_tokens(batch: list[Example]) -> list[int]:
    """Tokens that are both read and predicted, out of order, and then a run of ids that begins with the padding."""
    return list(dict.fromkeys([*batch[-1]["input_ids"][-9:-1], 0, 1, 2]))


def adapt(case: Case, tokens: list[int]) -> PeftModel:
    base = load(str(HERE / case.family / "model"))
    indices: Any = tokens or None
    if tokens and not base.config.tie_word_embeddings and "lm_head" not in case.additional_target:
        indices = {"embed_tokens": tokens, "lm_head": tokens}
    config = LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=case.lora_target,
        modules_to_save=case.additional_target or None, trainable_token_indices=indices,
    )  # fmt: skip
    hf.set_seed(42)
    model = get_peft_model(base, config)
    # PEFT also copies a tower's norms, which text never reaches.
    for name, parameter in model.named_parameters():
        if hasattr(base.config, "vision_config") and ".language_model." not in name:
            parameter.requires_grad = False
    return model


def train(case: Case, save_to: str | None = None) -> Json:
    """Takes a few steps of AdamW from a new adapter, with the weight decay of transformers' Trainer."""
    batch = read_batch(case.family)
    tokens = chosen_tokens(batch) if case.trains_rows else []
    model = adapt(case, tokens)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    decayed = set(hf.Trainer.get_decay_parameter_names(None, model))
    groups = [dict(params=[p], weight_decay=WEIGHT_DECAY * (name in decayed)) for name, p in trained.items()]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    as_saved = {name.replace(".modules_to_save.default", "").replace(".default", ""): p for name, p in trained.items()}
    beside_lora = {name: parameter for name, parameter in as_saved.items() if ".lora_" not in name}

    steps, grads = [], {}
    for step in range(STEPS):
        steps.append(backward(model, sft_loss(model, batch))[0])
        if step == 0:
            grads = {name: sketch(parameter.grad) for name, parameter in beside_lora.items()}
        nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
    if save_to:
        model.save_pretrained(save_to)
    final = {name: sketch(parameter) for name, parameter in beside_lora.items()}
    return asdict(case) | dict(tokens=tokens, weight_decay=WEIGHT_DECAY, steps=steps, grads=grads, final=final)


def keep_adapter(saved: Path, folder: Path) -> None:
    """Copies an adapter's two files, without what would differ from one run of this script to the next."""
    folder.mkdir()
    shutil.copy(saved / "adapter_model.safetensors", folder)
    config = json.loads((saved / "adapter_config.json").read_text())
    stable = dict(target_modules=sorted(config["target_modules"]), base_model_name_or_path="model")
    write_json(str(folder / "adapter_config.json"), config | stable)


def run_llamafactory(keys: Json, output: Path) -> tuple[list[Json], list[Example]]:
    """Trains llama3 with these keys, and returns the logged steps and the examples."""
    from llamafactory.train.tuner import run_exp

    steps: list[Json] = []
    examples: list[Example] = []

    class Recorder(hf.TrainerCallback):
        def on_train_end(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
            logs = [log for log in state.log_history if "loss" in log]
            steps.extend({key: log[key] for key in ("loss", "grad_norm", "learning_rate")} for log in logs)
            examples.extend({key: row[key] for key in ("input_ids", "labels")} for row in train_dataloader.dataset)

    with contextlib.chdir(HERE / "llama3"):
        local = dict(output_dir=str(output), cache_dir=str(output.parent), use_cpu=True, report_to="none")
        run_exp(yaml.safe_load(Path("train.yaml").read_text()) | keys | local, [Recorder()])
    return steps, examples


@torch.no_grad()
def loss_with(adapter: Path, examples: list[Example]) -> float:
    return sft_loss(PeftModel.from_pretrained(load(str(HERE / "llama3/model")), adapter), examples).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path, help="the folder trained_modules in here is replaced")
    folder = parser.parse_args().out_dir.resolve() / "trained_modules"
    torch.set_num_threads(1)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_json(str(folder / "cases.json"), {name: train(case) for name, case in CASES.items()})

    runs: Json = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, keys in RUNS.items():
            steps, examples = run_llamafactory(keys, Path(scratch, name))
            runs[name] = dict(keys=keys, steps=steps)
        train(CASES["tied_rows"], save_to=f"{scratch}/rows")
        for name in ("whole", "rows"):
            keep_adapter(Path(scratch, name), folder / name)
            runs.setdefault(name, {})["eval_loss"] = loss_with(folder / name, examples)
    write_json(str(folder / "runs.json"), runs)


if __name__ == "__main__":
    main()
