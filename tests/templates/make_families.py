"""Write the ids and labels that LLaMA-Factory 0.9.5 gives under the templates of Phi, Gemma, Qwen-VL and later models.

Run it in this folder after make_fixtures.py, in an environment that has LLaMA-Factory. The rows are model-written.

The first line of families.jsonl describes the tokenizers: each is one of this folder's, with more keys in its config.
The second line holds the datasets. Each later line is a case, with its examples, or else with "refused": true.
"""

import copy
import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from llamafactory.data import get_template_and_fix_tokenizer
from llamafactory.data.converter import SharegptDatasetConverter
from llamafactory.data.parser import DatasetAttr
from llamafactory.data.processor import PretrainDatasetProcessor, SupervisedDatasetProcessor
from llamafactory.data.template import TEMPLATES as REGISTERED
from llamafactory.data.template import ReasoningTemplate
from llamafactory.hparams import DataArguments
from make_fixtures import SPECIAL
from transformers import AutoTokenizer

TEMPLATES = (
    "gemma gemma2 gemma3 gemma4 gemma4n gpt_oss lfm2 ministral3 mistral_small phi phi4 phi4_mini phi_small qwen2_vl "
    "qwen3_5 qwen3_5_nothink qwen3_6 qwen3_vl qwen3_vl_nothink"
).split()
MARKERS = (
    '<eos> <start_of_turn> <end_of_turn> <|turn> <turn|> <|think|> <|channel> <channel|> <|tool> <tool|> <|"|> '
    "<|tool_call> <tool_call|> <|start|> <|message|> <|channel|> <|end|> <|im_sep|> <|tool|> <|/tool|> [INST] [/INST] "
    "<|tool_call_start|> <|tool_call_end|> <think> </think>"
).split()

PORT = {"type": "string", "description": "Marée"}
TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"port": PORT}}}
# These tools and calls reach each branch of the formats, and spell numbers as Python would not.
PROPERTIES = {
    "port": {"type": ["string", "null"], "description": 'As in "Le Havre"'},
    "days": {"type": "array", "items": {"type": "integer"}, "description": ""},
    "depth": {"maximum": 2.5},
}
AWKWARD_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "Marée",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["port", "days"]},
            "response": {"type": "object", "description": "Times"},
        },
    },
    {"name": "time", "parameters": {"properties": {}, "required": []}, "response": {"type": "string"}},
]
# LLaMA-Factory's default format fails on this tool, which has no wrapper and no properties.
FLAT_TOOL = {"type": "function", "name": "wind", "parameters": {}}
AWKWARD_CALLS = (
    '[{"name": "tide", "arguments": {"port": "Le \\"Havre\\"\\n\\u00e9", "days": [1, 2.50, 1e-5, 1E3, "a", []], '
    '"Zone": {"b": null, "a": {"on": true}}, "depth": 10.0, "off": false}}, {"name": "time", "arguments": {}}]'
)


def with_markers(folder, strips, **keys):
    """Describes a tokenizer. `strips` gives the sides on which a token takes in white space, as some of Phi's do."""
    ids = json.loads(Path(folder, "tokenizer.json").read_text())["model"]["vocab"]
    tokens = {}
    for text in SPECIAL + MARKERS:
        token_id = ids.setdefault(text, len(ids))
        tokens[str(token_id)] = {"content": text, "special": True, "normalized": False} | strips.get(text, {})
    changes = {"added_tokens_decoder": tokens, "bos_token": "<s>", "eos_token": "</s>"} | keys
    return {"folder": folder, "changes": changes}


RIGHT = {"rstrip": True}
BOTH = {"lstrip": True, "rstrip": True}
PHI3_STRIPS = {"<|system|>": RIGHT, "<|user|>": RIGHT, "<|assistant|>": RIGHT, "<|end|>": RIGHT}
PHI4_STRIPS = {"<|im_start|>": BOTH, "<|im_sep|>": BOTH, "<|im_end|>": BOTH}
TOKENIZERS = {
    "plain": with_markers("bytelevel", {}),
    "spaced": with_markers("sentencepiece", {}),
    "phi3": with_markers("sentencepiece", PHI3_STRIPS),
    "phi3 legacy": with_markers("sentencepiece", PHI3_STRIPS, legacy=True),
    "phi4": with_markers("bytelevel", PHI4_STRIPS, eos_token="<|im_end|>"),
    "phi4 with another eos": with_markers("bytelevel", PHI4_STRIPS),
}


def row(*said, tools=""):
    return {"conversations": [{"from": role, "value": text} for role, text in said], "tools": tools}


def datasets():
    """Returns the rows of each dataset. A template's own tags around reasoning and calls give it two datasets."""
    call = json.dumps({"name": "tide", "arguments": {"port": "Brest"}})
    result = [("observation", "6:10"), ("gpt", "Soon.")]
    found = {
        "chats": [
            row(("human", "Le café? "), ("gpt", "\nHot. ")),
            row(("system", "Be brief."), ("human", "Count."), ("gpt", "One."), ("human", "More."), ("gpt", "Two.")),
        ],
        "tools": [row(("human", "Tide?"), ("function_call", call), *result, tools=json.dumps([TIDE]))],
        "awkward tools": [
            row(
                ("system", "Be brief."),
                ("human", "Tide?"),
                ("function_call", AWKWARD_CALLS),
                *result,
                tools=json.dumps(AWKWARD_TOOLS),
            )
        ],
        "flat tool": [row(("human", "Wind?"), ("gpt", "No."), tools=json.dumps([FLAT_TOOL]))],
        "tagged call": [
            row(("human", "Tide?"), ("function_call", f"Wait.<|tool_call_start|>{call}<|tool_call_end|>"), *result)
        ],
        "image": [row(("human", "<image>What?"), ("gpt", "A boat."))],
        "video": [row(("human", "What?"), ("gpt", "A <video>."))],
        "audio": [row(("human", "Tide?"), ("function_call", call.replace("Brest", "<audio>")), *result)],
        "placeholder in system": [row(("system", "<image>"), ("human", "What?"), ("gpt", "A boat."))],
        "documents": [{"text": "The boat is in the bay. "}],
    }
    for name in ["gemma4", "gpt_oss", "qwen3_5"]:
        thought = "Hm.".join(REGISTERED[name].thought_words)
        found[f"reasoning of {name}"] = [
            row(("human", "Hot?"), ("gpt", thought + "Yes."), ("human", "Why?"), ("gpt", "Sun.")),
            row(("human", "Tide?"), ("function_call", thought + call), ("observation", "6"), ("gpt", thought + "6.")),
        ]
    return found


def cases():
    """Yields a tokenizer, a dataset and settings."""
    for name in TEMPLATES:
        template = {"template": name}
        yield "plain", "chats", template
        yield "spaced", "chats", template | {"cutoff_len": 48, "mask_history": True, "default_system": "Say."}
        yield "plain", "tools", template
        yield "plain", "documents", template | {"stage": "pt", "packing": False}
        yield "plain", "image", template | {"default_system": ""}
        if isinstance(REGISTERED[name], ReasoningTemplate):
            family = {"gemma4": "gemma4", "gemma4n": "gemma4", "gpt_oss": "gpt_oss"}.get(name, "qwen3_5")
            yield "plain", f"reasoning of {family}", template | {"default_system": ""}
    for name in ["gemma4", "gpt_oss", "qwen3_5"]:
        for more in [
            {"enable_thinking": False},
            {"enable_thinking": None},
            {"mask_history": True},
            {"mask_history": True, "preserve_thinking": True},
        ]:
            yield "plain", f"reasoning of {name}", {"template": name, "default_system": ""} | more
    for name in ["gemma4", "gpt_oss", "qwen3_5_nothink"]:
        yield "plain", "reasoning of qwen3_5", {"template": name, "default_system": "", "max_samples": 1}
    for name in ["gemma4", "lfm2", "phi", "qwen3_5"]:
        yield "plain", "awkward tools", {"template": name}
    for name in ["gemma4", "lfm2", "ministral3"]:
        yield "plain", "flat tool", {"template": name}
    yield "plain", "tagged call", {"template": "lfm2"}
    for dataset in ["video", "audio", "placeholder in system"]:
        yield "plain", dataset, {"template": "qwen3_vl_nothink"}
    for name in ["gemma2", "gpt_oss", "phi"]:
        yield "plain", "chats", {"template": name, "train_on_prompt": True}
    for tokenizer in [name for name in TOKENIZERS if name.startswith("phi")]:
        name = "phi" if tokenizer.startswith("phi3") else "phi4"
        yield tokenizer, "chats", {"template": name}
        yield tokenizer, "documents", {"template": name, "stage": "pt", "packing": False}
    yield "phi3", "chats", {"template": "phi4_mini"}


def load_tokenizer(name):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(TOKENIZERS[name]["folder"], f"{scratch}/model"))
        config = folder / "tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | TOKENIZERS[name]["changes"]))
        return AutoTokenizer.from_pretrained(folder)


def processor_without_media():
    """A multimodal template insists on a processor, although rows of text use none of these values."""
    part = SimpleNamespace(merge_size=2)
    tokens = "boi_token eoi_token boa_token eoa_token image_token video_token audio_token full_image_sequence".split()
    parts = {"image_processor": part, "video_processor": part, "feature_extractor": part}
    return SimpleNamespace(**parts, **dict.fromkeys(tokens, "?"))


def outcome(tokenizer_name, rows, settings):
    tokenizer = load_tokenizer(tokenizer_name)
    arguments = DataArguments(**{key: value for key, value in settings.items() if key != "stage"})
    # LLaMA-Factory would let default_system leak from one case into the next.
    with mock.patch.dict(REGISTERED, copy.deepcopy({arguments.template: REGISTERED[arguments.template]})):
        template = get_template_and_fix_tokenizer(tokenizer, arguments)
    if settings.get("stage") == "pt":
        columns = {"_prompt": [[{"content": row["text"]}] for row in rows]}
        found = PretrainDatasetProcessor(template, tokenizer, None, arguments).preprocess_dataset(columns)
        return {"examples": [{"input_ids": ids, "labels": ids} for ids in found["input_ids"]]}

    entry = DatasetAttr("file", "rows", formatting="sharegpt", messages="conversations", tools="tools")
    rows = [SharegptDatasetConverter(entry, arguments)(row) for row in rows[: arguments.max_samples]]
    processor = SupervisedDatasetProcessor(template, tokenizer, processor_without_media(), arguments)
    found = processor.preprocess_dataset({key: [row[key] for row in rows] for key in rows[0]})
    pairs = zip(found["input_ids"], found["labels"], strict=True)
    return {
        "examples": [{"input_ids": ids, "labels": labels} for ids, labels in pairs],
        "stop_ids": sorted(template.get_stop_token_ids(tokenizer)),
        "eos": tokenizer.eos_token_id,
    }


def main():
    rows = datasets()
    with open("families.jsonl", "w") as out:
        print(json.dumps(TOKENIZERS), json.dumps(rows), sep="\n", file=out)
        for tokenizer, dataset, settings in cases():
            try:
                found = outcome(tokenizer, rows[dataset], settings)
            except ValueError as error:
                if "does not match the number of" not in str(error) and "train_on_prompt" not in str(error):
                    raise
                found = {"refused": True}
            case = {"tokenizer": tokenizer, "dataset": dataset, "settings": settings} | found
            print(json.dumps(case, separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
