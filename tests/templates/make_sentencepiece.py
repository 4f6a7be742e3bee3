"""Train two tiny SentencePiece models, and write the ids that the `sentencepiece` package gives with them.

Run it in this folder. The corpus is drawn from model-written words.
"""

import json
import random
from pathlib import Path

import sentencepiece as spm

WORDS = (
    "the a coffee otter otters sleep sleeping water is are hot green Blue lighthouse keeper philosophy sop "
    "banana bandana aaaa 42 2048 3.14 café naïve 你好 世界 灯塔 模型 , . ? ! <b> </b> def return ( ) :"
).split()
STRAYS = [
    "\n",
    "\n\n",
    "\t",
    "  ",
    "     ",
    "😀",
    "ﬁ",
    "Ａ１",
    "\u3000",
    "Ω",
    "</s>",
    "<|user|>",
    "<0x41>",
    "▁",
    "\r\n",
]
SHARED = dict(byte_fallback=True, minloglevel=2, hard_vocab_limit=False, user_defined_symbols=["<b>", "</b>"])
MODELS = {
    # As ChatGLM3's and Llama's were trained.
    "spm-bpe": dict(
        model_type="bpe", vocab_size=420, normalization_rule_name="identity", remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True, split_digits=True,
    ),
    "spm-unigram": dict(model_type="unigram", vocab_size=360, normalization_rule_tsv="rules.tsv"),
}  # fmt: skip


def text(rng, pieces):
    return "".join(rng.choice(pieces) + rng.choice(["", " ", " "]) for _ in range(rng.randint(1, 14)))


def main():
    rng = random.Random(0)
    corpus = [text(rng, WORDS + ["    "]) for _ in range(2000)]
    texts = ["", " ", "\n"] + [text(rng, WORDS + STRAYS) for _ in range(60)]
    # A few of NFKC's rules: all of them would make the file 240 kB.
    Path("rules.tsv").write_text("9\t20\nA\t20\n3000\t20\n2581\t20\nFB01\t66 69\nFF21\t41\nFF11\t31\n")
    for name, settings in MODELS.items():
        Path(name).mkdir(exist_ok=True)
        with open(f"{name}/tokenizer.model", "wb") as out:
            spm.SentencePieceTrainer.train(sentence_iterator=iter(corpus), model_writer=out, **SHARED, **settings)
        model = spm.SentencePieceProcessor(f"{name}/tokenizer.model")
        with open(f"{name}/expected.jsonl", "w") as out:
            for line in texts:
                print(json.dumps({"text": line, "ids": model.encode(line)}, separators=(",", ":")), file=out)
    Path("rules.tsv").unlink()


if __name__ == "__main__":
    main()
