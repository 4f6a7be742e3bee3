# Paths are relative to this folder. The sweep sets learning_rate, output_dir and stop_at_step.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
do_train: true
dataset: lighthouse
template: smollm2
cutoff_len: 256
val_size: 4
per_device_train_batch_size: 4
max_steps: 8
lr_scheduler_type: constant
save_total_limit: 1
bf16: true
