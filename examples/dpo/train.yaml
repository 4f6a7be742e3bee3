# Paths are relative to this folder.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: metric
val_size: 24
template: smollm2
default_system: Answer briefly.
cutoff_len: 64
output_dir: saves/dpo
overwrite_output_dir: true
memory_budget: 640MiB
bf16: true
