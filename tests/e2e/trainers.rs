//! The numerical results of the `training` interface, called from a real guest.

use std::collections::BTreeSet;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::every_family::references_with;
use crate::guest::Guest;
use crate::models::{take_sentencepiece, write_model};
use crate::train::floats;
use crate::workdir::{Workdir, merged};

/// Returns a trainer's config for the family's model and its reference adapter, with `changes` applied.
pub fn adapter_config(changes: Value) -> Value {
    merged(
        json!({ "model_name_or_path": "model", "adapter_name_or_path": "adapter", "cutoff_len": 256, "output_dir": "saves/log" }),
        changes,
    )
}

pub fn list(values: &Value) -> &[Value] {
    values.as_array().unwrap_or_else(|| panic!("{values} is no list"))
}

pub fn numbers(values: &Value) -> Vec<f64> {
    list(values).iter().map(|value| value.as_f64().unwrap()).collect()
}

pub fn weighted(row: &Value) -> Value {
    json!({ "tokens": row["input_ids"], "weights": list(&row["labels"]).iter().map(|label| u8::from(*label != -100)).collect::<Vec<_>>() })
}

/// Returns the family's reference batch as examples, in which each label has weight one.
pub fn batch(work: &Workdir) -> Value {
    list(&work.json("batch.json")).iter().map(weighted).collect()
}

fn continued(prompt: &Value, completion: &Value) -> Value {
    let prompt = list(prompt);
    let tokens = list(&completion["tokens"]);
    json!({ "tokens": ([prompt, tokens].concat()), "weights": ([vec![0; prompt.len()], vec![1; tokens.len()]].concat()) })
}

#[track_caller]
pub fn assert_near(found: &Value, expected: &Value, limit: f64, label: &str) {
    let error = found.as_f64().zip(expected.as_f64()).map(|(found, expected)| (found - expected).abs());
    assert!(error.is_some_and(|error| error <= limit), "{label}: {found} against {expected}");
}

/// Checks each tensor of a saved file, times `factor`, against the tensor under `section` in the reference.
fn assert_tensors(work: &Workdir, (path, suffix, factor): (&str, &str, f64), section: &str, limit: f64) {
    let saved = work.read(path);
    let expected = work.read("expected.safetensors");
    let saved = SafeTensors::deserialize(&saved).unwrap();
    let expected = SafeTensors::deserialize(&expected).unwrap();
    let names: Vec<_> = expected.names().into_iter().filter_map(|name| name.strip_prefix(section)).collect();
    assert!(!names.is_empty());
    for name in names {
        let found = floats(&saved, &format!("{name}{suffix}"));
        let wanted = floats(&expected, &format!("{section}{name}"));
        let error: f64 = found.iter().zip(&wanted).map(|(found, wanted)| (factor * found - wanted).powi(2)).sum();
        let error = (error / wanted.iter().map(|value| value * value).sum::<f64>()).sqrt();
        assert!(error < limit, "{section}{name} is off by {error}");
    }
}

/// Takes the first optimizer step, and checks its gradient against the reference. The gradient is read from Adam's
/// first moment, which after one step is a tenth of the clipped gradient.
pub fn assert_gradient(work: &Workdir, guest: &mut Guest, section: &str) {
    let norm = guest.call(json!(["optim_step", 0.01]));
    let expected = &work.json("expected.json")[section]["grad_norm"];
    assert_near(&norm, expected, 1e-5 * expected.as_f64().unwrap(), section);
    guest.call(json!(["save", "saves/first"]));
    let factor = 10.0 * norm.as_f64().unwrap().max(1.0);
    assert_tensors(work, ("saves/first/optimizer.safetensors", ".exp_avg", factor), &format!("{section}.grad."), 1e-4);
}

pub fn assert_sampled_as_scored(guest: &mut Guest, prompts: &Value, completions: &Value, options: Value, limit: f64) {
    let examples: Value =
        list(prompts).iter().zip(list(completions)).map(|(prompt, found)| continued(prompt, found)).collect();
    let scores = guest.call(json!(["log_probs", examples, options]));
    for ((prompt, completion), scores) in list(prompts).iter().zip(list(completions)).zip(list(&scores)) {
        let sampled = list(&completion["log_probs"]);
        let scored = &list(scores)[list(prompt).len()..];
        assert_eq!(sampled.len(), scored.len());
        sampled
            .iter()
            .zip(scored)
            .for_each(|(sampled, scored)| assert_near(sampled, scored, limit, "a sampled log-probability"));
    }
}

/// Checks a trainer's log-probabilities, samples, gradients and AdamW steps against the family's reference data.
pub fn check_family(work: &Workdir, family: &str, flags: &str, keys: Value) {
    println!("{family}");
    let expected = work.json("expected.json");
    let batch = batch(work);
    let mut guest = Guest::start(work, flags);
    assert_eq!(guest.ask(json!(["open", adapter_config(keys), "t"])), true);
    let tensors = work.read("expected.safetensors");
    let scores = guest.call(json!(["log_probs", batch]));
    for (index, (example, scores)) in list(&batch).iter().zip(list(&scores)).enumerate() {
        let wanted = floats(&SafeTensors::deserialize(&tensors).unwrap(), &format!("lora.log_probs.{index}"));
        let (trained, others): (Vec<_>, Vec<_>) =
            list(scores).iter().zip(list(&example["weights"])).partition(|(_, weight)| **weight == 1);
        assert!(trained.len() == wanted.len() && others.iter().all(|(score, _)| **score == 0.0));
        trained.iter().zip(wanted).for_each(|((score, _), wanted)| assert_near(score, &json!(wanted), 1e-4, family));
    }

    let greedy = &expected["greedy"];
    let other = &batch[0]["tokens"];
    let prompts = json!([greedy["prompt_ids"], other, greedy["prompt_ids"], [7]]);
    let found = guest.call(json!(["sample", prompts, { "temperature": 0, "max_new_tokens": 12, "stop": [] }]));
    assert_eq!([&found[0]["tokens"], &found[2]["tokens"]], [&greedy["new_ids"]; 2]);
    let drawn = guest.call(json!(["sample", prompts, { "temperature": 1.5, "top_p": 0.9, "max_new_tokens": 6 }]));
    assert_sampled_as_scored(&mut guest, &prompts, &drawn, json!({}), 1e-4);

    for (step, wanted) in list(&expected["adamw"]["steps"]).iter().enumerate() {
        assert_near(
            &guest.call(json!(["cross_entropy", batch])),
            &wanted["loss"],
            if step == 0 { 1e-5 } else { 5e-4 },
            family,
        );
        match step {
            0 => assert_gradient(work, &mut guest, "lora"),
            _ => assert_near(
                &guest.call(json!(["optim_step", 0.01])),
                &wanted["grad_norm"],
                5e-4 * wanted["grad_norm"].as_f64().unwrap(),
                family,
            ),
        }
    }
    guest.call(json!(["save", "saves/last"]));
    assert_tensors(work, ("saves/last/adapter_model.safetensors", "", 1.0), "adamw.final.", 1e-2);
    assert!(guest.call(json!(["log_probs", batch, { "policy": "initial" }])) == scores);
}

#[test]
fn every_family_scores_trains_and_samples_as_transformers_does() {
    references_with("lora").iter().for_each(|family| check_family(&Workdir::of(family), family, "", json!({})));
}

#[test]
fn an_emulated_gpu_scores_trains_and_samples_every_family_as_transformers_does() {
    references_with("lora")
        .iter()
        .for_each(|family| check_family(&Workdir::of(family).with_gpus("8.0:2048"), family, "", json!({})));
}

#[test]
fn the_sdks_dpo_gives_the_reference_loss_and_gradient() {
    let work = Workdir::new();
    let expected = &work.json("expected.json")["dpo"];
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({})));
    let pairs: Value = list(&expected["pairs"])
        .iter()
        .map(|pair| json!([weighted(&pair["chosen"]), weighted(&pair["rejected"])]))
        .collect();
    assert_near(&guest.call(json!(["dpo", pairs, expected["beta"]]))["loss"], &expected["loss"], 1e-5, "dpo");
    assert_gradient(&work, &mut guest, "dpo");
}

#[test]
fn the_policy_gradient_is_cross_entropys_until_it_is_clipped() {
    let work = Workdir::new();
    let batch = batch(&work);
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({})));
    let scores = guest.call(json!(["log_probs", batch]));
    let old = |shift: f64| -> Value {
        let trained = |scores| {
            numbers(scores).into_iter().filter(|score| *score != 0.0).map(|score| score - shift).collect::<Value>()
        };
        list(&scores).iter().map(trained).collect()
    };
    let norm = work.json("expected.json")["lora"]["grad_norm"].as_f64().unwrap();
    let twice = 2_f64.ln();
    for (shift, advantage, loss, factor) in
        [(twice, 1, -1.2, 0.0), (twice, -1, 2.0, 2.0), (-twice, -1, 0.8, 0.0), (-twice, 1, -0.5, 0.5)]
    {
        let found = guest.call(json!(["policy_gradient", batch, old(shift), [advantage, advantage, advantage]]));
        assert_near(&found, &json!(loss), 1e-5, "the loss");
        assert_near(&guest.call(json!(["optim_step", 0])), &json!(factor * norm), 1e-4, "the norm");
    }
    guest.call(json!(["policy_gradient", batch, old(0.0), [1, 1, 1]]));
    guest.call(json!(["discard_gradient"]));
    assert_eq!(guest.call(json!(["optim_step", 1])), 0.0);
}

#[test]
fn a_batch_of_any_size_is_split_inside_the_plan() {
    let work = Workdir::new();
    let small = batch(&work);
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({ "cutoff_len": 128 })));
    let (large, expected): (Value, _) =
        (list(&small).iter().cycle().take(1950).cloned().collect(), &work.json("expected.json")["lora"]);
    assert_near(&guest.call(json!(["cross_entropy", large])), &expected["loss"], 1e-5, "the loss");
    assert_near(&guest.call(json!(["optim_step", 0])), &expected["grad_norm"], 1e-3, "the norm");
    let completions = guest.call(json!(["sample", vec![vec![5; 120]; 600], { "stop": [] }]));
    assert!(list(&completions).iter().all(|found| list(&found["tokens"]).len() == 8 && found["finish"] == "length"));
    assert_eq!(list(&completions).iter().map(|found| found["tokens"].to_string()).collect::<BTreeSet<_>>().len(), 600);
    let planned = guest.call(json!(["info"]))["planned_bytes"].as_u64();
    assert!(crate::processes::memory(guest.worker(), "VmHWM:") <= planned);
}

/// The prompts and their room for completions are twice what the broker sends to a worker at once.
#[test]
fn an_emulated_gpu_samples_256_sequences_of_cutoff_len_in_one_step() {
    let mut work = Workdir::new().with_gpus("8.0:2048");
    work.set_preamble("export FTHOST_CUDA_PROFILE=1");
    let greedy = &work.json("expected.json")["greedy"];
    let first_id = &greedy["new_ids"][0];
    let keys = json!({ "cutoff_len": 512, "memory_budget": "2GiB", "sampling_width": 256 });
    let mut guest = Guest::with_trainer(&work, adapter_config(keys));
    let prompts = vec![&greedy["prompt_ids"]; 256];
    let found = guest.call(json!(["sample", prompts, { "temperature": 0, "stop": [first_id] }]));
    assert!(list(&found).len() == 256 && list(&found).iter().all(|found| found["tokens"] == json!([first_id])));
    let (_, stderr) = guest.finish();
    let launches: Vec<_> = stderr.lines().filter(|line| line.contains("kernel sample_tokens:")).collect();
    assert!(matches!(launches[..], [only] if only.contains(": 1 calls")), "{stderr}");
}

#[test]
fn only_sampling_width_lets_a_trainer_take_its_whole_budget_for_a_kv_cache() {
    let work = Workdir::new();
    let second_trainer_opens = |width: Option<u64>| {
        let mut guest = Guest::start(&work, "--memory 400MiB");
        let keys = json!({ "cutoff_len": 2048, "memory_budget": "400MiB", "sampling_width": width });
        assert_eq!(guest.ask(json!(["open", adapter_config(keys), "policy"])), true);
        let teacher = adapter_config(json!({ "cutoff_len": 2048, "do_train": false, "memory_budget": "200MiB" }));
        guest.ask(json!(["open", teacher, "teacher"])) == true
    };
    assert!(second_trainer_opens(None));
    assert!(!second_trainer_opens(Some(256)));
}

/// A lean plan samples each part of a call by itself. A wide one gathers several, and this call fills its queue once.
#[test]
fn a_large_call_gives_the_same_completions_however_its_parts_are_gathered() {
    let work = Workdir::new();
    let prompts: Value = (0..2400).map(|n| json!([n % 300, n / 1200])).collect();
    let options = json!({ "seed": 5, "stop": Vec::from_iter(0..64) });
    let wide = json!({ "cutoff_len": 128, "memory_budget": "1GiB", "sampling_width": 256 });
    let runs = [("cpu", json!({ "cutoff_len": 128 })), ("cpu", wide.clone()), ("cpu,cpu", wide)];
    let [lean, wide, on_two_devices] = runs.map(|(devices, keys)| {
        let mut guest = Guest::start(&work, &format!("--device {devices}"));
        assert_eq!(guest.ask(json!(["open", adapter_config(keys), "t"])), true);
        let found = guest.call(json!(["sample", prompts, options]));
        list(&found).iter().map(|found| json!([found["tokens"], found["text"]])).collect::<Vec<_>>()
    });
    assert_eq!(lean.len(), 2400);
    // Rounding differs with the width of a step, and may tip a rare draw the other way.
    for other in [wide, on_two_devices] {
        let equal = lean.iter().zip(&other).filter(|(one, other)| one == other).count();
        assert!(other.len() == 2400 && equal >= 2395, "{equal} of {}", other.len());
    }
}

#[test]
fn samples_follow_the_distribution_that_the_options_describe() {
    let work = Workdir::new();
    work.write("model/generation_config.json", r#"{"do_sample": false, "top_k": 1, "temperature": 0.1}"#);
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({})));
    let vocab = guest.call(json!(["info"]))["vocab_size"].as_u64().unwrap();
    let every: Value = (0..vocab).map(|id| json!({ "tokens": [9, 8, id], "weights": [0, 0, 1] })).collect();
    for (temperature, top_k, top_p) in [(1.0, vocab, 1.0), (0.5, 6, 1.0), (0.3, vocab, 0.7)] {
        let scores = guest.call(json!(["log_probs", every, { "temperature": temperature }]));
        let mut ranked: Vec<_> = list(&scores).iter().map(|scores| numbers(scores)[2].exp()).zip(0_u64..).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut mass = 0.0;
        let kept = ranked
            .into_iter()
            .take(top_k as usize)
            .take_while(|(share, _)| (mass < top_p).then(|| mass += share).is_some());
        let (kept, draws): (Vec<_>, _) = (kept.collect(), 4000);

        let options =
            json!({ "temperature": temperature, "top_k": top_k, "top_p": top_p, "max_new_tokens": 1, "seed": 1 });
        let found = guest.call(json!(["sample", vec![[9, 8]; draws], options]));
        let count = |id: u64| list(&found).iter().filter(|found| found["tokens"][0] == id).count();
        assert_eq!(kept.iter().map(|(_, id)| count(*id)).sum::<usize>(), draws);
        for (share, id) in kept {
            let expected = draws as f64 * share / mass;
            assert!(
                (count(id) as f64 - expected).abs() < 5.0 * expected.sqrt() + 2.0,
                "{id}: {} of {expected}",
                count(id)
            );
        }
    }
}

#[test]
fn seeds_stops_and_policies_do_what_the_contract_says() {
    let work = Workdir::new();
    let greedy = &work.json("expected.json")["greedy"];
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({})));
    let prompts = json!([greedy["prompt_ids"], [3, 4]]);
    let mut sample = |options| guest.call(json!(["sample", prompts, merged(json!({ "max_new_tokens": 12 }), options)]));
    assert!(sample(json!({ "seed": 3 })) == sample(json!({ "seed": 3 })) && sample(json!({})) != sample(json!({})));
    assert_ne!(sample(json!({ "seed": 3 })), sample(json!({ "seed": 4 })));

    let [by_id, by_text] =
        [json!(31), json!("t=")].map(|stop| sample(json!({ "temperature": 0, "stop": [stop] }))[0].clone());
    let ids = &list(&greedy["new_ids"])[..3];
    assert_eq!(json!([by_id["tokens"], by_id["text"], by_id["finish"]]), json!([ids, "4t", "stop"]));
    assert_eq!(json!([by_text["tokens"], by_text["text"], by_text["finish"]]), json!([ids, "4", "stop"]));

    let bare = sample(json!({ "policy": "base" }));
    assert_sampled_as_scored(&mut guest, &prompts, &bare, json!({ "policy": "base" }), 1e-4);
    let scores: Vec<_> =
        list(&guest.call(json!(["log_probs", batch(&work), { "policy": "base" }]))).iter().flat_map(numbers).collect();
    let loss = -scores.iter().sum::<f64>() / scores.iter().filter(|score| **score != 0.0).count() as f64;
    assert_near(&json!(loss), &work.json("expected.json")["lora"]["loss_without_adapter"], 1e-5, "base");
}

#[test]
fn bf16_and_quantized_models_sample_as_they_score() {
    for (family, bits, gpus) in
        [("qwen3", 4, false), ("mamba2", 8, false), ("head64", 8, true), ("mamba2_groups", 4, true)]
    {
        let work = if gpus { Workdir::of(family).with_gpus("8.0:2048") } else { Workdir::of(family) };
        let mut guest = Guest::with_trainer(&work, adapter_config(json!({ "bf16": true, "quantization_bit": bits })));
        let prompts = json!([[1, 2, 3], batch(&work)[1]["tokens"]]);
        let drawn = guest.call(json!(["sample", prompts, { "max_new_tokens": 8 }]));
        assert_sampled_as_scored(&mut guest, &prompts, &drawn, json!({}), 0.4);
    }
}

#[test]
fn an_id_that_is_only_padding_is_never_sampled() {
    let work = Workdir::new();
    write_model(&work, &merged(work.json("model/config.json"), json!({ "vocab_size": 2048 })), "F32");
    let mut guest = Guest::with_trainer(&work, json!({ "model_name_or_path": "model", "cutoff_len": 32 }));
    let found = guest.call(json!(["sample", vec![[1]; 8], { "temperature": 100, "stop": [] }]));
    let largest = list(&found).iter().flat_map(|found| numbers(&found["tokens"])).fold(0.0, f64::max);
    assert!((300.0..320.0).contains(&largest), "{largest}");
}

#[test]
fn rows_and_chats_are_encoded_as_a_run_would() {
    let work = Workdir::new();
    let expected = work.json("expected.json");
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({ "template": "chatml", "dataset": "tiny" })));
    let rows = guest.call(json!(["examples", "train"]));
    for (index, row) in list(&expected["llamafactory"]["examples"]).iter().enumerate() {
        let more = json!({ "truncated": false, "rejected": null, "columns": work.json("data/tiny.json")[index] });
        assert_eq!(numbers(&rows[index]["weights"]), numbers(&weighted(row)["weights"]));
        assert_eq!(rows[index], merged(json!({ "tokens": row["input_ids"], "weights": rows[index]["weights"] }), more));
    }
    assert_eq!(list(&guest.call(json!(["examples", "train", 4, 99]))), &list(&rows)[4..]);

    let user = |text: &Value| json!(["encode_chat", [{ "role": "user", "content": text }]]);
    let prompt = guest.call(user(&expected["greedy"]["message"]))["tokens"].clone();
    assert_eq!(prompt, expected["greedy"]["prompt_ids"]);
    let text = guest.call(json!(["decode", prompt]));
    assert_eq!(text, "<|im_start|>user\nCount to 3.<|im_end|>\n<|im_start|>assistant\n");
    assert_eq!(guest.call(json!(["encode", text])), prompt);
    assert!(list(&guest.call(user(&json!("9 ".repeat(300))))["tokens"]).len() > 300);

    work.write(
        "pairs.jsonl",
        r#"{"instruction": "Count to 3.", "chosen": "1 2 3", "rejected": "No"}"#.repeat(4).replace("}{", "}\n{"),
    );
    let pairs = json!({ "file_name": "../pairs.jsonl", "ranking": true, "columns": { "prompt": "instruction", "chosen": "chosen", "rejected": "rejected" } });
    work.edit_json("data/dataset_info.json", json!({ "pairs": pairs }));
    guest.call(json!(["reset", adapter_config(json!({ "template": "chatml", "dataset": "pairs", "val_size": 1 }))]));
    assert_eq!(guest.call(json!(["info"]))["rows"], json!({ "train": 3, "eval": 1 }));
    let pair = &guest.call(json!(["examples", "eval"]))[0];
    for (example, reply) in [(pair, "1 2 3"), (&pair["rejected"], "No")] {
        assert_eq!(
            guest.call(json!(["decode", example["tokens"]])),
            format!("{}{reply}<|im_end|>\n", text.as_str().unwrap())
        );
        assert_eq!(numbers(&example["weights"]).iter().position(|weight| *weight == 1.0), Some(list(&prompt).len()));
    }
    work.train("dataset=pairs").fails(2, "invalid", &["ranking"]);
}

#[test]
fn sentencepiece_completions_keep_their_space_and_stop_among_single_bytes() {
    let work = Workdir::new();
    write_model(&work, &merged(work.json("model/config.json"), json!({ "vocab_size": 448 })), "F32");
    take_sentencepiece(&work, json!({ "tokenizer_class": "LlamaTokenizer" }));
    let mut guest = Guest::with_trainer(
        &work,
        json!({ "model_name_or_path": "model", "cutoff_len": 64, "lora_target": "lm_head,down_proj,v_proj", "lora_rank": 32 }),
    );
    let tokens = guest.call(json!(["encode", "the a 鱻龘\u{1}龥 the"]));
    let prompt = guest.call(json!(["encode", "the"]));
    let batch = json!([continued(&prompt, &json!({ "tokens": list(&tokens)[list(&prompt).len()..] }))]);
    for _ in 0..150 {
        guest.call(json!(["cross_entropy", batch]));
        guest.call(json!(["optim_step", 0.01]));
    }
    let found = &guest.call(json!(["sample", [prompt], { "temperature": 0, "stop": ["\u{1}"] }]))[0];
    assert_eq!(json!([found["text"], found["finish"]]), json!([" a 鱻龘", "stop"]));
    assert_eq!(guest.call(json!(["decode", [list(&found["tokens"]).last()]])), "\u{1}");
}
