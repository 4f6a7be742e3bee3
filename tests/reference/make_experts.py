#!/usr/bin/env python3
"""Write tiny mixtures of experts, and what transformers, PEFT and LLaMA-Factory compute from them.

The folders have the same contents as those of make_reference.py, which does the computing.
The models whose names end in `_lora` have LoRA on their routed experts. They need PEFT 0.22.0 and transformers 5.27.1,
since PEFT 0.18.1 stores that LoRA with A and B swapped. So the script is run twice, and writes what its PEFT allows.
"""

import functools
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import make_multimodal as multimodal
import make_reference as reference
import torch
import transformers as hf
from make_reference import Family, Json, Shape, Tensors, draw, write_json
from packaging.version import Version
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor, nn

EXPERTS = 7
TOP_K = 3
# In any pass, a chosen expert's logit must lead those of the others by this much. bf16 moves a logit by far less.
MIN_ROUTER_MARGIN = 0.25
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERT_PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# With a larger scale on down_proj, a few steps of training would overrule the votes that keep the routers decisive.
EXPERT_LORA = dict(
    target_parameters=EXPERT_PARAMETERS, rank_pattern={"gate_up_proj": 5}, alpha_pattern={"down_proj": 1}
)
MXFP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass(frozen=True)
class Mixture:
    config: Json
    targets: list[str]
    publish: Callable[[str, Tensor], Tensors]  # turns a tensor of transformers' model into those of the files
    template: str | None = None  # None: LLaMA-Factory cannot load this model or its adapter


# ------------------------------------------------------- the layouts of files


def is_expert_matrix(name: str) -> bool:
    return name.endswith(tuple(EXPERT_PARAMETERS))


def as_in_memory(name: str, value: Tensor) -> Tensors:
    return {name: value.bfloat16()}


def with_swapped_axes(name: str, value: Tensor) -> Tensors:
    return as_in_memory(name, value.mT.contiguous() if is_expert_matrix(name) else value)


def one_for_each_expert(name: str, value: Tensor) -> Tensors:
    if not is_expert_matrix(name):
        return as_in_memory(name, value)
    module, _, parameter = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else ["down_proj"]
    return {
        f"{module}.{expert}.{part}.weight": matrix.bfloat16()
        for expert in range(len(value))
        for part, matrix in zip(parts, value[expert].chunk(len(parts)), strict=True)
    }


def as_mxfp4(name: str, value: Tensor) -> Tensors:
    """Rounds each block of 32 inputs to a power of two times E2M1 numbers."""
    if not is_expert_matrix(name):
        return as_in_memory(name, value)
    blocks = value.mT.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
    scaled = blocks / exponents.exp2()[..., None]
    codes = (scaled.abs()[..., None] - MXFP4_MAGNITUDES).abs().argmin(-1) + 8 * (scaled < 0)
    packed = codes[..., 0::2] + 16 * codes[..., 1::2]
    return {f"{name}_blocks": packed.byte().contiguous(), f"{name}_scales": (exponents + 127).byte().contiguous()}


# ----------------------------------------------------------------- the models


def mixtures(s: Shape) -> dict[str, Mixture]:
    """Between them, the models have every layout of files."""
    head_dim = s.hidden // s.heads + 6
    text = dict(
        vocab_size=s.vocab, hidden_size=s.hidden, num_hidden_layers=s.layers, num_attention_heads=s.heads,
        num_key_value_heads=s.kv_heads, head_dim=head_dim, hidden_act="silu", attention_dropout=0.0,
        max_position_embeddings=256, rms_norm_eps=1e-3, rope_theta=500.0, num_experts_per_tok=TOP_K,
        bos_token_id=None, eos_token_id=2, pad_token_id=0,
    )  # fmt: skip
    causal = dict(torch_dtype="float32", tie_word_embeddings=False, output_router_logits=False)
    # LLaMA-Factory runs experts through PyTorch's grouped product, whose rows must be multiples of 16 bytes.
    qwen = text | dict(
        intermediate_size=s.ffn, moe_intermediate_size=28, num_experts=EXPERTS, norm_topk_prob=True,
        decoder_sparse_step=1, mlp_only_layers=[], attention_bias=False,
    )  # fmt: skip
    qwen3_moe = qwen | causal | dict(architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe")
    # transformers 5 saves the number of experts under another key.
    saved_again = qwen3_moe | dict(
        num_local_experts=EXPERTS, norm_topk_prob=False, use_sliding_window=True, sliding_window=s.window
    )
    del saved_again["num_experts"]

    yarn = dict(
        rope_type="yarn", factor=8.0, beta_fast=4.0, beta_slow=1.0, truncate=False, original_max_position_embeddings=32
    )
    gpt_oss = text | causal | dict(
        architectures=["GptOssForCausalLM"], model_type="gpt_oss", num_local_experts=EXPERTS, experts_per_token=TOP_K,
        intermediate_size=27, attention_bias=True, sliding_window=s.window, swiglu_limit=7.0, rope_scaling=yarn,
        layer_types=["sliding_attention", "full_attention"],
    )  # fmt: skip
    exact = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    # MXFP4 needs whole blocks of 32 inputs.
    packed = gpt_oss | dict(
        hidden_size=96, intermediate_size=32,
        quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=exact),
    )  # fmt: skip

    qwen3_vl = multimodal.wrappers(s)["qwen3_vl"].config
    mrope = qwen3_vl["text_config"]["rope_scaling"]
    qwen3_vl_moe = qwen3_vl | dict(
        architectures=["Qwen3VLMoeForConditionalGeneration"], model_type="qwen3_vl_moe", tie_word_embeddings=False,
        text_config=qwen | dict(model_type="qwen3_vl_moe_text", rope_scaling=mrope, dtype="float32"),
        vision_config=qwen3_vl["vision_config"] | dict(model_type="qwen3_vl_moe"),
    )  # fmt: skip
    in_text_model = [f"model.language_model.layers.{i}.self_attn.{name}" for i in range(s.layers) for name in ATTENTION]

    linears = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
    return {
        "qwen3_moe": Mixture(qwen3_moe | dict(mlp_only_layers=[0]), linears, one_for_each_expert, "chatml"),
        "qwen3_moe_lora": Mixture(saved_again, ATTENTION, as_in_memory),
        "qwen3_vl_moe": Mixture(qwen3_vl_moe, in_text_model, with_swapped_axes, "chatml"),
        "gpt_oss": Mixture(packed, ATTENTION, as_mxfp4),
        "gpt_oss_lora": Mixture(gpt_oss, ATTENTION, as_in_memory),
    }


def make_routers_decisive(weights: Tensors, experts: int, top_k: int) -> None:
    """Keeps every router far from a tie, where rounding would choose another expert.

    The first `experts` values of a token's embedding vote for `top_k` experts and against the others, and no token
    votes for the last. The blocks change those values only a little, and each router reads them in its own order.
    """
    for name, value in weights.items():
        if name.endswith("embed_tokens.weight"):
            value *= 4
            chosen = torch.rand(len(value), experts - 1).topk(top_k).indices
            value[:, :experts] = torch.full((len(value), experts), -6.0).scatter(1, chosen, 6.0)
        elif name.endswith(("mlp.gate.weight", "mlp.router.weight")):
            value /= 4
            value[:, :experts] = torch.eye(experts)[torch.randperm(experts)]
        elif name.endswith("mlp.experts.down_proj"):
            (value if value.shape[1] > value.shape[2] else value.mT)[:, :experts] /= 4
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            value[:experts] /= 4


def draw_weight(name: str, like: Tensor, is_gpt_oss: bool) -> Tensor:
    if name.endswith("sinks"):
        return (1 + torch.randn(like.shape)).bfloat16().float()
    if not is_expert_matrix(name):
        return draw(name, like)
    if not is_gpt_oss:
        return draw(name, like.flatten(0, 1)).view_as(like)
    # These gains send some gates and some ups past the limit of 7, and leave the output at its usual size.
    gain = 2.5 if name.endswith("gate_up_proj") else 0.125
    return gain * draw(name, like.mT.flatten(0, 1)).view(like.mT.shape).mT.contiguous()


def model_class(config: Json) -> type:
    return hf.AutoModelForImageTextToText if "text_config" in config else hf.AutoModelForCausalLM


def write_model(mixture: Mixture) -> None:
    write_json("model/config.json", mixture.config)
    reference.write_tokenizer()
    if "text_config" in mixture.config:
        for file, settings in multimodal.wrappers(Shape())["qwen3_vl"].processor_files.items():
            write_json(f"model/{file}", settings)
    with torch.random.fork_rng():  # how a library initialises a model must not change our draws
        blank = model_class(mixture.config).from_config(hf.AutoConfig.from_pretrained("model"))
    is_gpt_oss = mixture.config["model_type"] == "gpt_oss"
    weights = {name: draw_weight(name, like, is_gpt_oss) for name, like in sorted(blank.state_dict().items())}
    make_routers_decisive(weights, EXPERTS, TOP_K)
    published: Tensors = {}
    for name, value in weights.items():
        published |= mixture.publish(name, value)
    save_file(published, "model/model.safetensors", {"format": "pt"})


def load_model(folder: str = "model") -> nn.Module:
    """The model in f32. Every tensor in the files must have a place in it, and none may be missing."""
    config = json.loads(Path(folder, "config.json").read_text())
    expand = dict(quantization_config=hf.Mxfp4Config(dequantize=True)) if "quantization_config" in config else {}
    model, loading = model_class(config).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager",
        use_kernels=False, output_loading_info=True, **expand,
    )  # fmt: skip
    assert not any(loading.values()), loading
    return model.float()


def write_reference(name: str, mixture: Mixture, shape: Shape) -> None:
    least_margin = math.inf

    def note_margin(_router: nn.Module, _inputs: tuple[Tensor], outputs: tuple[Tensor, ...]) -> None:
        nonlocal least_margin
        best = outputs[0].topk(TOP_K + 1).values
        least_margin = min(least_margin, (best[:, -2] - best[:, -1]).min().item())

    def load_watched() -> nn.Module:
        model = load_model()
        for module in model.modules():
            if type(module).__name__.endswith("TopKRouter"):
                module.register_forward_hook(note_margin)
        return model

    lora_config = functools.partial(LoraConfig, **(EXPERT_LORA if has_expert_lora(name) else {}))
    # With a multimodal model, LLaMA-Factory averages the means of a step's batches, so each step is one batch.
    train_yaml = reference.TRAIN_YAML
    if "text_config" in mixture.config:
        train_yaml = re.sub(r"(batch_size:) .*", rf"\1 {len(reference.ROWS)}", train_yaml)
        train_yaml = re.sub(r"(accumulation_steps:) .*", r"\1 1", train_yaml)
    with mock.patch.multiple(
        reference, write_model=lambda _: write_model(mixture), load_base=load_watched, LoraConfig=lora_config,
        TRAIN_YAML=train_yaml,
    ):  # fmt: skip
        reference.write_family(name, Family(mixture.config, mixture.targets, mixture.template), shape)
    assert MIN_ROUTER_MARGIN < least_margin < math.inf, f"a router came within {least_margin} of a tie"
    if mixture.config["model_type"] == "gpt_oss":
        check_clamping_matters()


@torch.no_grad()
def check_clamping_matters() -> None:
    """No key of config.json switches off the limit of gpt-oss's activation, so no test of fthost's can."""
    model = load_model()
    batch = json.loads(Path("batch.json").read_text())
    clamped = reference.sft_loss(model, batch)
    for layer in model.model.layers:
        layer.mlp.experts.limit = math.inf
    assert abs(reference.sft_loss(model, batch) - clamped) > 5e-4


def has_expert_lora(name: str) -> bool:
    return name.endswith("_lora")


def main() -> None:
    has_new_peft = Version(version("peft")) >= Version("0.19.1")
    names = [name for name in mixtures(Shape()) if has_expert_lora(name) == has_new_peft]
    args = reference.argument_parser(__doc__, names).parse_args()
    for name, rng in reference.chosen_models(args):
        shape = replace(Shape.odd(rng), layers=2)
        with reference.writing_model(args.out_dir / name, rng):
            write_reference(name, mixtures(shape)[name], shape)


if __name__ == "__main__":
    main()
