"""Write the ids that transformers 5.6.0 gives when tokens are declared outside a tokenizer's vocabulary.

Run it in this folder after make_fixtures.py and make_sentencepiece.py. Each case names a vocabulary, and gives the
small files that go beside it.
"""

import json
import shutil
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

TEXT = "the <plan> coffee</plan> is <act>hot 12345 e\u0301 I'M<|im_end|>\n<|im_start|>a <tool> b<img>c</s>d"
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}


def described(content, **flags):
    return {"content": content, "normalized": False, "special": False, **flags}


def cases():
    """Yields a name, a vocabulary, a model_type, and the files."""
    decoder = {"414": described("<plan>"), "415": described("</plan>", special=True)}
    older = {
        "special_tokens_map.json": {"eos_token": described("<act>"), "additional_special_tokens": ["<tool>"]},
        "added_tokens.json": {"</plan>": 415, "<plan>": 414},
    }
    configs = {
        "decoder": {"added_tokens_decoder": decoder},
        "decoder with a gap": {"added_tokens_decoder": {"500": described("<plan>"), "450": described("<act>")}},
        "stripping": {"added_tokens_decoder": {"414": described("<plan>", lstrip=True, rstrip=True)}},
        "new rules for a known token": {"added_tokens_decoder": {"5": described("<|im_end|>", rstrip=True)}},
        "additional tokens": {"additional_special_tokens": ["<tool>", "<plan>"]},
        "extra tokens": {"extra_special_tokens": ["<tool>", "<plan>"]},
        "extra tokens by role": {"extra_special_tokens": {"image_token": "<img>"}},
        "both kinds of list": {"extra_special_tokens": {}, "additional_special_tokens": ["<act>"]},
        "tokens of the model": {"model_specific_special_tokens": {"image_token": "<img>"}},
        "roles": {"pad_token": "<plan>", "image_token": "<img>", "eos_token": "<act>", "bos_token": "<tool>"},
        "split special tokens": {"split_special_tokens": True, "added_tokens_decoder": decoder},
    }
    for class_name in ["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"]:
        for name, config in configs.items():
            files = {"tokenizer_config.json": {"tokenizer_class": class_name, **config}}
            yield f"{name}, {class_name}", "bytelevel", "llama", files
    yield "older files", "bytelevel", "llama", {"tokenizer_config.json": {**GENERIC, "eos_token": "</s>"}, **older}
    outranking = {**GENERIC, "eos_token": "</s>", "added_tokens_decoder": {"414": described("<img>")}}
    yield "older files beside a decoder", "bytelevel", "llama", {"tokenizer_config.json": outranking, **older}
    for model_type in ["llama", "mistral", "qwen2", "qwen3", "mamba2"]:
        yield f"no class, {model_type}", "bytelevel", model_type, {}
    for class_name in ["GPT2Tokenizer", "Qwen2Tokenizer"]:
        files = {"tokenizer_config.json": {"tokenizer_class": class_name}, **older}
        yield f"vocab.json, {class_name}", "vocab", "llama", files
    yield "vocab.json, no class", "vocab", "qwen2", {"tokenizer_config.json": {"added_tokens_decoder": decoder}}
    for vocabulary in ["sentencepiece", "spm-bpe"]:
        for name in ["decoder with a gap", "stripping", "additional tokens", "roles"]:
            files = {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", **configs[name]}}
            yield f"{name}, {vocabulary}", vocabulary, "llama", files


def write_vocabulary(name, folder):
    if name == "vocab":
        model = json.loads(Path("bytelevel/tokenizer.json").read_text())["model"]
        (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
        (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"]))
    else:
        shutil.copy(Path(name) / ("tokenizer.model" if name == "spm-bpe" else "tokenizer.json"), folder)


def main():
    with open("tokenizers.jsonl", "w") as out:
        print(json.dumps({"text": TEXT}), file=out)
        for name, vocabulary, model_type, files in cases():
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                write_vocabulary(vocabulary, folder)
                texts = {file: json.dumps(keys) for file, keys in files.items()}
                for file, text in {"config.json": json.dumps({"model_type": model_type}), **texts}.items():
                    (folder / file).write_text(text)
                tokenizer = AutoTokenizer.from_pretrained(folder)
            case = {"name": name, "vocabulary": vocabulary, "model_type": model_type, "files": texts}
            ids = tokenizer.encode(TEXT, add_special_tokens=False)
            expected = {"ids": ids, "bos": tokenizer.bos_token_id, "eos": tokenizer.eos_token_id}
            print(json.dumps({**case, "expected": expected}, separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
