//! Tests that Qwen3.5's references prove each of its traits, and that every way of computing it gives one result.
//! `parity` holds the references to transformers and PEFT.

use std::fs;
use std::path::Path;

use fthost_backend::DType;
use fthost_engine::{Row, SampleRequest};
use fthost_model::SamplingParams;
use fthost_types::{Offload, Policy};
use safetensors::SafeTensors;
use serde_json::json;

use crate::case::{Case, RowList, cpu, forward_backward, read_json, relative_error};
use crate::edited::{BF16_ONE, BF16_ZERO, NOTICEABLE, TOLERANCE, fill_tensor, log_prob_error, rename_tensors, set_key};

const MODELS: [&str; 3] = ["qwen3_5", "qwen3_5_text", "qwen3_5_moe"];

/// Makes a row in which every token but the first has a label.
fn row_of(len: usize) -> Row {
    let ids: Vec<_> = (0..len).map(|position| (3 + (len + position * position) % 300) as u32).collect();
    let labels = [None].into_iter().chain(ids[1..].iter().copied().map(Some)).collect();
    Row { ids, labels, ..Row::default() }
}

#[test]
fn the_references_notice_each_setting_that_is_changed() {
    for family in MODELS {
        assert!(log_prob_error(family, |_| ()) < TOLERANCE, "{family}");
    }
    for (family, key, value) in [
        ("qwen3_5", "text_config/rms_norm_eps", json!(null)),
        ("qwen3_5", "text_config/rope_parameters/rope_theta", json!(null)),
        ("qwen3_5_moe", "text_config/rope_parameters/partial_rotary_factor", json!(1.0)),
        ("qwen3_5_text", "rope_parameters/rope_type", json!("default")),
        ("qwen3_5_text", "attention_bias", json!(false)),
        ("qwen3_5_moe", "text_config/num_experts_per_tok", json!(2)),
    ] {
        let error = log_prob_error(family, |model| set_key(model, key, &value));
        assert!(error > NOTICEABLE, "with {key} at {value}, {family} is off by only {error}");
    }
}

#[test]
fn the_references_notice_each_part_that_is_made_to_do_nothing() {
    const F32_ONE: &[[u8; 2]] = &[BF16_ZERO, BF16_ONE];
    const F32_MINUS_128: &[[u8; 2]] = &[BF16_ZERO, [0x00, 0xc3]];
    for (family, tensor, pattern) in [
        ("qwen3_5", "layers.0.linear_attn.conv1d.weight", &[BF16_ZERO, BF16_ZERO, BF16_ZERO, BF16_ONE][..]),
        ("qwen3_5", "layers.0.linear_attn.A_log", F32_MINUS_128),
        ("qwen3_5", "layers.0.linear_attn.dt_bias", &[BF16_ZERO]),
        ("qwen3_5", "layers.0.linear_attn.in_proj_a.weight", &[BF16_ZERO]),
        ("qwen3_5", "layers.0.linear_attn.in_proj_b.weight", &[BF16_ZERO]),
        ("qwen3_5", "layers.0.linear_attn.in_proj_z.weight", &[BF16_ZERO]),
        ("qwen3_5", "layers.0.linear_attn.norm.weight", F32_ONE),
        ("qwen3_5", "layers.0.input_layernorm.weight", &[BF16_ZERO]),
        ("qwen3_5", "layers.0.post_attention_layernorm.weight", &[BF16_ZERO]),
        ("qwen3_5", "layers.1.self_attn.q_norm.weight", &[BF16_ZERO]),
        ("qwen3_5", "layers.1.self_attn.k_norm.weight", &[BF16_ZERO]),
        ("qwen3_5", "norm.weight", &[BF16_ZERO]),
        ("qwen3_5_moe", "layers.0.mlp.shared_expert_gate.weight", &[BF16_ZERO]),
        ("qwen3_5_moe", "layers.0.mlp.shared_expert.down_proj.weight", &[BF16_ZERO]),
    ] {
        let error =
            log_prob_error(family, |model| fill_tensor(model, &format!("model.language_model.{tensor}"), pattern));
        assert!(error > NOTICEABLE, "without {tensor}, {family} is off by only {error}");
    }
}

/// Each head has 24 rows of `q_proj` for its query, and then 24 for its gate.
#[test]
fn the_reference_notices_when_attention_is_not_gated() {
    let without_gates = |model: &Path| {
        let path = model.join("model.safetensors");
        let mut file = fs::read(&path).unwrap();
        let (header_len, header) = SafeTensors::read_metadata(&file).unwrap();
        let q_proj = header.info("model.language_model.layers.1.self_attn.q_proj.weight").unwrap();
        let (start, end) = q_proj.data_offsets;
        let head_bytes = 24 * q_proj.shape[1] * BF16_ZERO.len();
        let stored = &mut file[size_of::<u64>() + header_len..][start..end];
        stored.chunks_mut(head_bytes).skip(1).step_by(2).for_each(|gate| gate.fill(0));
        fs::write(path, file).unwrap();
    };
    assert!(log_prob_error("qwen3_5", without_gates) > NOTICEABLE);
}

/// transformers saves such files after it has loaded only the text model of a multimodal one.
#[test]
fn a_text_model_may_have_the_names_that_it_has_in_a_multimodal_one() {
    let in_wrapper = |name: &str| Some(name.replacen("model.", "model.language_model.", 1));
    let rename = |model: &Path| rename_tensors(model, in_wrapper);
    assert!(log_prob_error("qwen3_5_text", rename) < TOLERANCE);
}

/// The plans pack these rows differently, so that the scan's chunks and checkpoints fall at other tokens.
#[test]
fn every_plan_gives_long_rows_the_same_gradients_with_and_without_offloading() {
    let mut case = Case::new("qwen3_5", DType::F32);
    case.cutoff_len = 1100;
    case.rows = RowList(vec![row_of(700), row_of(1100)]);
    let (_, expected) = forward_backward(&case, &case.plans()[0]);
    for offload in [Offload::None, Offload::All] {
        case.storage.offload = offload;
        let plans = case.plans();
        for plan in [&plans[0], &plans[plans.len() - 1]] {
            let error = relative_error(&forward_backward(&case, plan).1, &expected);
            assert!(error < 1e-4, "with {offload:?} and {:?}, the error is {error}", plan.strategy);
        }
    }
}

/// Equal prompts share one prefill, whose state is then forked.
#[test]
fn sampling_gives_the_greedy_tokens_with_the_log_probabilities_of_a_full_forward() {
    for family in MODELS {
        let mut case = Case::new(family, DType::F32);
        case.samples = true;
        let greedy = read_json(case.folder.join("expected.json"))["greedy"].take();
        let [prompt, reply] =
            ["prompt_ids", "new_ids"].map(|key| serde_json::from_value::<Vec<u32>>(greedy[key].clone()).unwrap());
        let prompts = [prompt.clone(), prompt, vec![5], row_of(70).ids];
        let request = SampleRequest {
            prompts: &prompts,
            max_new_tokens: reply.len(),
            params: SamplingParams { vocab_size: 320, temperature: 0.0, top_k: None, top_p: 1.0 },
            policy: Policy::Current,
            seed: 7,
            call: 0,
            first_prompt_number: 0,
        };
        let plan = case.plans().pop().unwrap();
        let mut never_stop = |_: usize, _: &[u32]| Ok(false);
        let completions =
            case.with_engine(&mut cpu(&plan), &plan, |engine| engine.sample(&request, &mut never_stop).unwrap());
        assert_eq!([&completions[0].tokens, &completions[1].tokens], [&reply; 2], "{family}");

        let mut sampled = Vec::new();
        case.rows.0.clear();
        for (prompt, completion) in prompts.iter().zip(&completions) {
            let labels = prompt.iter().map(|_| None).chain(completion.tokens.iter().copied().map(Some)).collect();
            case.rows.0.push(Row { ids: [&prompt[..], &completion.tokens].concat(), labels, ..Row::default() });
            sampled.extend(completion.log_probs.iter().map(|log_prob| f32::from(*log_prob)));
        }
        let error = relative_error(&sampled, &forward_backward(&case, &plan).0);
        assert!(error < 1e-5, "{family} is off by {error}");
    }
}
