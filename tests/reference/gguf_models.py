"""The tiny models that check_gguf.py makes for itself, each within what llama.cpp can compute.

Their weights follow from a formula that tests/e2e/gguf has too, so that gguf.jsonl needs to hold only their shapes.
"""

import json
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from make_reference import SPECIAL, TOKENS, Json, Shape, families
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_PATTERN

REFERENCES = Path(__file__).resolve().parent
# Every pre-tokenizer splits some part of this text in its own way.
TEXT = (
    "Don't camelCase HTTPServer's 1234567 naïve cafés; we'LL see/\n\n\tनमस्ते दुनिया 你好 🦦!\n"
    "def otter(x):\n        return x  # 3.14159\nSome sleep in the water."
)
WORD = r"[^\r\n\p{L}\p{N}]?"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_PATTERN = rf"{CONTRACTION}|{WORD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
GPT_4O_PATTERN = (
    rf"{WORD}{UPPER}*{LOWER}+{CONTRACTION}?|{WORD}{UPPER}+{LOWER}*{CONTRACTION}?|"
    rf"\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)


class Weight(NamedTuple):
    """A tensor whose values lie evenly within `spread` of `center`."""

    shape: list[int]
    center: float
    spread: float


def configs() -> dict[str, Json]:
    """Most widths are multiples of 32 alone, and some of 256, so that `q4_k_m` has each of its types."""
    older = {name: family.config for name, family in families(Shape(hidden=96, ffn=64)).items()}
    usual = dict(
        vocab_size=TOKENS, hidden_size=96, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=16, max_position_embeddings=256, rms_norm_eps=1e-3, pad_token_id=0,
        eos_token_id=2, bos_token_id=None, torch_dtype="float32",
    )  # fmt: skip
    sliding, full = "sliding_attention", "full_attention"
    gemma3 = usual | dict(
        model_type="gemma3_text", num_hidden_layers=4, sliding_window=9, sliding_window_pattern=3,
        query_pre_attn_scalar=24, rope_theta=700.0, rope_local_base_freq=90.0, final_logit_softcapping=4.0,
        rope_scaling=dict(rope_type="linear", factor=8.0),
    )  # fmt: skip
    gemma4_rope = {
        full: dict(rope_type="proportional", rope_theta=700.0, partial_rotary_factor=0.25),
        sliding: dict(rope_type="default", rope_theta=90.0),
    }
    gemma4 = usual | dict(
        model_type="gemma4_text", num_hidden_layers=4, layer_types=[sliding, full] * 2, sliding_window=9,
        global_head_dim=32, rope_parameters=gemma4_rope, final_logit_softcapping=4.0, num_kv_shared_layers=2,
        use_double_wide_mlp=True, hidden_size_per_layer_input=8, vocab_size_per_layer_input=TOKENS,
    )  # fmt: skip
    gemma4_moe = gemma4 | dict(
        num_hidden_layers=2, layer_types=[sliding, full], num_kv_shared_layers=0, use_double_wide_mlp=False,
        hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1, enable_moe_block=True,
        num_experts=5, top_k_experts=3, moe_intermediate_size=32,
    )  # fmt: skip
    qwen3_5 = usual | dict(
        model_type="qwen3_5_text", num_hidden_layers=3, layer_types=["linear_attention"] * 2 + [full], head_dim=32,
        linear_conv_kernel_dim=4, linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2,
        linear_num_value_heads=6, tie_word_embeddings=True,
        rope_parameters=dict(rope_type="default", rope_theta=700.0, partial_rotary_factor=0.5, mrope_section=[3, 3, 2]),
    )  # fmt: skip
    experts = dict(num_experts=5, num_experts_per_tok=3, moe_intermediate_size=32, tie_word_embeddings=False)
    qwen3_5_moe = qwen3_5 | experts | dict(model_type="qwen3_5_moe_text", shared_expert_intermediate_size=64)
    qwen3_moe = usual | experts | dict(
        model_type="qwen3_moe", num_experts=8, head_dim=64, norm_topk_prob=True, rope_theta=700.0
    )  # fmt: skip
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, truncate=False)
    gpt_oss = usual | dict(
        model_type="gpt_oss", num_local_experts=5, num_experts_per_tok=3, layer_types=[sliding, full],
        sliding_window=9, rope_theta=700.0, rope_scaling=yarn, tie_word_embeddings=False,
    )  # fmt: skip
    lfm2 = usual | dict(
        model_type="lfm2", num_hidden_layers=3, layer_types=["conv", full, "conv"], conv_L_cache=3, norm_eps=1e-3,
        intermediate_size=90, block_multiple_of=32, rope_theta=700.0,
    )  # fmt: skip
    del lfm2["head_dim"], lfm2["rms_norm_eps"]
    deep = dict(num_hidden_layers=80, hidden_size=32, num_attention_heads=2, num_key_value_heads=1)
    return {
        "llama": older["llama3"] | dict(hidden_size=256, num_attention_heads=8, intermediate_size=256),
        "llama_biases": older["llama"] | dict(attention_bias=True, mlp_bias=True, intermediate_size=40),
        "llama_80_layers": older["llama"] | deep,
        "ministral3": older["ministral3"],
        # The context in llama.cpp is below this one, so it takes longrope's short factors.
        "phi3": older["phi4_mini"] | dict(original_max_position_embeddings=512, max_position_embeddings=2048),
        "qwen2": older["qwen2"] | dict(rope_scaling=dict(type="linear", factor=2.0)),
        "qwen3": older["qwen3_yarn"],
        "qwen3_moe": qwen3_moe,
        "qwen3_5": qwen3_5,
        "qwen3_5_moe": qwen3_5_moe,
        "gemma3": gemma3,
        "gemma3_62_layers": gemma3 | dict(num_hidden_layers=62, hidden_size=32),
        "gemma4": gemma4,
        "gemma4_moe": gemma4_moe,
        "gpt_oss": gpt_oss,
        "gpt_oss_mxfp4": gpt_oss | dict(quantization_config=dict(quant_method="mxfp4")),
        "lfm2": lfm2,
    }


def published_shapes(config: Json) -> dict[str, list[int]]:
    """The tensors that a published checkpoint with this config has."""
    settings = json.loads(json.dumps({key: value for key, value in config.items() if key != "quantization_config"}))
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**settings))
    shapes = {}
    for name, tensor in sorted(model.state_dict().items()):
        module, _, parameter = name.rpartition(".")
        is_expert_matrix = module.endswith("experts") and parameter in ("gate_up_proj", "down_proj")
        if is_expert_matrix and config["model_type"] == "qwen3_moe":
            experts, rows, cols = tensor.shape
            parts = ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else ["down_proj"]
            for expert in range(experts):
                shapes |= {f"{module}.{expert}.{part}.weight": [rows // len(parts), cols] for part in parts}
        elif is_expert_matrix and "quantization_config" in config:
            experts, inputs, outputs = tensor.shape
            shapes[f"{name}_blocks"] = [experts, outputs, inputs // 32, 16]
            shapes[f"{name}_scales"] = [experts, outputs, inputs // 32]
        elif name != "lm_head.weight" or not model.config.tie_word_embeddings:
            shapes[name] = list(tensor.shape)
    return shapes


def is_deep(config: Json) -> bool:
    """llama.cpp treats some numbers of layers specially. The models that show this are too long to be recorded."""
    return config["num_hidden_layers"] > 10


def weight(name: str, shape: list[int], config: Json) -> Weight:
    """Gives a tensor values that are exact in f16, and large enough to influence the logits."""
    if name.endswith("_blocks"):
        return Weight(shape, 128, 128)
    if name.endswith("_scales"):
        return Weight(shape, 122, 1)
    if name.endswith(("bias", "A_log", "sinks")):
        return Weight(shape, 0, 0.5)
    # Small norms keep a deep model from amplifying its rounding errors, and so Gemma 4, whose scores are not scaled.
    is_small = "layernorm" in name if is_deep(config) else config["model_type"] == "gemma4_text" and "q_norm" in name
    if is_small:
        return Weight(shape, -0.75 if config["model_type"] == "gemma3_text" else 0.25, 0.125)
    if len(shape) == 1:
        return Weight(shape, 0.75, 0.25)
    return Weight(shape, 0, 2.0 ** round(math.log2(2 / math.sqrt(shape[-1]))))


def noise(count: int, seed: int) -> Any:
    """Multiples of 1/128, from -1 up to 1."""
    mixed = (np.arange(count, dtype=np.uint32) + np.uint32(seed << 20)) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
    return (mixed >> 24) / 128 - 1


def write_model(folder: Path, config: Json) -> dict[str, Weight]:
    """Writes a model that has the tokenizer of the reference `llama`."""
    shutil.copytree(REFERENCES / "llama/model", folder)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: weight(name, shape, config) for name, shape in sorted(published_shapes(config).items())}
    tensors = {}
    for seed, (name, (shape, center, spread)) in enumerate(weights.items(), start=1):
        values = center + spread * noise(math.prod(shape), seed)
        tensors[name] = values.reshape(shape).astype(np.uint8 if name.endswith(("_blocks", "_scales")) else np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return weights


def byte_level_tokenizer(pattern: str, ignore_merges: bool = False) -> Tokenizer:
    """Its merges are learnt without the pattern, so a text that is split elsewhere gets other tokens."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = to_bytes
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT[start : start + 3] for start in range(len(TEXT))], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    return tokenizer


def gemma_tokenizer() -> Tokenizer:
    """Gemma's pipeline around a small SentencePiece vocabulary."""
    tokenizer = Tokenizer.from_file(str(REFERENCES.parent / "templates/sentencepiece/tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def tokenizers() -> dict[str, Tokenizer]:
    return {
        "gemma": gemma_tokenizer(),
        "gpt_oss": byte_level_tokenizer(GPT_4O_PATTERN, ignore_merges=True),
        "phi4_mini": byte_level_tokenizer(GPT_4O_PATTERN),
        "lfm2": byte_level_tokenizer(LLAMA3_PATTERN),
        "qwen3_5": byte_level_tokenizer(QWEN35_PATTERN),
    }
