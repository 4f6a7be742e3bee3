"""Save a model of examples/cases at its real widths, cut to its first layers, with random weights in bf16.

transformers builds and saves the model, so the tensors have their published names. The script prints the number of
weights that a token is multiplied by in the forward and in the backward pass, as JSON.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

Json = dict[str, Any]

# The tokenizer knows the words w1 and up, and the end token.
WORDS = 1000
END_TOKEN = "<end>"
WEIGHT_STD = 0.02
# The backward pass stops at the first layer's input, so it leaves these matrices of that layer out.
FIRST_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "in_proj")
MXFP4_BLOCK = 32
# This exponent gives random MXFP4 codes about the size of the other weights.
MXFP4_SCALE = 127 - 7


def cut(config: Json, layers: int, cuts_vocabulary: bool) -> None:
    """Keeps every kind of layer that the model has, and one layer of each tower."""
    text = config.get("text_config", config)
    if cuts_vocabulary:
        defaults = transformers.AutoConfig.for_model(text["model_type"])
        text["vocab_size"] = text.get("vocab_size", defaults.vocab_size) * layers // text["num_hidden_layers"]
    text["num_hidden_layers"] = layers
    text |= {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    config["eos_token_id"] = 0
    if text["model_type"].startswith("gemma"):
        text["layer_types"] = ["sliding_attention", "full_attention"] * (layers // 2)
    elif "layer_types" in text:
        text["layer_types"] = text["layer_types"][:layers]
    if text.get("num_kv_shared_layers"):
        text["num_kv_shared_layers"] = layers // 2
    for tower in (config[key] for key in ["vision_config", "audio_config"] if key in config):
        tower["depth" if "depth" in tower else "num_hidden_layers"] = 1


def random_model(config: Json) -> transformers.PreTrainedModel:
    settings = transformers.AutoConfig.for_model(**config)
    with transformers.initialization.no_init_weights():
        model = getattr(transformers, config["architectures"][0])._from_config(settings, dtype=torch.bfloat16)
    model.tie_weights()
    # The norms keep the values that their modules start with. All else is uninitialized.
    for name, weight in model.named_parameters():
        if name.endswith(("bias", "sinks")):
            weight.data.zero_()
        elif weight.dim() > 1:
            weight.data.normal_(0, WEIGHT_STD)
    if any(".experts." in name for name, _ in model.named_parameters()):
        # Large embeddings keep the tokens unlike each other, so that they spread over all the experts.
        model.get_input_embeddings().weight.data.normal_()
    return model


def with_mxfp4_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replaces gpt-oss's experts with random codes, as its published files store them."""
    stored = {}
    for name, tensor in tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensor.shape
            blocks = (experts, outputs, inputs // MXFP4_BLOCK)
            stored[f"{name}_blocks"] = torch.randint(256, (*blocks, MXFP4_BLOCK // 2), dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.full(blocks, MXFP4_SCALE, dtype=torch.uint8)
        else:
            stored[name] = tensor
    return stored


def multiplied_weights(model: transformers.PreTrainedModel) -> dict[str, int]:
    forward = model.get_output_embeddings().weight.numel()
    skipped = 0
    for name, weight in model.get_decoder().layers.named_parameters():
        if ".experts." in name and weight.dim() == 3:
            forward += weight[0].numel() * model.config.get_text_config().num_experts_per_tok
        elif weight.dim() == 2 and "bias" not in name:
            forward += weight.numel()
            if name.startswith("0.") and any(projection in name for projection in FIRST_PROJECTIONS):
                skipped += weight.numel()
    return {"forward": forward, "backward": forward - skipped}


def save_tokenizer(folder: Path) -> None:
    vocabulary = {END_TOKEN: 0} | {f"w{token}": token for token in range(1, WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=END_TOKEN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_TOKEN).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the whole model's config.json")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--cut-vocabulary", action="store_true", help="so that the head keeps its share of the work")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = json.loads(arguments.config.read_text())
    cut(config, arguments.layers, arguments.cut_vocabulary)
    model = random_model({key: value for key, value in config.items() if key != "quantization_config"})
    tensors = with_mxfp4_experts(model.state_dict()) if "quantization_config" in config else None
    model.save_pretrained(arguments.folder, state_dict=tensors)
    # The published config leaves keys to their defaults, which the one that transformers saves does not.
    (arguments.folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(arguments.folder)
    print(json.dumps(multiplied_weights(model)))


if __name__ == "__main__":
    main()
