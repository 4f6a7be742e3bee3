#!/usr/bin/env python3
"""Write what PEFT and LLaMA-Factory compute with DoRA on the reference models, into OUT_DIR/dora.

`gradients.safetensors` has a loss and the gradients for each model's adapter, once that has been given magnitudes.
`runs.json` has the steps of LLaMA-Factory's runs, and `adapter/` is what the first of them saved.
"""

import argparse
import contextlib
import json
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

import make_experts
import torch
import transformers as hf
import yaml
from make_reference import IGNORE, Example, Json, Tensors, load_base, log_probs, trainable, write_json, writing_model
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

HERE = Path(__file__).resolve().parent
# Between them, these have every kind of mixer and of feed-forward block, biases, fused modules and LoRA on the head.
MODELS = [
    "llama_lm_head", "qwen2", "phi3", "chatglm3", "mamba2", "lfm2_biases", "qwen3_5_text", "qwen3_5_moe",
    "gemma3_text", "gemma4_text", "gemma4_moe", "gpt_oss",
]  # fmt: skip
DROPOUT = 0.2
# The tests' passes have this seed, and are the first step.
SEED = 42
# Each gradient is stored as this many sums: the i-th is over the elements whose index is i modulo this.
SUMS = 29
RUN_MODEL = "qwen2"
# Each run changes these keys in that model's train.yaml. `dora` is the adapter that the first one saves.
RUNS: dict[str, Json] = {
    "new": dict(
        adapter_name_or_path=None, use_dora=True, lora_rank=4, use_rslora=True, loraplus_lr_ratio=4,
        learning_rate=2e-3, weight_decay=0.5,
    ),
    "continued": dict(adapter_name_or_path="dora", learning_rate=2e-3),
    "merged": dict(adapter_name_or_path="adapter,dora,dora,adapter", learning_rate=2e-3),
}  # fmt: skip

GOLDEN_RATIO = 0x9E3779B9
WORD = 0xFFFFFFFF


def murmur_mix(x: int) -> int:
    x = (x ^ (x >> 16)) * 0x85EBCA6B & WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & WORD
    return x ^ (x >> 16)


class SeededDropout(nn.Module):
    """Dropout with fthost's masks, which host/backend/src/dropout.rs defines. `salt` is the module's number."""

    def __init__(self, salt: int) -> None:
        super().__init__()
        self.salt = salt
        self.row = 0

    def keeps(self, position: int, features: int) -> list[bool]:
        seed = 1
        for part in (SEED, 0, self.row, position):
            seed = murmur_mix(murmur_mix(seed ^ part) ^ GOLDEN_RATIO)
        stream = murmur_mix(seed ^ murmur_mix(self.salt))
        threshold = int(torch.tensor(DROPOUT).item() * 2**32)
        return [murmur_mix((stream + feature * GOLDEN_RATIO) & WORD) >= threshold for feature in range(features)]

    def forward(self, x: Tensor) -> Tensor:
        *_, tokens, features = x.shape
        return x * torch.tensor([self.keeps(position, features) for position in range(tokens)]) / (1 - DROPOUT)


def load_model() -> nn.Module:
    config = json.loads(Path("model/config.json").read_text())
    has_experts = "moe" in Path.cwd().name or config["model_type"] == "gpt_oss"
    return make_experts.load_model() if has_experts else load_base()


def with_dora(base: nn.Module) -> PeftModel:
    """The adapter in the current directory, with the magnitudes that the tests give it too."""
    config = LoraConfig.from_pretrained("adapter")
    config.use_dora, config.inference_mode = True, False
    model = get_peft_model(base, config)
    tensors = load_file("adapter/adapter_model.safetensors")
    for name in [name for name in tensors if name.endswith(".lora_B.weight")]:
        outputs = torch.arange(len(tensors[name]))
        tensors[name.replace("lora_B.weight", "lora_magnitude_vector")] = 0.75 + (outputs + 3) % 7 / 8
    assert not set_peft_model_state_dict(model, tensors).unexpected_keys
    return model


def folded(gradient: Tensor) -> Tensor:
    flat = gradient.flatten().double()
    return nn.functional.pad(flat, (0, -len(flat) % SUMS)).view(-1, SUMS).sum(0).float()


def gradients(base: nn.Module, has_dropout: bool) -> Tensors:
    """The loss and the gradient's norm for batch.json, and the sums of each tensor's gradient, in order of name."""
    model = with_dora(base).train()
    dropouts = []
    if has_dropout:
        for salt, layer in enumerate(module for module in model.modules() if hasattr(module, "lora_dropout")):
            layer.lora_dropout["default"] = SeededDropout(salt)
            dropouts.append(layer.lora_dropout["default"])
    batch: list[Example] = json.loads(Path("batch.json").read_text())
    labels = sum(label != IGNORE for row in batch for label in row["labels"][1:])
    loss = torch.zeros(())
    for number, row in enumerate(batch):
        for dropout in dropouts:
            dropout.row = number
        loss = loss - log_probs(model, row).sum() / labels
    loss.backward()
    grads = [parameter.grad for _, parameter in sorted(trainable(model).items())]
    norm = torch.cat([grad.flatten() for grad in grads]).norm()
    return {"step": torch.stack([loss.detach(), norm]), "sums": torch.stack([folded(grad) for grad in grads])}


def in_nf4(base: nn.Module) -> nn.Module:
    """Gives the layers' matrices the values that bitsandbytes has for them, without double quantization."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in base.named_parameters():
        if name.endswith("_proj.weight"):
            packed = quantize_4bit(weight.data.flatten(), blocksize=64, quant_type="nf4", compress_statistics=False)
            weight.data = dequantize_4bit(*packed).view_as(weight)
    return base


def all_gradients() -> Tensors:
    cases: dict[str, Tensors] = {}
    for name in MODELS:
        with contextlib.chdir(HERE / name):
            cases[f"{name}.plain"] = gradients(load_model(), has_dropout=False)
            cases[f"{name}.dropout"] = gradients(load_model(), has_dropout=True)
            if name == RUN_MODEL:
                cases[f"{name}.nf4"] = gradients(in_nf4(load_model()), has_dropout=True)
    return {f"{case}.{kind}": tensor for case, tensors in cases.items() for kind, tensor in tensors.items()}


def run_llamafactory(changes: Json, output_dir: str) -> list[Json]:
    from llamafactory.train.tuner import run_exp

    steps: list[Json] = []

    class Recorder(hf.TrainerCallback):
        def on_log(self, *_: Any, logs: Json, **__: Any) -> None:
            if "loss" in logs:
                steps.append({key: logs[key] for key in ("loss", "grad_norm", "learning_rate")})

    local = dict(output_dir=output_dir, cache_dir="cache", use_cpu=True, report_to="none")
    run_exp(yaml.safe_load(Path("train.yaml").read_text()) | changes | local, [Recorder()])
    return steps


def write_runs() -> None:
    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(HERE / RUN_MODEL, scratch, dirs_exist_ok=True)
        with contextlib.chdir(scratch):
            for name, changes in RUNS.items():
                runs[name] = {"keys": changes, "steps": run_llamafactory(changes, "dora" if name == "new" else name)}
        config = json.loads(Path(scratch, "dora/adapter_config.json").read_text())
        write_json("adapter/adapter_config.json", config | {"target_modules": sorted(config["target_modules"])})
        shutil.copy(Path(scratch, "dora/adapter_model.safetensors"), "adapter")
    write_json("runs.json", runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path, help="its folder `dora` is replaced")
    with writing_model(parser.parse_args().out_dir / "dora", random.Random(0)):
        save_file(all_gradients(), "gradients.safetensors")
        write_runs()


if __name__ == "__main__":
    main()
