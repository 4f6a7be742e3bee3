//! Tests of what crosses layers in Gemma: shared keys and values, and per-layer inputs. `parity` holds the gradients
//! to transformers, and these tests hold every other way of computing to those.

use std::fs;
use std::path::Path;

use fthost_backend::{DType, Quantization};
use fthost_engine::{Plan, Row, SampleRequest};
use fthost_files::Files;
use fthost_model::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, BaseModel, ModelSpec, SamplingParams, SavedAdapter, Targets, TensorFiles,
};
use fthost_types::{AdamWConfig, Grants, Offload, Policy};
use safetensors::SafeTensors;

use crate::case::{Case, RowList, adamw, cpu, read_grads, read_json, reference_folder, relative_error};

const GEMMAS: [&str; 5] = ["gemma3_text", "gemma3", "gemma4_text", "gemma4", "gemma4_moe"];

/// Returns the log-probabilities and the gradients, from a device that has exactly the plan's arena.
fn forward_backward(case: &Case, plan: &Plan) -> (Vec<f32>, Vec<f32>) {
    case.with_engine(&mut cpu(plan), plan, |engine| (case.forward_backward(engine), read_grads(engine)))
}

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
    for family in GEMMAS {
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
fn quantized_weights_give_nearly_the_same_gradients() {
    for family in GEMMAS {
        let mut case = Case::new(family, DType::F32);
        let (_, exact) = forward_backward(&case, &case.plans()[0]);
        case.storage.quantization = Some(Quantization::Int8);
        let error = relative_error(&forward_backward(&case, &case.plans()[0]).1, &exact);
        assert!(error > 1e-4 && error < 0.15, "{family} is off by {error}");
    }
}

#[test]
fn all_means_the_modules_that_it_means_in_llamafactory() {
    for family in GEMMAS {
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
fn an_adapter_may_have_lora_on_the_projections_that_sharing_layers_never_use() {
    let reference = reference_folder().join("gemma4");
    let open = |folder: &Path| Files::new(Grants::Everything).folder(folder).unwrap();
    let model = open(&reference.join("model"));
    let base = BaseModel::new(ModelSpec::read(&model).unwrap(), Some(TensorFiles::of_model(&model).unwrap())).unwrap();
    let file = fs::read(reference.join("adapter").join(ADAPTER_WEIGHTS)).unwrap();
    let is_accepted_with = |module: &str| {
        let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
        let name = format!("base_model.model.model.language_model.layers.3.self_attn.{module}.lora_A.weight");
        tensors.push((name, tensors[0].1.clone()));
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(ADAPTER_WEIGHTS), safetensors::serialize(tensors, None).unwrap()).unwrap();
        fs::copy(reference.join("adapter").join(ADAPTER_CONFIG), folder.path().join(ADAPTER_CONFIG)).unwrap();
        base.check(&[SavedAdapter::open(&open(folder.path())).unwrap()]).is_ok()
    };
    assert_eq!(["k_proj", "v_proj", "other_proj"].map(is_accepted_with), [true, true, false]);
}

#[test]
fn each_token_is_sampled_as_a_full_forward_scores_it() {
    for family in GEMMAS {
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

#[test]
fn greedy_tokens_are_those_of_transformers() {
    for family in GEMMAS {
        let mut case = Case::new(family, DType::F32);
        case.samples = true;
        let greedy = &read_json(case.folder.join("expected.json"))["greedy"];
        let [prompt, expected] =
            ["prompt_ids", "new_ids"].map(|key| serde_json::from_value::<Vec<u32>>(greedy[key].clone()).unwrap());
        let plan = &case.plans()[0];
        let completions = case.with_engine(&mut cpu(plan), plan, |engine| {
            let vocab_size = engine.model().vocab_size();
            let request = SampleRequest {
                prompts: &[prompt],
                max_new_tokens: expected.len(),
                params: SamplingParams { vocab_size, temperature: 0.0, top_k: None, top_p: 1.0 },
                policy: Policy::Initial,
                seed: 0,
                call: 0,
                first_prompt_number: 0,
            };
            engine.sample(&request, &mut |_: usize, _: &[u32]| Ok(false)).unwrap()
        });
        assert_eq!(completions[0].tokens, expected, "{family}");
    }
}
