"""Time transformers' generate on the prompts of standard input, and print the best tokens per second of its settings.

Usage: peer_sample.py MODEL NEW_TOKENS
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM

name, new_tokens, prompts = sys.argv[1], int(sys.argv[2]), json.load(sys.stdin)
width = max(map(len, prompts))
ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])

speeds = {}
for dtype in [torch.float32, torch.bfloat16]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    for cache in ["dynamic", "static"]:
        options = dict(attention_mask=mask, do_sample=True, top_k=0, eos_token_id=None, cache_implementation=cache)
        with torch.inference_mode():
            model.generate(ids[:, -2:], **options | {"attention_mask": None}, max_new_tokens=2, pad_token_id=0)
            # A setting that is far behind is cut short, and judged by the tokens that it gave.
            patience = 2 * len(prompts) * new_tokens / max(speeds.values()) if speeds else None
            started = time.perf_counter()
            out = model.generate(ids, **options, max_new_tokens=new_tokens, pad_token_id=0, max_time=patience)
        speeds[f"{dtype}, {cache} cache"] = out[:, width:].numel() / (time.perf_counter() - started)
best = max(speeds, key=speeds.get)
print(json.dumps({"setting": best, "tokens_per_second": speeds[best]}))
