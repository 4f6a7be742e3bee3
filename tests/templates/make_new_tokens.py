"""Write the ids that transformers 5.6.0 gives once tokens are added to each tokenizer of make_tokenizers.py.

Run it in this folder. The tokens are added as LLaMA-Factory adds those of add_tokens and add_special_tokens.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from make_tokenizers import cases, write_vocabulary
from transformers import AutoTokenizer

# Among these are a token that is named twice, some that a vocabulary has, and some that a case declares.
TOKENS = ["otter", "<plan>", "e", "otter", "two words"]
SPECIAL_TOKENS = ["<|done|>", "<|im_end|>", "<img>"]
TEXT = "otter an otter,otters <|done|> a<|done|>two words <plan><img> he<|im_end|>"


def tokenizer_folders() -> Iterator[tuple[str, Path]]:
    """Yields the name of each case, and a temporary folder with its tokenizer."""
    for name, vocabulary, model_type, files in cases():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_vocabulary(vocabulary, folder)
            for file, keys in {"config.json": {"model_type": model_type}, **files}.items():
                (folder / file).write_text(json.dumps(keys))
            yield name, folder


def with_new_tokens(folder: Path) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(TOKENS, special_tokens=False)
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    return tokenizer


def main() -> None:
    with open("new_tokens.jsonl", "w") as out:
        print(json.dumps({"text": TEXT, "tokens": TOKENS, "special_tokens": SPECIAL_TOKENS}), file=out)
        for name, folder in tokenizer_folders():
            tokenizer = with_new_tokens(folder)
            expected = {
                "new_ids": tokenizer.convert_tokens_to_ids(TOKENS + SPECIAL_TOKENS),
                "count": len(tokenizer),
                "ids": tokenizer.encode(TEXT, add_special_tokens=False),
            }
            print(json.dumps({"name": name, "expected": expected}, separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
