//! The keys of TRL, Unsloth, axolotl, PEFT and older releases of transformers, and what replaces each here.
//!
//! These keys are refused like any unknown key. The table only supplies the advice in the error message.

use self::Hint::{Advice, Key};

/// What to do about a key that fthost does not know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hint {
    /// The key should be renamed to this one, which takes the same value.
    Key(&'static str),
    /// No single key replaces it, and this text says what to do instead.
    Advice(&'static str),
}

/// Each hint, with the keys that get it. A key that ends in `*` stands for all keys that start with it.
pub(crate) const HINTS: &[(Hint, &str)] = &[
    (Key("model_name_or_path"), "base_model model_name model_id model_path model pretrained_model_name_or_path"),
    (Key("model_revision"), "revision revision_of_model"),
    (Key("adapter_name_or_path"), "lora_model_dir adapter_path"),
    (Key("bf16"), "bfloat16"),
    (Key("fp16"), "float16"),
    (Key("quantization_type"), "bnb_4bit_quant_type"),
    (Key("double_quantization"), "use_bnb_nested_quant bnb_4bit_use_double_quant"),
    (Key("lora_rank"), "lora_r r rank"),
    (Key("lora_alpha"), "alpha"),
    (Key("lora_target"), "lora_target_modules target_modules"),
    (Key("use_rslora"), "peft_use_rslora"),
    (Key("additional_target"), "modules_to_save lora_modules_to_save"),
    (Key("use_dora"), "peft_use_dora"),
    (Key("neftune_noise_alpha"), "neftune_alpha noisy_embedding_alpha"),
    (Key("add_tokens"), "tokens"),
    (Key("pref_beta"), "beta rl_beta dpo_beta orpo_alpha"),
    (Key("dpo_label_smoothing"), "label_smoothing"),
    (Key("pref_ftx"), "rpo_alpha cpo_alpha"),
    (Key("kto_chosen_weight"), "desirable_weight kto_desirable_weight"),
    (Key("kto_rejected_weight"), "undesirable_weight kto_undesirable_weight"),
    (Key("ref_model"), "ref_model_name_or_path"),
    (Key("dataset"), "dataset_name dataset_path train_dataset train_file data_path data_files"),
    (Key("eval_dataset"), "validation_file eval_file"),
    (Key("val_size"), "val_set_size test_size test_split_size"),
    (Key("default_system"), "default_system_message system_message system_prompt"),
    (Key("cutoff_len"), "max_seq_length max_seq_len sequence_len seq_length model_max_length block_size cutoff_length
         max_len"),
    (Key("max_samples"), "max_train_samples"),
    (Key("neat_packing"), "sample_packing"),
    (Key("train_on_prompt"), "train_on_inputs"),
    (Key("preprocessing_num_workers"), "dataset_num_proc dataset_processes"),
    (Key("per_device_train_batch_size"), "micro_batch_size per_gpu_train_batch_size"),
    (Key("num_train_epochs"), "num_epochs epochs n_epochs"),
    (Key("seed"), "random_state random_seed"),
    (Key("disable_shuffling"), "curriculum_sampling"),
    (Key("learning_rate"), "lr"),
    (Key("lr_scheduler_type"), "lr_scheduler scheduler"),
    (Key("optim"), "optimizer"),
    (Key("eval_strategy"), "evaluation_strategy"),
    (Key("early_stopping_steps"), "early_stopping_patience"),
    (Advice("set `cutoff_len` instead, which limits a prompt and its reply together"), "max_prompt_length max_completion_length"),
    (Advice("set `stage: dpo` or `stage: kto` instead, and name DPO's loss in `pref_loss`"), "rl loss_type dpo_loss_type"),
    (
        Advice("remove it; the reference model scores each row once, and is never a second copy in memory"),
        "precompute_ref_log_probs precompute_ref_batch_size force_use_ref_model",
    ),
    (
        Advice("list the ids in `trainable_tokens` instead; it trains their rows in both the embedding and the head"),
        "trainable_token_indices",
    ),
    (Advice("for 4-bit weights, set `quantization_bit: 4` instead"), "load_in_4bit"),
    (Advice("for 8-bit weights, set `quantization_bit: 8` instead"), "load_in_8bit"),
    (
        Advice("remove it; fthost always trains LoRA, and `quantization_bit: 4` makes that QLoRA"),
        "adapter use_peft use_lora full_finetuning",
    ),
    (
        Advice("remove it; `bf16: true` computes in bf16, and the default is f32"),
        "dtype torch_dtype float32 load_in_16bit bnb_4bit_compute_dtype",
    ),
    (Advice("for all linear layers, set `lora_target: all` instead"), "lora_target_linear"),
    (
        Advice("name the data in `dataset` or `eval_dataset`, and describe it in dataset_info.json"),
        "datasets test_datasets dataset_config dataset_train_split dataset_test_split",
    ),
    (Advice("for documents, set `stage: pt` and `dataset` instead"), "pretraining_dataset"),
    (Advice("set `stage: pt` instead, and name the column as `prompt` in dataset_info.json"), "dataset_text_field"),
    (
        Advice("name a template in `template`, or remove the key to use the model's own"),
        "chat_template chat_template_path chat_template_jinja",
    ),
    (
        Advice("remove it; only replies are trained, unless `train_on_prompt` is true"),
        "completion_only_loss assistant_only_loss train_on_responses_only roles_to_train train_on_eos",
    ),
    (
        Advice("set `per_device_train_batch_size` and `gradient_accumulation_steps` instead"),
        "batch_size train_batch_size",
    ),
    (Advice("rows are shuffled, unless `disable_shuffling` is true"), "shuffle_dataset shuffle_merged_datasets"),
    (Advice("set `eval_strategy: epoch`, or `eval_strategy: steps` with `eval_steps`, instead"), "evals_per_epoch"),
    (Advice("set `save_strategy: epoch` or `save_steps` instead"), "saves_per_epoch"),
    (
        Advice("set `lr_scheduler_type: cosine_with_min_lr`, with `min_lr_rate` in `lr_scheduler_kwargs`, instead"),
        "cosine_min_lr_ratio",
    ),
    (Advice("to offload activations, set `offload: activations` instead"), "activation_offloading"),
    (Advice("to offload the layers, set `offload: all` instead"), "layer_offloading"),
    (Advice("set a size in `memory_budget` instead"), "gpu_memory_limit max_memory"),
    (Advice("remove it; the only tracker is `report_to: tensorboard`"), "use_tensorboard use_wandb wandb_* mlflow_* comet_*"),
    (Advice("remove it; a run resumes from its `output_dir` by itself"), "auto_resume_from_checkpoints"),
    (Advice("remove it; `fthost export` merges an adapter"), "merge_lora"),
    (Advice("remove it; the hub's token comes from HF_TOKEN"), "token hf_token hf_use_auth_token"),
    (
        Advice("remove it; fthost plans memory and chooses kernels itself"),
        "attn_implementation flash_attention flash_attn_* sdp_attention xformers_attention flex_attention eager_attention
         use_gradient_checkpointing lora_mlp_kernel lora_qkv_kernel lora_o_kernel liger_* cut_cross_entropy
         eval_batch_size device_map fast_inference gpu_memory_utilization",
    ),
    (Advice("remove it; rows are never padded"), "pad_to_sequence_len pad_to_multiple_of padding_free pad_token"),
    (
        Advice("remove it; fthost has no use for it"),
        "model_type tokenizer_type strict dataset_prepared_path task_type lora_task_type save_first_step
         loss_watchdog_*",
    ),
    (
        Advice("fthost does not support this, so remove it if you can train without it"),
        "bias init_lora_weights loftq_config rank_pattern
         alpha_pattern layers_to_transform special_tokens eos_token unfrozen_parameters plugins sync_ref_model
         packing_strategy eval_packing eval_sample_packing dataset_streaming",
    ),
];

/// Returns the keys in [`HINTS`], except for the patterns that end in `*`.
pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    HINTS.iter().flat_map(|(_, names)| names.split_whitespace()).filter(|name| !name.ends_with('*'))
}

/// Returns the hint for `key`, if it is a key of another tool.
pub(crate) fn hint(key: &str) -> Option<Hint> {
    let matches_key = |pattern: &str| match pattern.strip_suffix('*') {
        Some(prefix) => key.starts_with(prefix),
        None => pattern == key,
    };
    let (hint, _) = HINTS.iter().find(|(_, patterns)| patterns.split_whitespace().any(matches_key))?;
    Some(*hint)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::{is_key, is_supported};

    #[test]
    fn every_hint_leads_to_supported_keys() {
        for (hint, _) in HINTS {
            let advised: Vec<&str> = match hint {
                Key(key) => vec![key],
                Advice(text) => {
                    text.split('`').skip(1).step_by(2).filter_map(|code| Some(code.split_once(':')?.0)).collect()
                }
            };
            assert!(advised.into_iter().all(is_supported), "{hint:?}");
        }
    }

    #[test]
    fn no_foreign_key_is_a_known_one() {
        assert_eq!(names().find(|name| is_key(name)), None);
    }
}
