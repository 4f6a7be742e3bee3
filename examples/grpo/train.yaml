model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
template: smollm2
default_system: Answer briefly.
cutoff_len: 64
output_dir: saves/grpo
overwrite_output_dir: true
memory_budget: 640MiB
bf16: true
