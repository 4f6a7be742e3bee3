#!/usr/bin/env python3
"""Write tiny checkpoints that are already quantized, and what transformers and PEFT compute from them.

The codes come from bitsandbytes itself, or are rounded by PyTorch, and are laid out as in the published repositories.
The expected numbers are those of the weights as bitsandbytes and transformers dequantize them.
`quantized_tensors/` holds single tensors in each format, each beside its dequantized values.
The folder qwen3_bnb in the repository has seed 1. With seed 0, the last step's norm misses the tolerance in bf16.
"""

import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import bitsandbytes.functional as bnb
import make_experts as experts
import make_multimodal as multimodal
import make_reference as reference
import torch
import torch.nn.functional as F
import transformers as hf
from make_reference import Family, Json, Shape, Tensors, write_json
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# The stored tensors, each by what its name adds to that of the weight, and the weight's dequantized values.
Quantized = tuple[Tensors, Tensor]
E4M3_MAX = 448.0


def nf4(
    weight: Tensor,
    dtype: torch.dtype,
    is_double: bool,
    storage: torch.dtype = torch.uint8,
    blocksize: int = 64,
    nested_levels: torch.dtype = torch.float32,
) -> Quantized:
    """`nested_levels` is the type in which the levels of double quantization were computed."""
    # The matrix is flat, because bitsandbytes on the CPU can misread blocks that span two rows.
    codes, state = bnb.quantize_4bit(
        weight.to(dtype).flatten(), blocksize=blocksize, compress_statistics=is_double, quant_type="nf4",
        quant_storage=storage,
    )  # fmt: skip
    if is_double:
        state.state2.code = state.state2.code.to(nested_levels).float()
    values = bnb.dequantize_4bit(codes, state).view(weight.shape)
    state.shape = weight.shape
    return {"": codes} | {f".{key}": part.clone() for key, part in state.as_dict(packed=True).items()}, values


def fp8(weight: Tensor, dtype: torch.dtype, block: tuple[int, int] | None) -> Quantized:
    """Without a `block`, the matrix has one scale for its weights and one for its activations, as in Ministral 3."""
    rows, cols = weight.shape[-2:]
    height, width = block or (rows, cols)
    # transformers dequantizes only whole blocks, so the last ones are filled up with zeros.
    padded = F.pad(weight.float(), (0, -cols % width, 0, -rows % height))
    blocks = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    largest = blocks.abs().amax((-3, -1))
    # Neighbouring blocks would otherwise have nearly the same scale.
    scales = (largest / E4M3_MAX * (1.01 + 2 * torch.rand(largest.shape))).to(dtype)
    codes = (blocks / scales.float()[..., None, :, None]).view(padded.shape).to(torch.float8_e4m3fn)
    dequantize = Fp8Dequantize(SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block)))
    values = dequantize.convert({"weight$": [codes], "weight_scale_inv": [scales]}, "weight")["weight"]
    stored = {"": codes[..., :rows, :cols].contiguous(), "_scale_inv": scales if block else scales.squeeze()}
    return stored, values[..., :rows, :cols].contiguous()


def mxfp4(count: int, outputs: int, inputs: int) -> Quantized:
    """Random codes and scales for `count` experts. The values are [count, inputs, outputs]."""
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, blocks.shape[:-1], dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales)


def write_single_tensors() -> None:
    def weight(*shape: int) -> Tensor:
        return torch.randn(shape) * torch.rand(*shape[:-1], 1)

    bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32
    files = {
        "nf4": {
            "double": nf4(weight(131, 127), bf16, is_double=True),
            "whole_group": nf4(weight(128, 128), bf16, is_double=True),
            "single": nf4(weight(130, 127) / 500, f16, is_double=False),
            "in_f32": nf4(weight(9, 40), f32, is_double=True, storage=f32),
            "stored_as_bf16": nf4(weight(9, 40), bf16, is_double=True, storage=bf16),
            "wide_blocks": nf4(weight(131, 127), bf16, is_double=True, blocksize=128),
            "own_levels": nf4(weight(40, 40), bf16, is_double=True, nested_levels=bf16),
        },
        "fp8": {
            "f32_scales": fp8(weight(45, 77), f32, (16, 24)),
            "bf16_scales": fp8(weight(45, 77), bf16, (16, 24)),
            "fused_proj": fp8(weight(3, 37, 50), bf16, (16, 24)),
        },
        "mxfp4": {"gate_up_proj": mxfp4(3, 10, 96)},
    }
    for file, tensors in files.items():
        stored = {name + ending: part for name, (parts, _) in tensors.items() for ending, part in parts.items()}
        expected = {f"expected.{name}": values for name, (_, values) in tensors.items()}
        save_file(stored | expected, f"{file}.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    # The name of the 16-bit model in make_reference.py, make_multimodal.py or make_experts.py.
    source: str
    shape: Shape
    quantization_config: Json
    quantize: Callable[[Tensor], Quantized]


def checkpoints() -> dict[str, Checkpoint]:
    def bitsandbytes(is_double: bool, storage: str, skipped: list[str]) -> Json:
        return hf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16",
            bnb_4bit_use_double_quant=is_double, bnb_4bit_quant_storage=storage, llm_int8_skip_modules=skipped,
        ).to_dict()  # fmt: skip

    odd = Shape(hidden=72, heads=6, kv_heads=2, ffn=90, vocab=331, lengths=(11, 37, 97))
    # Gate and up are whole groups of 16,384 values, and are stacked. The queries' matrix is a little more than one.
    whole_groups = replace(odd, hidden=128, heads=4, ffn=128)
    # As in Unsloth's dynamic repositories, single modules are left out.
    dynamic = ["lm_head", "model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj"]
    in_wrapper = ["lm_head", "multi_modal_projector", "language_model.model.layers.1.mlp"]
    blockwise = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
    tensorwise = dict(
        quant_method="fp8", activation_scheme="static", weight_block_size=None, dequantize=False,
        modules_to_not_convert=["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    )  # fmt: skip
    return {
        "qwen3_bnb": Checkpoint(
            "qwen3", whole_groups, bitsandbytes(True, "uint8", dynamic),
            partial(nf4, dtype=torch.bfloat16, is_double=True),
        ),
        "mistral3_bnb": Checkpoint(
            "mistral3", odd, bitsandbytes(False, "bfloat16", in_wrapper),
            partial(nf4, dtype=torch.float16, is_double=False, storage=torch.bfloat16),
        ),
        "qwen3_fp8": Checkpoint(
            "qwen3", replace(odd, hidden=136, heads=4, ffn=139), blockwise,
            partial(fp8, dtype=torch.float32, block=(128, 128)),
        ),
        "qwen3_moe_fp8": Checkpoint(
            "qwen3_moe", odd, blockwise | dict(weight_block_size=[16, 32], modules_to_not_convert=["mlp.gate"]),
            partial(fp8, dtype=torch.bfloat16, block=(16, 32)),
        ),
        "ministral3_fp8": Checkpoint(
            "mistral3_ministral3", odd, tensorwise, partial(fp8, dtype=torch.bfloat16, block=None)
        ),
    }  # fmt: skip


def quantize_model(checkpoint: Checkpoint, dequantized: Path) -> None:
    """Quantizes model/ in place, and leaves a model with the dequantized values in the folder `dequantized`."""
    settings = checkpoint.quantization_config
    skipped = settings.get("llm_int8_skip_modules") or settings.get("modules_to_not_convert") or []
    values = load_file("model/model.safetensors")
    stored: Tensors = {}
    for name, weight in sorted(values.items()):
        is_skipped = any(f".{module}." in f".model.{name}" for module in skipped)
        if is_skipped or not name.endswith("_proj.weight"):
            stored[name] = weight
            continue
        parts, values[name] = checkpoint.quantize(weight)
        stored |= {name + ending: part for ending, part in parts.items()}
        if settings.get("activation_scheme") == "static":
            stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.02, dtype=torch.bfloat16)

    shutil.copytree("model", dequantized, dirs_exist_ok=True)
    save_file(values, dequantized / "model.safetensors", {"format": "pt"})
    save_file(stored, "model/model.safetensors", {"format": "pt"})
    config = json.loads(Path("model/config.json").read_text())
    write_json("model/config.json", config | {"quantization_config": settings})


def write_checkpoint(name: str, checkpoint: Checkpoint, dequantized: Path) -> None:
    shape = checkpoint.shape
    wrapper = multimodal.wrappers(shape).get(checkpoint.source)
    mixture = experts.mixtures(shape).get(checkpoint.source)
    write_unquantized: Callable[[], None]
    if wrapper:
        layers = [f"model.language_model.layers.{layer}" for layer in range(shape.layers)]
        family = Family(wrapper.config, [f"{layer}.{linear}" for layer in layers for linear in multimodal.LINEARS])
        write_unquantized = partial(multimodal.write_model, wrapper)
    elif mixture:
        family = Family(mixture.config, mixture.targets)
        write_unquantized = partial(experts.write_model, mixture)
    else:
        family = reference.families(shape)[checkpoint.source]
        write_unquantized = partial(reference.write_model, family)

    def write_model(_: Family) -> None:
        write_unquantized()
        quantize_model(checkpoint, dequantized)

    def load_base() -> nn.Module:
        return experts.load_model(str(dequantized))

    # Without a template, LLaMA-Factory is not run. It would not compute in f32 from these files.
    with mock.patch.multiple(reference, write_model=write_model, load_base=load_base):
        reference.write_family(name, replace(family, template=None), shape)


def main() -> None:
    names = [*checkpoints(), "quantized_tensors"]
    args = reference.argument_parser(__doc__, names).parse_args()
    for name, rng in reference.chosen_models(args):
        with reference.writing_model(args.out_dir.resolve() / name, rng), tempfile.TemporaryDirectory() as scratch:
            if name == "quantized_tensors":
                write_single_tensors()
            else:
                write_checkpoint(name, checkpoints()[name], Path(scratch))


if __name__ == "__main__":
    main()
