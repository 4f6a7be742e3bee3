#!/usr/bin/env python3
"""Write tiny multimodal models, and what transformers, PEFT and LLaMA-Factory compute from them on text.

Each has a real vision tower and a processor, and its files are laid out as the published models' are.
The folders have the same contents as those of make_reference.py, which does the computing.
The two Mistral 3 folders in the repository have seed 1. With seed 0, PyTorch's own bf16 misses the tolerances.
"""

import re
from dataclasses import dataclass
from unittest import mock

import make_reference as reference
import torch
import transformers as hf
from make_reference import CHATML, Family, Json, Shape, draw, write_json
from safetensors.torch import save_file
from torch import nn

# The start of each name in transformers, and what the published files have in its place.
CURRENT_NAMES: dict[str, str] = {}
FLAT_NAMES = {"model.language_model.": "model.", "model.visual.": "visual."}
NESTED_NAMES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.vision_tower.": "vision_tower.",
    "model.multi_modal_projector.": "multi_modal_projector.",
}
LINEARS = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


@dataclass(frozen=True)
class Wrapper:
    config: Json
    names: dict[str, str]
    stores_head: bool
    processor_files: dict[str, Json]


def wrappers(s: Shape) -> dict[str, Wrapper]:
    """The towers of Qwen2.5-VL and Mistral 3 have layers with the same short names as those of the text."""
    head_dim = s.hidden // s.heads
    # These ids are in the model's vocabulary and past the tokenizer's.
    image, video, start = range(reference.TOKENS, reference.TOKENS + 3)
    text = dict(
        vocab_size=s.vocab, hidden_size=s.hidden, intermediate_size=s.ffn, num_hidden_layers=s.layers,
        num_attention_heads=s.heads, num_key_value_heads=s.kv_heads, hidden_act="silu", attention_dropout=0.0,
        max_position_embeddings=256, rms_norm_eps=1e-3, bos_token_id=None, eos_token_id=2, pad_token_id=0,
    )  # fmt: skip

    def wrapper(name: str, model_type: str) -> Json:
        return dict(architectures=[f"{name}ForConditionalGeneration"], model_type=model_type, torch_dtype="float32")

    def mrope_section(size: int) -> list[int]:
        return [size // 2 - 2 * (size // 6), size // 6, size // 6]

    def qwen_processor(name: str) -> dict[str, Json]:
        settings = dict(
            processor_class=f"{name}Processor", image_processor_type="Qwen2VLImageProcessor", patch_size=2,
            temporal_patch_size=2, merge_size=2, min_pixels=16, max_pixels=256,
        )  # fmt: skip
        return {"preprocessor_config.json": settings, "chat_template.json": {"chat_template": CHATML}}

    qwen_ids = dict(image_token_id=image, video_token_id=video, vision_start_token_id=start, vision_end_token_id=start)
    qwen_vision = dict(depth=1, num_heads=2, patch_size=2, temporal_patch_size=2, spatial_merge_size=2)
    qwen2_text = text | dict(
        rope_theta=500.0, rope_scaling=dict(type="mrope", mrope_section=mrope_section(head_dim)),
        sliding_window=s.window, max_window_layers=1,
    )  # fmt: skip
    qwen2_vl = wrapper("Qwen2VL", "qwen2_vl") | qwen_ids | qwen2_text | dict(
        use_sliding_window=False, tie_word_embeddings=True,
        vision_config=qwen_vision | dict(embed_dim=8, mlp_ratio=2, hidden_size=s.hidden),
    )  # fmt: skip
    qwen2_5_vl = wrapper("Qwen2_5_VL", "qwen2_5_vl") | qwen_ids | qwen2_text | dict(
        use_sliding_window=True, tie_word_embeddings=False,
        vision_config=qwen_vision | dict(
            hidden_size=8, intermediate_size=11, out_hidden_size=s.hidden, window_size=8, fullatt_block_indexes=[0]
        ),
    )  # fmt: skip
    qwen3_vl = wrapper("Qwen3VL", "qwen3_vl") | qwen_ids | dict(
        tie_word_embeddings=True,
        text_config=text | dict(
            model_type="qwen3_vl_text", head_dim=head_dim + 6, attention_bias=False, rope_theta=500.0,
            rope_scaling=dict(rope_type="default", mrope_interleaved=True, mrope_section=mrope_section(head_dim + 6)),
            tie_word_embeddings=True, dtype="float32",
        ),
        vision_config=qwen_vision | dict(
            model_type="qwen3_vl", hidden_size=8, intermediate_size=11, out_hidden_size=s.hidden,
            num_position_embeddings=9, deepstack_visual_indexes=[0],
        ),
    )  # fmt: skip
    qwen3_video = dict(processor_class="Qwen3VLProcessor", video_processor_type="Qwen3VLVideoProcessor", patch_size=2)
    qwen3_processor = qwen_processor("Qwen3VL") | {"video_preprocessor_config.json": qwen3_video}

    # Like the published ones, these wrappers have no tie_word_embeddings, so the files decide.
    mistral3 = wrapper("Mistral3", "mistral3") | dict(
        image_token_index=image, spatial_merge_size=2,
        vision_config=dict(
            model_type="pixtral", hidden_size=8, intermediate_size=11, num_hidden_layers=1, num_attention_heads=2,
            head_dim=4, image_size=16, patch_size=2,
        ),
    )  # fmt: skip
    mistral = text | dict(model_type="mistral", head_dim=head_dim + 2, rope_theta=500.0, sliding_window=None)
    ministral3 = text | dict(
        model_type="ministral3", head_dim=head_dim + 2, sliding_window=None, tie_word_embeddings=True,
        max_position_embeddings=16 * 19,
        rope_parameters=dict(
            rope_type="yarn", type="yarn", rope_theta=500.0, factor=16.0, original_max_position_embeddings=19,
            beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1,
        ),
    )  # fmt: skip
    pixtral = dict(processor_class="PixtralProcessor", patch_size=2, spatial_merge_size=2)
    pixtral_images = dict(image_processor_type="PixtralImageProcessor", patch_size=2, size=dict(longest_edge=16))
    older_pixtral = {"processor_config.json": pixtral, "preprocessor_config.json": pixtral_images}
    newer_pixtral = {"processor_config.json": pixtral | dict(image_processor=pixtral_images)}
    return {
        "qwen2_vl": Wrapper(qwen2_vl, FLAT_NAMES, False, qwen_processor("Qwen2VL")),
        "qwen2_5_vl": Wrapper(qwen2_5_vl, FLAT_NAMES, True, qwen_processor("Qwen2_5_VL")),
        "qwen3_vl": Wrapper(qwen3_vl, CURRENT_NAMES, False, qwen3_processor),
        "mistral3": Wrapper(mistral3 | dict(text_config=mistral), NESTED_NAMES, True, older_pixtral),
        "mistral3_ministral3": Wrapper(mistral3 | dict(text_config=ministral3), NESTED_NAMES, False, newer_pixtral),
    }


def published_name(name: str, names: dict[str, str]) -> str:
    for current, published in names.items():
        if name.startswith(current):
            return published + name.removeprefix(current)
    return name


def write_model(wrapper: Wrapper) -> None:
    write_json("model/config.json", wrapper.config)
    reference.write_tokenizer()
    for file, settings in wrapper.processor_files.items():
        write_json(f"model/{file}", settings)
    with torch.random.fork_rng():  # how a library initialises a model must not change our draws
        blank = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained("model"))
    tensors = dict(sorted(blank.state_dict().items()))
    if not wrapper.stores_head:
        del tensors["lm_head.weight"]
    weights = {published_name(name, wrapper.names): draw(name, like).bfloat16() for name, like in tensors.items()}
    save_file(weights, "model/model.safetensors", {"format": "pt"})


def load_whole_model(folder: str = "model") -> nn.Module:
    """The model with its towers. Every tensor in the files must have a place in it, and none may be missing."""
    model, loading = hf.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model


def write_reference(name: str, wrapper: Wrapper, shape: Shape) -> None:
    targets = [f"model.language_model.layers.{layer}.{linear}" for layer in range(shape.layers) for linear in LINEARS]
    # With a multimodal model, LLaMA-Factory averages the means of a step's batches, so each step is one batch.
    train_yaml = re.sub(r"(batch_size:) .*", rf"\1 {len(reference.ROWS)}", reference.TRAIN_YAML)
    train_yaml = re.sub(r"(accumulation_steps:) .*", r"\1 1", train_yaml)
    with mock.patch.multiple(
        reference, write_model=lambda _: write_model(wrapper), load_base=load_whole_model, TRAIN_YAML=train_yaml
    ):
        reference.write_family(name, Family(wrapper.config, targets), shape)


def main() -> None:
    names = list(wrappers(Shape()))
    args = reference.argument_parser(__doc__, names).parse_args()
    for name, rng in reference.chosen_models(args):
        shape = Shape.odd(rng)
        with reference.writing_model(args.out_dir / name, rng):
            write_reference(name, wrappers(shape)[name], shape)


if __name__ == "__main__":
    main()
