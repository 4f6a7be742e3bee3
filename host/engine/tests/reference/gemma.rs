//! Tests of Gemma's files and adapters. `parity` holds the references to transformers and PEFT.

use std::fs;
use std::path::Path;

use fthost_backend::{DType, Quantization};
use fthost_engine::SampleRequest;
use fthost_model::{ADAPTER_WEIGHTS, SamplingParams};
use fthost_types::Policy;
use safetensors::SafeTensors;

use crate::case::{Case, cpu, forward_backward, open_adapter, open_base, read_json, reference_folder, relative_error};
use crate::edited::{TOLERANCE, copy_of, log_prob_error, rename_tensors};

const GEMMAS: [&str; 5] = ["gemma3_text", "gemma3", "gemma4_text", "gemma4", "gemma4_moe"];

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
fn an_adapter_may_have_lora_on_the_projections_that_sharing_layers_never_use() {
    let reference = reference_folder().join("gemma4");
    let base = open_base(&reference);
    let file = fs::read(reference.join("adapter").join(ADAPTER_WEIGHTS)).unwrap();
    let is_accepted_with = |module: &str| {
        let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
        let name = format!("base_model.model.model.language_model.layers.3.self_attn.{module}.lora_A.weight");
        tensors.push((name, tensors[0].1.clone()));
        let copy = copy_of("gemma4");
        let weights = copy.path().join("adapter").join(ADAPTER_WEIGHTS);
        fs::write(weights, safetensors::serialize(tensors, None).unwrap()).unwrap();
        base.check(&[open_adapter(copy.path())]).is_ok()
    };
    assert_eq!(["k_proj", "v_proj", "other_proj"].map(is_accepted_with), [true, true, false]);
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

/// Google's files hold those projections, and transformers leaves them out when it saves the model again.
#[test]
fn the_projections_that_sharing_layers_never_use_do_not_tell_one_model_from_another() {
    let fingerprint_without = |ending: &str| {
        let copy = copy_of("gemma4");
        rename_tensors(&copy.path().join("model"), |name| (!name.ends_with(ending)).then(|| name.to_owned()));
        let size = fs::metadata(copy.path().join("model/model.safetensors")).unwrap().len();
        assert!(size < fs::metadata(reference_folder().join("gemma4/model/model.safetensors")).unwrap().len() - 500);
        open_base(copy.path()).fingerprint().unwrap()
    };
    let whole = open_base(&reference_folder().join("gemma4")).fingerprint().unwrap();
    assert_eq!(fingerprint_without("layers.3.self_attn.k_proj.weight"), whole);
    assert_ne!(fingerprint_without("layers.0.self_attn.k_proj.weight"), whole);
}

/// transformers saves a model without its head that way.
#[test]
fn the_names_of_the_per_layer_inputs_may_lack_the_models_prefix_like_all_others() {
    let unprefixed = |name: &str| Some(name.strip_prefix("model.").unwrap_or(name).to_owned());
    assert!(log_prob_error("gemma4_text", |model: &Path| rename_tensors(model, unprefixed)) < TOLERANCE);
}
