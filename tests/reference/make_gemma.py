#!/usr/bin/env python3
"""Write tiny Gemma models, and what transformers, PEFT and LLaMA-Factory compute from them on text.

The folders have the same contents as those of make_reference.py, which does the computing. Each adapter has the
modules that LLaMA-Factory picks for `lora_target: all`.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import make_multimodal as multimodal
import make_reference as reference
import torch
import transformers as hf
from make_experts import MIN_ROUTER_MARGIN
from make_reference import Family, Json, Shape, Tensors, write_json
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRouter

SHAPE = Shape(hidden=44, heads=4, kv_heads=2, ffn=51, vocab=331, lengths=(13, 41, 101), window=9)
HEAD_DIM = 14
GLOBAL_HEAD_DIM = 22
SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Gemma:
    config: Json
    names: dict[str, str] = field(default_factory=dict)  # see make_multimodal.published_name

    @property
    def is_multimodal(self) -> bool:
        return "text_config" in self.config

    @property
    def text_config(self) -> Json:
        return self.config.get("text_config", self.config)

    @property
    def is_gemma3(self) -> bool:
        return self.config["model_type"].startswith("gemma3")

    @property
    def auto_class(self) -> Any:
        return hf.AutoModelForImageTextToText if self.is_multimodal else hf.AutoModelForCausalLM


def gemmas() -> dict[str, Gemma]:
    sizes = dict(
        vocab_size=SHAPE.vocab, hidden_size=SHAPE.hidden, intermediate_size=SHAPE.ffn, head_dim=HEAD_DIM,
        num_attention_heads=SHAPE.heads, num_key_value_heads=SHAPE.kv_heads, sliding_window=SHAPE.window,
    )  # fmt: skip
    text = sizes | dict(
        hidden_activation="gelu_pytorch_tanh", attention_bias=False, attention_dropout=0.0, rms_norm_eps=1e-2,
        max_position_embeddings=256, bos_token_id=None, eos_token_id=2, pad_token_id=0,
    )  # fmt: skip

    def top(architecture: str, model_type: str) -> Json:
        return dict(architectures=[architecture], model_type=model_type, torch_dtype="float32")

    linear_rope = dict(rope_type="linear", factor=8.0)
    gemma3_text = top("Gemma3ForCausalLM", "gemma3_text") | text | dict(
        num_hidden_layers=3, sliding_window_pattern=2, query_pre_attn_scalar=23, rope_theta=500.0,
        rope_local_base_freq=70.0, rope_scaling=linear_rope, final_logit_softcapping=3.0, attn_logit_softcapping=None,
    )  # fmt: skip
    # Like the published configs, this one leaves the pattern of windows, RoPE's bases and epsilon to the defaults.
    gemma3 = top("Gemma3ForConditionalGeneration", "gemma3") | dict(
        eos_token_id=[2], image_token_index=reference.TOKENS, mm_tokens_per_image=4,
        text_config=sizes | dict(
            model_type="gemma3_text", num_hidden_layers=6, query_pre_attn_scalar=19, rope_scaling=linear_rope
        ),
        vision_config=dict(
            model_type="siglip_vision_model", hidden_size=8, intermediate_size=11, num_hidden_layers=1,
            num_attention_heads=2, image_size=8, patch_size=2, vision_use_head=False,
        ),
    )  # fmt: skip
    gemma3_names = {"model.vision_tower.": "vision_tower.vision_model."}
    gemma3_names |= {name: older for name, older in multimodal.NESTED_NAMES.items() if name not in gemma3_names}

    def gemma4_layers(layer_types: list[str], **changes: Any) -> Json:
        rope = {
            SLIDING: dict(rope_type="default", rope_theta=70.0),
            FULL: dict(rope_type="proportional", partial_rotary_factor=0.4, rope_theta=500.0),
        }
        return text | dict(
            model_type="gemma4_text", layer_types=layer_types, num_hidden_layers=len(layer_types), rope_parameters=rope,
            global_head_dim=GLOBAL_HEAD_DIM, hidden_size_per_layer_input=13, vocab_size_per_layer_input=SHAPE.vocab,
            final_logit_softcapping=8.0, tie_word_embeddings=True,
        ) | changes  # fmt: skip

    keys_as_values = dict(attention_k_eq_v=True, num_global_key_value_heads=1)
    # Layer 0 shares nothing, layer 1 serves two later layers, and layer 2 serves one.
    gemma4_text = top("Gemma4ForCausalLM", "gemma4_text") | gemma4_layers(
        [SLIDING, SLIDING, FULL] * 2, num_kv_shared_layers=3, **keys_as_values
    )
    # The ids for images, video and audio keep their defaults, past the vocabulary, since transformers pads them out.
    gemma4_wrapper = top("Gemma4ForConditionalGeneration", "gemma4") | dict(
        tie_word_embeddings=True, audio_config=None,
        vision_config=dict(
            model_type="gemma4_vision", hidden_size=8, intermediate_size=11, num_hidden_layers=1, head_dim=4,
            num_attention_heads=2, num_key_value_heads=2, patch_size=2, position_embedding_size=9,
            use_clipped_linears=True,
        ),
    )  # fmt: skip
    gemma4 = gemma4_wrapper | dict(
        text_config=gemma4_layers([SLIDING, FULL] * 2, num_kv_shared_layers=2, use_double_wide_mlp=True),
        audio_config=dict(
            model_type="gemma4_audio", hidden_size=8, num_hidden_layers=1, num_attention_heads=2,
            subsampling_conv_channels=[8, 4], output_proj_dims=6, use_clipped_linears=True,
        ),
    )  # fmt: skip
    gemma4_moe = gemma4_wrapper | dict(
        text_config=gemma4_layers(
            [SLIDING, FULL], hidden_size_per_layer_input=0, use_bidirectional_attention="vision", **keys_as_values,
            enable_moe_block=True, num_experts=5, top_k_experts=3, moe_intermediate_size=20,
        )
    )  # fmt: skip
    return {
        "gemma3_text": Gemma(gemma3_text),
        "gemma3": Gemma(gemma3, gemma3_names),
        "gemma4_text": Gemma(gemma4_text),
        "gemma4": Gemma(gemma4),
        "gemma4_moe": Gemma(gemma4_moe),
    }


def draw(gemma: Gemma, name: str, like: Tensor) -> Tensor:
    """Works like make_reference.draw, and keeps the activations of Gemma's layers at a moderate size."""
    if like.ndim == 0:  # the bounds of the towers' clipped linear layers
        return torch.randn(())
    if like.ndim == 3 and ".experts." in name:
        return torch.stack([reference.draw(name, expert) for expert in like])
    value = reference.draw(name, like)
    if re.search(r"post_\w+norm\.weight", name):
        value = (0.2 if "per_layer" in name else 0.6) * value
    elif name.endswith("q_norm.weight") and not gemma.is_gemma3:  # Gemma 4 does not scale its scores
        value = 0.18 * value
    elif name.endswith("layer_scalar"):
        value = 0.5 + value / 3
    elif name.endswith("embed_tokens.weight"):
        value = 0.6 * value
    elif name.endswith("router.scale"):  # this offsets the router's 1/√hidden
        value = 8 + 4 * value
    elif name.endswith("model.norm.weight"):  # with only positive weights, a tied head would repeat its input
        value = 1.5 * value * torch.randn(like.shape).sign()
    is_offset = gemma.is_gemma3 and name.endswith("norm.weight") and "vision_tower" not in name
    return value - 1 if is_offset else value


def make_routers_decisive(weights: Tensors, experts: int, top_k: int) -> None:
    """Keeps every router far from a tie, where rounding would choose another expert.

    The first `experts` values of a token's embedding vote for `top_k` experts and against the others. The norms after
    the blocks change those values only a little, and each router reads them in its own order.
    """
    for name, value in weights.items():
        if name.endswith("embed_tokens.weight"):
            chosen = torch.rand(len(value), experts).topk(top_k).indices
            value[:, :experts] = torch.full((len(value), experts), -0.75).scatter(1, chosen, 0.75)
        elif name.endswith("router.proj.weight"):
            value /= 2
            value[:, :experts] = torch.eye(experts)[torch.randperm(experts)]
        elif re.search(r"language_model\.(norm|.*post_\w+norm)\.weight", name):
            value[:experts] /= 8


def with_margin_check(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a router's `forward` insist that each chosen expert leads the others clearly."""

    def checked(router: Gemma4TextRouter, hidden_states: Tensor) -> Any:
        probabilities, weights, chosen = forward(router, hidden_states)
        best = probabilities.topk(chosen.shape[-1] + 1).values.log()
        margin = (best[:, -2] - best[:, -1]).min().item()
        assert margin > MIN_ROUTER_MARGIN, f"a router's margin is only {margin}; try another seed"
        return probabilities, weights, chosen

    return checked


def unused_tensors(gemma: Gemma) -> Tensors:
    """Blanks for the tensors that Google's files hold in the layers that reuse keys and values."""
    config = gemma.text_config
    layers = config["num_hidden_layers"]
    blanks = {}
    for layer in range(layers - config.get("num_kv_shared_layers", 0), layers):
        head_dim = HEAD_DIM if config["layer_types"][layer] == SLIDING else GLOBAL_HEAD_DIM
        attention = f"model.language_model.layers.{layer}.self_attn"
        blanks[f"{attention}.k_norm.weight"] = torch.empty(head_dim)
        for projection in ("k_proj", "v_proj"):
            blanks[f"{attention}.{projection}.weight"] = torch.empty(SHAPE.kv_heads * head_dim, SHAPE.hidden)
    return blanks


def blank_model(gemma: Gemma) -> nn.Module:
    with torch.random.fork_rng():  # how a library initialises a model must not change our draws
        return gemma.auto_class.from_config(hf.AutoConfig.for_model(**copy.deepcopy(gemma.config)))


def write_model(gemma: Gemma) -> None:
    write_json("model/config.json", gemma.config)
    reference.write_tokenizer()
    tensors = blank_model(gemma).state_dict() | (unused_tensors(gemma) if gemma.is_multimodal else {})
    del tensors["lm_head.weight"]
    weights = {
        multimodal.published_name(name, gemma.names): draw(gemma, name, like).bfloat16()
        for name, like in sorted(tensors.items())
    }
    if gemma.text_config.get("enable_moe_block"):
        make_routers_decisive(weights, gemma.text_config["num_experts"], gemma.text_config["top_k_experts"])
    save_file(weights, "model/model.safetensors", {"format": "pt"})


def all_targets(gemma: Gemma) -> list[str]:
    """The adapter's `target_modules` under LLaMA-Factory's `lora_target: all`."""
    from llamafactory.model.model_utils.misc import find_all_linear_modules
    from llamafactory.model.model_utils.visual import patch_target_modules

    model = blank_model(gemma)
    defaults = SimpleNamespace(freeze_vision_tower=True, freeze_multi_modal_projector=True, freeze_language_model=False)
    return sorted(patch_target_modules(model, defaults, find_all_linear_modules(model, freeze_vision_tower=True)))


def write_reference(name: str, gemma: Gemma) -> None:
    # With a multimodal model, LLaMA-Factory averages the means of a step's batches, so each step is one batch.
    train_yaml = re.sub(r"(batch_size:) .*", rf"\1 {len(reference.ROWS)}", reference.TRAIN_YAML)
    train_yaml = re.sub(r"(accumulation_steps:) .*", r"\1 1", train_yaml)
    if gemma.text_config.get("num_kv_shared_layers"):
        train_yaml += "# LLaMA-Factory's gradient checkpointing spoils the gradients of shared keys and values.\n"
        train_yaml += "disable_gradient_checkpointing: true\n"
    load_base = multimodal.load_whole_model if gemma.is_multimodal else reference.load_base
    with (
        mock.patch.multiple(
            reference, write_model=lambda _: write_model(gemma), load_base=load_base, TRAIN_YAML=train_yaml
        ),
        mock.patch.object(Gemma4TextRouter, "forward", with_margin_check(Gemma4TextRouter.forward)),
    ):
        reference.write_family(name, Family(gemma.config, all_targets(gemma)), SHAPE)


def main() -> None:
    names = list(gemmas())
    args = reference.argument_parser(__doc__, names).parse_args()
    for name, rng in reference.chosen_models(args):
        with reference.writing_model(args.out_dir / name, rng):
            write_reference(name, gemmas()[name])


if __name__ == "__main__":
    main()
