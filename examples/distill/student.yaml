model_name_or_path: HuggingFaceTB/SmolLM2-135M
cutoff_len: 64
output_dir: saves/distill
overwrite_output_dir: true
memory_budget: 640MiB
bf16: true
