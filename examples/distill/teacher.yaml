model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
do_train: false
template: smollm2
default_system: Answer briefly.
cutoff_len: 64
memory_budget: 640MiB
bf16: true
