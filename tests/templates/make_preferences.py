"""Write datasets of pairs and of feedback, and a summary of the rows that LLaMA-Factory 0.9.5 makes of them.

The rows under a model's own template are those of transformers' `apply_chat_template`. A sequence is summarised by its
length, the number of its masked tokens, which all come first, and the CRC-32 of its ids.

Run it in this folder after make_fixtures.py, in an environment that has LLaMA-Factory. The rows are model-written.
"""

import copy
import json
import shutil
import struct
import tempfile
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import pyarrow.feather
from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
from llamafactory.data.template import TEMPLATES as REGISTERED
from llamafactory.hparams import get_train_args
from transformers import AutoTokenizer

Json = dict[str, Any]
FOLDER = Path("preferences")
THOUGHT = "<think>\nThe bay is small.\n</think>\n\n"
# Each has a system text, the messages of a prompt, a chosen reply and a rejected one.
PAIRS = [
    ("", ["Is the coffee hot?"], "Yes.", "The coffee is not hot, and it never was."),
    ("You name the colours.", ["Name a colour.", "Green.", "Name the next."], "Red, the best.", "Blue."),
    ("", ["Count the boats in the bay. " * 5], "\nTwo boats.", "No."),
    ("", ["Where is the boat?"], "the boat is in the bay " * 6, "Le café est chaud. 你好 " * 3),
    ("", ["And the third?", THOUGHT + "One.", "Why?"], THOUGHT + "It is the bay.", "Green."),
    ("", ["Translate."], "Le café.", THOUGHT + "A boat."),
    ("", ["Name the boat."], "Bay.", "\nCoffee."),
]
TEMPLATES = "alpaca chatglm3 chatml default empty llama2 llama3 mistral qwen qwen3 qwen3_nothink smollm2".split()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def messages(system: str, prompt: list[str]) -> list[Json]:
    turns = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(prompt)]
    return ([{"role": "system", "content": system}] if system else []) + turns


def reply(text: str) -> Json:
    return {"role": "assistant", "content": text}


def write_files() -> None:
    """Write the same rows in LLaMA-Factory's two formats, and in TRL's as each kind of file."""
    rows: dict[str, list[Json]] = {}
    for index, (system, prompt, chosen, rejected) in enumerate(PAIRS):
        history = list(zip(prompt[:-1:2], prompt[1::2], strict=True))
        alpaca = {"system": system, "history": history, "ask": prompt[-1]}
        asked = messages(system, prompt)
        label = index % 3 != 1
        judged = chosen if label else rejected
        for name, row in {
            "alpaca_pairs": alpaca | {"good": chosen, "bad": rejected},
            "alpaca_feedback": alpaca | {"said": judged, "liked": label},
            "sharegpt_pairs": {"chat": asked, "good": reply(chosen), "bad": reply(rejected)},
            "sharegpt_feedback": {"chat": [*asked, reply(judged)], "liked": label},
            "trl_pairs": {"prompt": asked, "chosen": [reply(chosen)], "rejected": [reply(rejected)]},
            "trl_feedback": {"prompt": asked, "completion": [reply(judged)], "label": label},
        }.items():
            rows.setdefault(name, []).append(row)
    rows["trl_ids"] = [{"input_ids": [0, 30, 31, 32], "attention_mask": [0, 1, 1, 1], "labels": [-100, -100, 31, 32]}]

    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for name, table in rows.items():
        (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table))
        if name.startswith("trl"):
            dataset = datasets.Dataset.from_list(table)
            dataset.to_parquet(FOLDER / f"{name}.parquet")
            pyarrow.feather.write_feather(dataset.data.table, FOLDER / f"{name}.arrow")
    datasets.Dataset.from_list(rows["trl_ids"]).to_csv(FOLDER / "trl_ids.csv")

    in_alpaca = {"prompt": "ask", "system": "system", "history": "history"}
    tags = {"role_tag": "role", "content_tag": "content"} | {f"{r}_tag": r for r in ["user", "assistant", "system"]}
    sharegpt = {"formatting": "sharegpt", "tags": tags}
    sides = {"chosen": "good", "rejected": "bad"}
    entries: dict[str, Json] = {
        "alpaca_pairs": {"ranking": True, "columns": in_alpaca | sides},
        "alpaca_feedback": {"columns": in_alpaca | {"response": "said", "kto_tag": "liked"}},
        "sharegpt_pairs": sharegpt | {"ranking": True, "columns": {"messages": "chat"} | sides},
        "sharegpt_feedback": sharegpt | {"columns": {"messages": "chat", "kto_tag": "liked"}},
    }
    catalog = {name: {"file_name": f"{name}.jsonl"} | entry for name, entry in entries.items()}
    catalog |= {f"few_{kind}": catalog[f"alpaca_{kind}"] | {"num_samples": 3} for kind in ["pairs", "feedback"]}
    (FOLDER / "dataset_info.json").write_text(json.dumps(catalog) + "\n")


def summary(ids: list[int], labels: list[int]) -> list[int]:
    masked = labels.count(-100)
    assert labels[masked:] == ids[masked:]
    return [len(ids), masked, zlib.crc32(struct.pack(f"<{len(ids)}I", *ids))]


def group(row: Json) -> list[Any]:
    if "kto_tags" in row:
        kind, prefixes = "Desirable" if row["kto_tags"] else "Undesirable", ["", "kl_"]
    else:
        kind, prefixes = "Pair", ["chosen_", "rejected_"]
    return [kind, *(summary(row[f"{prefix}input_ids"], row[f"{prefix}labels"]) for prefix in prefixes)]


def named(tokenizer_name: str, settings: Json) -> list[list[Any]]:
    """Return the training rows, and then the rows of each evaluation dataset."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(REGISTERED, copy.deepcopy(REGISTERED)):
        local = {"model_name_or_path": tokenizer_name, "output_dir": scratch, "cache_dir": scratch, "use_cpu": True}
        model, data, training, _, _ = get_train_args({"dataset_dir": str(FOLDER), "do_train": True} | local | settings)
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
        template = get_template_and_fix_tokenizer(tokenizer, data)
        found = get_dataset(template, model, data, training, "kto" if settings["stage"] == "kto" else "rm", tokenizer)
        evaluated = found.get("eval_dataset") or []
        splits = [found["train_dataset"], *(evaluated.values() if isinstance(evaluated, dict) else [evaluated])]
        return [[group(row) for row in split] for split in splits]


def own(source: str) -> list[list[Any]]:
    """Return the length and the CRC-32 of both sides of each pair that has no reasoning."""
    tokenizer = AutoTokenizer.from_pretrained("bytelevel")
    pairs = []
    for system, prompt, *sides in PAIRS[:4]:
        chats = [[*messages(system, prompt), reply(side)] for side in sides]
        tokenized = [tokenizer.apply_chat_template(chat, chat_template=source)["input_ids"] for chat in chats]
        pairs.append([summary(ids, ids)[::2] for ids in tokenized])
    return pairs


def cases() -> list[tuple[str, Json]]:
    found = []
    for stage, kind in [("dpo", "pairs"), ("kto", "feedback")]:
        alpaca = {"stage": stage, "dataset": f"alpaca_{kind}"}
        sharegpt = {"stage": stage, "dataset": f"sharegpt_{kind}"}
        for template in TEMPLATES:
            found.append(("bytelevel", alpaca | {"template": template}))
            found.append(("sentencepiece", sharegpt | {"template": template, "cutoff_len": 48}))
        mixed = {"dataset": f"sharegpt_{kind},few_{kind}"}
        evaluated = {"eval_dataset": f"few_{kind},alpaca_{kind}"}
        for more in [
            {"template": "qwen3", "enable_thinking": False},
            {"template": "qwen3", "enable_thinking": None},
            {"template": "qwen3", "preserve_thinking": True},
            {"val_size": 2, "seed": 3},
            {"max_samples": 4, "default_system": "Be brief."},
            {"preprocessing_batch_size": 3, "preprocessing_num_workers": 2},
            mixed | evaluated | {"mix_strategy": "interleave_under"},
            mixed | evaluated | {"mix_strategy": "interleave_over", "eval_on_each_dataset": True},
            mixed | {"mix_strategy": "interleave_under", "interleave_probs": "0.7,0.3", "seed": 5},
            mixed | {"mix_strategy": "interleave_over", "interleave_probs": "0.6,0.4", "val_size": 0.25},
        ]:
            found.append(("bytelevel", sharegpt | {"template": "chatml"} | more))
    return found


def main() -> None:
    write_files()
    with open("preferences.jsonl", "w") as out:
        for tokenizer, settings in cases():
            case = {"tokenizer": tokenizer, "settings": settings, "splits": named(tokenizer, settings)}
            print(json.dumps(case, separators=(",", ":")), file=out)
        for source in [CHATML, Path("own/thinking.jinja").read_text()]:
            print(json.dumps({"chat_template": source, "pairs": own(source)}, separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
