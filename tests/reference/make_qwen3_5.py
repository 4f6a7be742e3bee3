#!/usr/bin/env python3
"""Write tiny models of Qwen3.5, and what transformers, PEFT and LLaMA-Factory compute from them on text.

The folders have the same contents as those of make_reference.py, which does the computing. As in the published files,
`A_log` and the norm inside gated DeltaNet are f32, and the multimodal models carry a module for multi-token prediction.
The default seed is 2. With seed 0, PyTorch's own bf16 misses the tolerance of a step's norm.
"""

import re
from dataclasses import dataclass
from unittest import mock

import make_experts as experts
import make_multimodal as multimodal
import make_reference as reference
import torch
import transformers as hf
from make_reference import Family, Json, Shape, Tensors, write_json
from safetensors.torch import save_file
from torch import Tensor

LINEAR, FULL = "linear_attention", "full_attention"
MIXER_LINEARS = {
    LINEAR: [f"linear_attn.{name}" for name in ("out_proj", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")],
    FULL: [f"self_attn.{name}_proj" for name in "qkvo"],
}
MLP_LINEARS = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
SHARED_EXPERT_LINEARS = [f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")] + [
    "mlp.shared_expert_gate"
]
STORED_IN_F32 = ("linear_attn.A_log", "linear_attn.norm.weight")
# The longest row reaches into a third chunk of the scan, and no row begins at a chunk's start.
SHAPE = Shape(hidden=56, heads=4, kv_heads=2, ffn=75, layers=2, vocab=331, lengths=(11, 41, 131))


@dataclass(frozen=True)
class Model:
    config: Json
    feed_forward_linears: list[str]

    @property
    def is_multimodal(self) -> bool:
        return "text_config" in self.config

    @property
    def text_config(self) -> Json:
        return self.config.get("text_config", self.config)

    def targets(self) -> list[str]:
        """The modules that `lora_target: all` takes."""
        layers = "model.language_model.layers" if self.is_multimodal else "model.layers"
        return [
            f"{layers}.{layer}.{linear}"
            for layer, kind in enumerate(self.text_config["layer_types"])
            for linear in MIXER_LINEARS[kind] + self.feed_forward_linears
        ]


def models(s: Shape) -> dict[str, Model]:
    rope = dict(
        rope_type="default", rope_theta=50.0, partial_rotary_factor=0.25, mrope_interleaved=True,
        mrope_section=[1, 1, 1],
    )  # fmt: skip
    text = dict(
        vocab_size=s.vocab, hidden_size=s.hidden, num_hidden_layers=2, layer_types=[LINEAR, FULL],
        full_attention_interval=2, num_attention_heads=s.heads, num_key_value_heads=s.kv_heads, head_dim=24,
        attention_bias=False, attention_dropout=0.0, attn_output_gate=True, linear_conv_kernel_dim=4,
        linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=14, linear_value_head_dim=10,
        hidden_act="silu", rms_norm_eps=1e-3, rope_parameters=rope, max_position_embeddings=256, mlp_only_layers=[],
        mamba_ssm_dtype="float32", mtp_num_hidden_layers=1, eos_token_id=2, pad_token_id=0, dtype="float32",
    )  # fmt: skip
    dense = text | dict(model_type="qwen3_5_text", intermediate_size=s.ffn)
    moe = text | dict(
        model_type="qwen3_5_moe_text", num_experts=experts.EXPERTS, num_experts_per_tok=experts.TOP_K,
        moe_intermediate_size=24, shared_expert_intermediate_size=27, linear_num_value_heads=4,
    )  # fmt: skip
    # This one has gated DeltaNet after attention, one value head for each key head, biases, and YaRN.
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)
    text_only = dense | dict(
        architectures=["Qwen3_5ForCausalLM"], layer_types=[FULL, LINEAR], attention_bias=True,
        linear_conv_kernel_dim=3, linear_num_key_heads=3, linear_num_value_heads=3, linear_key_head_dim=21,
        linear_value_head_dim=26, rope_parameters=rope | yarn, output_gate_type="swish", tie_word_embeddings=False,
    )  # fmt: skip

    def wrapped(name: str, model_type: str, text_config: Json, is_tied: bool) -> Json:
        qwen3_vl = multimodal.wrappers(s)["qwen3_vl"].config
        return qwen3_vl | dict(
            architectures=[f"{name}ForConditionalGeneration"], model_type=model_type, tie_word_embeddings=is_tied,
            text_config=text_config | dict(tie_word_embeddings=is_tied),
            vision_config=qwen3_vl["vision_config"] | dict(model_type=model_type, deepstack_visual_indexes=[]),
        )  # fmt: skip

    return {
        "qwen3_5": Model(wrapped("Qwen3_5", "qwen3_5", dense, is_tied=True), MLP_LINEARS),
        "qwen3_5_text": Model(text_only, MLP_LINEARS),
        "qwen3_5_moe": Model(wrapped("Qwen3_5Moe", "qwen3_5_moe", moe, is_tied=False), SHARED_EXPERT_LINEARS),
    }


def draw(name: str, like: Tensor) -> Tensor:
    """A random tensor in the type that the published files have for it."""
    if name.endswith(STORED_IN_F32):
        return reference.draw(name, like) + 1e-3 * torch.rand(like.shape)  # bf16 cannot hold these values
    if name.endswith("norm.weight") and "visual" not in name:
        return (reference.draw(name, like) - 1).bfloat16()  # the norm adds the one again
    return experts.draw_weight(name, like, is_gpt_oss=False).bfloat16()


def prediction_module(hidden: int) -> Tensors:
    """Two of the tensors for multi-token prediction, which transformers does not load."""
    shapes = {"mtp.fc.weight": (hidden, 2 * hidden), "mtp.layers.0.self_attn.q_norm.weight": (24,)}
    return {name: draw(name, torch.empty(shape)) for name, shape in shapes.items()}


def write_model(model: Model) -> None:
    write_json("model/config.json", model.config)
    reference.write_tokenizer()
    auto_model = hf.AutoModelForImageTextToText if model.is_multimodal else hf.AutoModelForCausalLM
    with torch.random.fork_rng():  # how a library initialises a model must not change our draws
        blank = auto_model.from_config(hf.AutoConfig.from_pretrained("model"))
    weights = {name: draw(name, like) for name, like in sorted(blank.state_dict().items())}
    if "num_experts" in model.text_config:
        experts.make_routers_decisive(weights, experts.EXPERTS, experts.TOP_K)
        weights["model.language_model.layers.0.linear_attn.out_proj.weight"][: experts.EXPERTS] /= 4
    if model.config["tie_word_embeddings"]:
        del weights["lm_head.weight"]
    if model.is_multimodal:
        weights |= prediction_module(SHAPE.hidden)
        for file, settings in multimodal.wrappers(SHAPE)["qwen3_vl"].processor_files.items():
            write_json(f"model/{file}", settings)
    save_file(weights, "model/model.safetensors", {"format": "pt"})


def write_reference(name: str, model: Model) -> None:
    # With a multimodal model, LLaMA-Factory averages the means of a step's batches, so each step is one batch.
    train_yaml = re.sub(r"(batch_size:) .*", rf"\1 {len(reference.ROWS)}", reference.TRAIN_YAML)
    train_yaml = re.sub(r"(accumulation_steps:) .*", r"\1 1", train_yaml)
    load_base = multimodal.load_whole_model if model.is_multimodal else reference.load_base
    with mock.patch.multiple(
        reference, write_model=lambda _: write_model(model), load_base=load_base, TRAIN_YAML=train_yaml
    ):
        reference.write_family(name, Family(model.config, model.targets()), SHAPE)


def main() -> None:
    names = list(models(SHAPE))
    args = reference.argument_parser(__doc__, names, default_seed=2).parse_args()
    for name, rng in reference.chosen_models(args):
        with reference.writing_model(args.out_dir / name, rng):
            write_reference(name, models(SHAPE)[name])


if __name__ == "__main__":
    main()
