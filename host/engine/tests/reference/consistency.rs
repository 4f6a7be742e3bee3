//! Holds every other way of computing a model to the one that `parity` holds to transformers and PEFT.

use std::fs;

use fthost_backend::DType;
use fthost_engine::{Plan, Row, SampleRequest};
use fthost_model::{SamplingParams, Targets};
use fthost_types::{AdamWConfig, Offload, Policy};
use safetensors::SafeTensors;

use crate::case::{Case, RowList, adamw, cpu, forward_backward, read_grads, relative_error};

/// The references that have other blocks than Llama's, and whose adapters were made with `lora_target: all`.
const MODELS: [&str; 12] = [
    "gemma3_text",
    "gemma3",
    "gemma4_text",
    "gemma4",
    "gemma4_moe",
    "gpt_oss",
    "lfm2",
    "lfm2_biases",
    "qwen3_5",
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen3_moe",
];
/// The references whose routed experts have LoRA.
const WITH_LORA_ON_EXPERTS: [&str; 2] = ["qwen3_moe_lora", "gpt_oss_lora"];

/// A new adapter's B is zero, so its A has no gradient before the second step.
fn gradients_of_second_step(case: &Case, plan: &Plan) -> Vec<f32> {
    case.with_engine(&mut cpu(plan), plan, |engine| {
        case.forward_backward(engine);
        // A large epsilon keeps Adam from amplifying the rounding in gradients near zero.
        engine.optim_step(AdamWConfig { epsilon: 1e-2, ..adamw(0.1) }).unwrap();
        case.forward_backward(engine);
        read_grads(engine)
    })
}

#[test]
fn every_plan_gives_the_same_gradients_with_dropout_and_offloading() {
    for family in MODELS {
        let mut case = Case::new(family, DType::F32).with_new_adapter(Targets::All, 0.2);
        let expected = gradients_of_second_step(&case, &case.plans()[0]);
        for offload in [Offload::None, Offload::Activations, Offload::All] {
            case.storage.offload = offload;
            for plan in case.plans() {
                let error = relative_error(&gradients_of_second_step(&case, &plan), &expected);
                assert!(error < 1e-4, "{family} with {offload:?} and {:?} is off by {error}", plan.strategy);
            }
        }
    }
}

#[test]
fn all_means_the_modules_that_it_means_in_llamafactory() {
    for family in MODELS {
        let case = Case::new(family, DType::F32).with_new_adapter(Targets::All, 0.0);
        let plan = &case.plans()[0];
        let mut ours = Vec::new();
        case.with_engine(&mut cpu(plan), plan, |engine| engine.save_params(&mut ours).unwrap());
        let theirs = fs::read(case.folder.join("adapter/adapter_model.safetensors")).unwrap();
        let [ours, theirs] = [ours, theirs].map(|file| {
            let tensors = SafeTensors::deserialize(&file).unwrap();
            let mut names: Vec<_> = tensors.names().into_iter().map(String::from).collect();
            names.sort();
            names
        });
        assert_eq!(ours, theirs, "{family}");
    }
}

#[test]
fn each_token_is_sampled_as_a_full_forward_scores_it() {
    for family in MODELS.into_iter().chain(WITH_LORA_ON_EXPERTS) {
        let mut case = Case::new(family, DType::F32);
        case.cutoff_len = 40;
        case.samples = true;
        // Some prompts are shorter than the window, and two are the same and share their slots.
        let prompt_of = |len: u32| Vec::from_iter((0..len).map(|position| 3 + (len + 7 * position) % 300));
        let prompts = [1, 5, 12, 12, 23].map(prompt_of);
        let request = SampleRequest {
            prompts: &prompts,
            max_new_tokens: 11,
            params: SamplingParams { vocab_size: 300, temperature: 1.0, top_k: None, top_p: 1.0 },
            policy: Policy::Initial,
            seed: 7,
            call: 0,
            first_prompt_number: 0,
        };
        for offload in [Offload::None, Offload::All] {
            case.storage.offload = offload;
            let plan = &case.plans()[0];
            let mut never_stop = |_: usize, _: &[u32]| Ok(false);
            let completions =
                case.with_engine(&mut cpu(plan), plan, |engine| engine.sample(&request, &mut never_stop).unwrap());

            let mut rows = Vec::new();
            let mut sampled = Vec::new();
            for (prompt, completion) in prompts.iter().zip(&completions) {
                let ids = [&prompt[..], &completion.tokens].concat();
                let labels = prompt.iter().map(|_| None).chain(completion.tokens.iter().copied().map(Some)).collect();
                rows.push(Row { ids, labels, ..Row::default() });
                sampled.extend(completion.log_probs.iter().map(|log_prob| f32::from(*log_prob)));
            }
            case.rows = RowList(rows);
            let (scored, _) = forward_backward(&case, plan);
            assert_eq!([sampled.len(), scored.len()], [5 * 11; 2]);
            assert!(sampled.iter().zip(scored).all(|(sampled, scored)| (sampled - scored).abs() < 1e-4), "{family}");
        }
    }
}
