//! The tables of every config key that fthost or LLaMA-Factory 0.9.5 knows, and of how far fthost supports each.

use serde_json::{Map, Value};

use self::Support::{Harmless, Notice, Refused, Supported};
use crate::value::{as_flag, as_number};

/// What fthost does with a key that it knows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Support {
    /// The key is read into `Settings`.
    Supported,
    /// The key is ignored silently. It cannot change the result, and nobody expects it to.
    Harmless,
    /// The key is ignored with this notice. It does not change what is trained, but the user expects an effect that
    /// will not come.
    Notice(&'static str),
    /// The key is an error, because ignoring it would change the result.
    Refused,
}

/// The table of supported keys. Each line has four columns with tabs between them: a topic, some keys, their defaults
/// and a note. A test makes `docs/keys.md` from these tables.
const SUPPORTED_KEYS: &str = include_str!("keys.tsv");

/// The table of all other keys. An entry `key=value` gives the value at which the key has no effect, and so needs no
/// notice or refusal. Null and empty values never have an effect.
const OTHER_KEYS: &[(Support, &str)] = &[
    (Notice("weights are always saved as safetensors"), "save_safetensors=true export_legacy_format=false"),
    (Notice("`dataset` is tokenized at each start, and no copy is read or kept"), "tokenized_path"),
    (Notice("fthost does the sampling itself"), "infer_backend=huggingface"),
    (Notice("a resumed run goes on with the row after the last that it trained on"), "ignore_data_skip=false"),
    (Notice("Ctrl-C saves a checkpoint, and SIGTERM does not"), "enable_jit_checkpoint=false"),
    (
        Notice("fthost plans memory and chooses kernels itself"),
        "deepspeed flash_attn=auto enable_liger_kernel=false use_liger_kernel=false use_unsloth=false
         use_v1_kernels=false disable_gradient_checkpointing=false
         gradient_checkpointing=false torch_compile=false auto_find_batch_size=false",
    ),
    (Notice("rows are never padded, so they keep their usual order"), "group_by_length=false"),
    (
        Notice("figures go to trainer_log.jsonl, and to TensorBoard if report_to says so"),
        "use_swanlab=false include_effective_tokens_per_second=false enable_torch_profiler=false",
    ),
    (Notice("hub models are kept where HF_HUB_CACHE or HF_HOME says"), "cache_dir"),
    (Notice("the hub's token comes from HF_TOKEN or from a saved login"), "hf_hub_token"),
    (Notice("nothing is uploaded"), "push_to_hub=false hub_model_id"),
    (
        Notice("cutoff_len limits the length of a row, and max_new_tokens that of a sampled reply"),
        "max_length generation_max_length vllm_maxlen sglang_maxlen",
    ),
    (
        Notice("sampling follows only do_sample, temperature, top_p, top_k and max_new_tokens"),
        "length_penalty=1 eval_num_beams=1 generation_num_beams=1 generation_config",
    ),
    (Notice("--device chooses the device; for the CPU, pass `--device cpu`"), "use_cpu=false"),
    (
        Notice("evaluation has the precision of training, which bf16 selects"),
        "bf16_full_eval=false fp16_full_eval=false",
    ),
    (Notice("the loss is always the mean over the tokens of all devices"), "average_tokens_across_devices=true"),
    (
        Notice("LoRA freezes the whole model, and lora_target chooses the layers that get an adapter"),
        "freeze_trainable_layers=2 freeze_trainable_modules=all freeze_extra_modules",
    ),
    (Notice("this is the rate of LoRA on the embeddings, which get none"), "loraplus_lr_embedding=1e-6"),
    (
        Notice("only PPO reads this"),
        "ppo_buffer_size=1 ppo_epochs=4 ppo_score_norm=false ppo_target=6 ppo_whiten_rewards=false
         reward_model_type=lora",
    ),
    (
        Notice("this belongs to a method that is not in use; fthost trains LoRA with AdamW"),
        "module_dropout=0 oft_rank=0 oft_block_size=32 oft_target=all pissa_iter=16 asft_alpha=0.1 eaft_alpha=1
         galore_target=all galore_rank=16 galore_update_interval=200 galore_scale=2 galore_proj_type=std
         galore_layerwise=false
         apollo_target=all apollo_rank=16 apollo_update_interval=200 apollo_scale=32 apollo_proj=random
         apollo_proj_type=std apollo_scale_type=channel apollo_layerwise=false apollo_scale_front=false
         badam_mode=layer badam_start_block badam_switch_mode=ascending badam_switch_interval=50
         badam_update_ratio=0.05 badam_mask_mode=adjacent",
    ),
    (
        Notice("export_gguf is the only way to quantize an export"),
        "export_quantization_nsamples=128 export_quantization_maxlen=1024",
    ),
    (
        Harmless,
        "trust_remote_code use_fast_tokenizer low_cpu_mem_usage use_reentrant_gc offload_folder use_kv_cache use_cache
         print_param_status ms_hub_token om_hub_token upcast_layernorm overwrite_cache buffer_size media_dir
         data_shared_file_system
         tf32 full_determinism gradient_checkpointing_kwargs
         torch_compile_backend torch_compile_mode torch_empty_cache_steps liger_kernel_config
         dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
         remove_unused_columns length_column_name skip_memory_metrics save_on_each_node
         restore_callback_states_from_checkpoint
         ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
         local_rank master_addr master_port
         run_name project log_level log_level_replica log_on_each_node logging_nan_inf_filter
         disable_tqdm debug include_num_input_tokens_seen trackio_space_id trackio_bucket_id trackio_static_space_id
         swanlab_project swanlab_workspace swanlab_run_name swanlab_mode swanlab_api_key swanlab_logdir
         swanlab_lark_webhook_url swanlab_lark_secret
         profiler_output_dir profiler_wait_steps profiler_warmup_steps profiler_active_steps profiler_repeat
         profiler_record_shapes profiler_profile_memory profiler_with_stack profile_modules
         hub_token hub_private_repo hub_strategy hub_always_push hub_revision
         per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches
         eval_use_gather_object prediction_loss_only include_for_metrics batch_eval_metrics
         quantization_device_map export_device
         image_max_pixels image_min_pixels image_do_pan_and_scan crop_to_patches video_max_pixels video_min_pixels
         video_fps video_maxlen use_audio_in_video audio_sampling_rate
         badam_verbose fp8_backend fp8_enable_fsdp_float8_all_gather
         vllm_gpu_util vllm_enforce_eager vllm_max_lora_rank vllm_config
         sglang_mem_fraction sglang_tp_size sglang_config sglang_lora_backend",
    ),
    (
        Refused,
        "streaming=false tool_format label_names
         ignore_pad_token_for_loss=true dataloader_drop_last=false train_sampling_strategy=random sortish_sampler=false
         adapter_folder pissa_init=false pissa_convert=false use_llama_pro=false freeze_language_model=false
         split_special_tokens=false
         shift_attn=false mixture_of_depths train_from_scratch=false upcast_lmhead_output=false fp8=false
         optim_args optim_target_modules label_smoothing_factor=0
         use_galore=false use_apollo=false use_badam=false use_adam_mini=false use_muon=false
         use_dft_loss=false use_asft_loss=false use_eaft_loss=false
         reward_model reward_model_adapters reward_model_quantization_bit
         export_quantization_bit export_quantization_dataset export_hub_model_id
         fsdp=false fsdp_config accelerator_config parallelism_config ray_num_workers=1 ray_init_kwargs
         use_mca=false use_hyper_parallel=false hyper_parallel_args use_kt=false kt_weight_path
         kt_expert_checkpoint_path kt_use_lora_experts=false kt_lora_expert_num kt_lora_expert_intermediate_size",
    ),
];

/// The keys that only fthost's own training loop reads. They have no effect where a guest runs the loop.
const LOOP_KEYS: &str =
    "learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_ratio warmup_steps optim adam_beta1 adam_beta2 adam_epsilon
    weight_decay max_grad_norm num_train_epochs max_steps stop_at_step packing neat_packing data_seed disable_shuffling
    eval_strategy eval_steps eval_delay eval_on_start load_best_model_at_end early_stopping_steps
    save_strategy save_steps save_total_limit save_only_model resume_from_checkpoint logging_strategy logging_steps
    logging_first_step resume_with_changed_data do_predict predict_with_generate compute_accuracy eval_on_each_dataset
    metric_for_best_model greater_is_better pref_loss pref_beta pref_ftx pref_bco_weight dpo_label_smoothing simpo_gamma
    ld_alpha kto_chosen_weight kto_rejected_weight ref_model ref_model_adapters ref_model_quantization_bit";

/// Removes the [`LOOP_KEYS`] from `config`. Returns a notice that names those which had a value, if any had.
pub(crate) fn take_loop_keys(config: &mut Map<String, Value>) -> Option<String> {
    let mut ignored = Vec::new();
    for key in LOOP_KEYS.split_whitespace() {
        if let Some(value) = config.remove(key)
            && !is_noop(&value, None)
        {
            ignored.push(key);
        }
    }
    if ignored.is_empty() {
        return None;
    }
    Some(format!("{} ignored: with a trainer, the experiment runs the loop", ignored.join(", ")))
}

/// One key from the tables.
pub(crate) struct Key {
    pub name: &'static str,
    /// The value at which the key has no effect, if the table gives one.
    pub noop_value: Option<&'static str>,
    pub support: Support,
}

/// Returns every key in [`SUPPORTED_KEYS`] and [`OTHER_KEYS`].
pub(crate) fn keys() -> impl Iterator<Item = Key> {
    let supported = SUPPORTED_KEYS.lines().filter_map(|line| line.split('\t').nth(1));
    let groups = supported.map(|entries| (Supported, entries)).chain(OTHER_KEYS.iter().copied());
    groups.flat_map(|(support, entries)| {
        entries.split_whitespace().map(move |entry| match entry.split_once('=') {
            Some((name, noop_value)) => Key { name, noop_value: Some(noop_value), support },
            None => Key { name: entry, noop_value: None, support },
        })
    })
}

/// Returns whether `name` is a config key of fthost or LLaMA-Factory, whether or not fthost supports it.
pub fn is_key(name: &str) -> bool {
    keys().any(|key| key.name == name)
}

pub(crate) fn is_supported(name: &str) -> bool {
    keys().any(|key| key.name == name && key.support == Supported)
}

/// Returns whether a key has no effect at `value`, because that is null, empty or the key's `noop_value`.
pub(crate) fn is_noop(value: &Value, noop_value: Option<&str>) -> bool {
    match (value, noop_value) {
        (Value::Null, _) => true,
        (Value::String(text), _) if text.is_empty() => true,
        (Value::Array(items), _) => items.iter().all(|item| is_noop(item, noop_value)),
        (Value::Object(members), _) => members.is_empty(),
        (_, None) => false,
        (_, Some("false" | "no")) => as_flag(value) == Some(false),
        (_, Some("true")) => as_flag(value) == Some(true),
        (_, Some(noop)) => value == noop || noop.parse().is_ok_and(|number| as_number(value) == Some(number)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::foreign::{self, Hint};

    fn reference_page() -> String {
        let quoted =
            |names: &str| names.split_whitespace().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
        let mut page =
            "# Config keys\n\nThis page is made from the tables in `host/config/src`, by `UPDATE_DOCS=1 make test`.\n"
                .to_owned();
        let rows: Vec<Vec<_>> = SUPPORTED_KEYS.lines().map(|line| line.split('\t').collect()).collect();
        for topic in rows.chunk_by(|a, b| a[0] == b[0]) {
            page += &format!("\n## {}\n\n| Key | Default | Notes |\n|---|---|---|\n", topic[0][0]);
            page.extend(
                topic
                    .iter()
                    .map(|row| format!("| {} | {} | {} |\n", quoted(row[1]), row[2], row.get(3).unwrap_or(&""))),
            );
        }
        page += "\n## Other keys\n\nA key does nothing, and gets no notice or refusal, if it is empty or has the value shown.\n\n";
        page += "| Result | Keys |\n|---|---|\n";
        page.extend(OTHER_KEYS.iter().map(|(support, names)| match support {
            Notice(why) => format!("| a notice: {why} | {} |\n", quoted(names)),
            Refused => format!("| refused, since they would change the result | {} |\n", quoted(names)),
            _ => format!("| accepted, since they cannot change it | {} |\n", quoted(names)),
        }));
        page += "\n## Keys of other tools\n\nThese keys of TRL, Unsloth, axolotl and PEFT are refused, with this advice.\n\n";
        page += "| Keys | What to do |\n|---|---|\n";
        page.extend(foreign::HINTS.iter().map(|(hint, names)| match hint {
            Hint::Key(key) => format!("| {} | rename it to `{key}` |\n", quoted(names)),
            Hint::Advice(text) => format!("| {} | {text} |\n", quoted(names)),
        }));
        page
    }

    #[test]
    fn the_reference_page_matches_the_tables() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/keys.md");
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(path, reference_page()).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == reference_page(), "docs/keys.md is out of date");
    }

    #[test]
    fn no_key_is_listed_twice() {
        let mut names: Vec<_> = keys().map(|key| key.name).collect();
        names.sort_unstable();
        assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    }

    #[test]
    fn every_supported_key_is_read_or_gets_a_notice_in_each_stage_and_is_read_in_one() {
        for Key { name, .. } in keys().filter(|key| key.support == Supported) {
            let mut is_read = false;
            for (stage, loss) in [("sft", "sigmoid"), ("dpo", "sigmoid"), ("dpo", "simpo"), ("kto", "sigmoid")] {
                let mut config = json!({ "model_name_or_path": "m", "stage": stage, "pref_loss": loss });
                config[name] = json!({ "not": "valid" });
                match crate::Settings::parse(&config.to_string()) {
                    Ok(settings) => assert!(settings.notices.concat().contains(name), "{config}"),
                    Err(error) => {
                        assert!(error.message.starts_with(name), "{error}");
                        is_read = true;
                    }
                }
            }
            assert!(is_read, "{name}");
        }
    }
}
