"""Write two tiny tokenizers, and the ids and labels that LLaMA-Factory 0.9.5 gives with them.

Run it in this folder, in an environment that has LLaMA-Factory. The rows are model-written.
"""

import copy
import json
from pathlib import Path
from unittest import mock

from llamafactory.data import get_template_and_fix_tokenizer
from llamafactory.data.converter import AlpacaDatasetConverter
from llamafactory.data.parser import DatasetAttr
from llamafactory.data.processor import SupervisedDatasetProcessor
from llamafactory.data.template import TEMPLATES as REGISTERED
from llamafactory.hparams import DataArguments
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

TEMPLATES = "alpaca chatglm3 chatml default empty llama2 llama3 mistral qwen qwen3_nothink smollm2".split()
SETTINGS = [
    {"cutoff_len": 512},
    {"cutoff_len": 40, "default_system": ""},
    {"cutoff_len": 64, "default_system": "Be brief.", "mask_history": True},
    {"cutoff_len": 21, "train_on_prompt": True},
]
SPECIAL = (
    "<unk> <s> </s> <|endoftext|> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> "
    "<|eom_id|> <|end_of_text|> [gMASK] sop <|system|> <|user|> <|assistant|> <|observation|>"
).split()
ROWS = [
    {"instruction": "Translate.", "input": "The coffee is hot.", "output": "Le café est chaud.\n\n1. 你好"},
    {"instruction": "", "input": " Count the boats.", "output": " ".join(["the boat is in the bay"] * 4)},
    {
        "instruction": "And the third?",
        "input": "",
        "output": "Blue.",
        "system": "You name the colours.",
        "history": [["Name a colour.", "Green."], ["Name the next.", "Red, </s> the best."]],
    },
]
CORPUS = [json.dumps(row, ensure_ascii=False) for row in ROWS] + ["a\n\n\nuser assistant system [INST] ee eeee "] * 3


def write_tokenizer(name, tokenizer, settings):
    Path(name).mkdir(exist_ok=True)
    tokenizer.save(f"{name}/tokenizer.json", pretty=False)
    Path(name, "tokenizer_config.json").write_text(json.dumps(settings) + "\n")


def write_bytelevel():
    """Like SmolLM2's, whose class in transformers drops the split at digits."""
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=420, special_tokens=SPECIAL, initial_alphabet=byte_level.alphabet())
    tokenizer.train_from_iterator(CORPUS, trainer)
    write_tokenizer("bytelevel", tokenizer, {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"})


def write_sentencepiece():
    """Like Llama 2's, whose class in transformers replaces the normalizer."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=150, limit_alphabet=40))
    learnt = json.loads(tokenizer.to_str())["model"]
    names = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + list(learnt["vocab"])
    merges = [tuple(pair) for pair in learnt["merges"]]
    vocab = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(SPECIAL)
    eos = {"__type": "AddedToken", "content": "</s>", "normalized": False, "special": True}
    write_tokenizer(
        "sentencepiece", tokenizer, {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": eos}
    )


def examples(name, settings):
    tokenizer, arguments = AutoTokenizer.from_pretrained(name), DataArguments(**settings)
    # LLaMA-Factory would let default_system leak from one case into the next.
    with mock.patch.dict(REGISTERED, copy.deepcopy({arguments.template: REGISTERED[arguments.template]})):
        template = get_template_and_fix_tokenizer(tokenizer, arguments)
    convert = AlpacaDatasetConverter(DatasetAttr("file", "rows", history="history", system="system"), arguments)
    rows = [convert({"history": None, "system": None} | row) for row in ROWS]
    processor = SupervisedDatasetProcessor(template, tokenizer, None, arguments)
    found = processor.preprocess_dataset({key: [row[key] for row in rows] for key in rows[0]})
    return [
        {"input_ids": ids, "labels": labels} for ids, labels in zip(found["input_ids"], found["labels"], strict=True)
    ]


def main():
    write_bytelevel()
    write_sentencepiece()
    Path("rows.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS))
    columns = {
        "prompt": "instruction",
        "query": "input",
        "response": "output",
        "history": "history",
        "system": "system",
    }
    catalog = {"rows": {"file_name": "rows.jsonl", "columns": columns}, "many": {"file_name": "many.jsonl"}}
    Path("dataset_info.json").write_text(json.dumps(catalog) + "\n")
    with open("expected.jsonl", "w") as out:
        for name in ["bytelevel", "sentencepiece"]:
            for settings in [{"template": template} | more for template in TEMPLATES for more in SETTINGS]:
                if settings["template"] != "chatglm3" or "train_on_prompt" not in settings:
                    case = {"tokenizer": name, "settings": settings, "examples": examples(name, settings)}
                    print(json.dumps(case, separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
