//! New tokens: `add_tokens`, `add_special_tokens` and `resize_vocab`, from training to export and chat.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::budget::bytes;
use crate::export::{eval_loss, lines};
use crate::guest::Guest;
use crate::tensors::{self, Stored};
use crate::train::{assert_same_metrics, losses};
use crate::workdir::{Workdir, merged, notices, repository};

/// The references' tokenizer has 320 tokens, so these get the ids 320 and 321.
const TOKENS: &str = "add_tokens=otter add_special_tokens=<|done|>";
const NEW_ADAPTER: &str = "adapter_name_or_path=null overwrite_output_dir=true";
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const SAVED_WEIGHTS: &str = "output/adapter_model.safetensors";

/// Returns a family's folder, with a dataset whose replies hold both new tokens.
fn with_new_tokens_in_data(family: &str) -> Workdir {
    let work = Workdir::of(family);
    let row = |instruction| json!({ "instruction": instruction, "input": "", "output": "otter<|done|>" });
    work.write("data/tiny.json", json!(["Hello", "Name an otter."].map(row)).to_string());
    work
}

/// Returns keys that add enough tokens to outgrow the embedding of every reference.
fn many_tokens() -> String {
    let fillers: Vec<_> = (0..20).map(|index| format!("<{index}>")).collect();
    format!("add_tokens={},otter add_special_tokens=<|done|>", fillers.join(","))
}

/// Returns the ids of the first training row.
fn first_row(work: &Workdir, keys: &str) -> Vec<Value> {
    let row: Value = serde_json::from_str(&lines(work, &format!("data train.yaml {keys} --json"), "")[0]).unwrap();
    row["input_ids"].as_array().unwrap().clone()
}

fn rows_of(matrix: &Stored) -> Vec<Vec<f32>> {
    assert_eq!(matrix.dtype, Dtype::F32);
    let values: Vec<_> = matrix.bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
    values.chunks(matrix.shape[1]).map(<[f32]>::to_vec).collect()
}

/// Exports what `arguments` name in f32, and returns the tensors.
fn exported(work: &Workdir, arguments: &str) -> tensors::Tensors {
    work.ask(&format!("export {arguments} export_dir=merged infer_dtype=float32")).ok();
    tensors::read(work, "merged/model.safetensors")
}

fn loss_of_export(work: &Workdir) -> f64 {
    eval_loss(work, "model_name_or_path=merged adapter_name_or_path=null")
}

#[test]
fn a_model_that_is_taught_a_new_token_says_it_in_chat_and_after_export() {
    for method in ["", "trainable_tokens=new"] {
        let work = with_new_tokens_in_data("llama");
        let schedule = "max_steps=40 gradient_accumulation_steps=1 learning_rate=2e-2 seed=7";
        let report = work.train(&format!("{NEW_ADAPTER} {TOKENS} {method} {schedule}")).ok();
        for notice in ["add_tokens switches resize_vocab on", "grows from 320 to 384 rows"] {
            assert!(notices(&report).contains(notice), "{}", notices(&report));
        }
        assert!(!notices(&report).contains("nothing trains"), "{}", notices(&report));

        // The adapter brings its tokens and its rows along, and naming the tokens again changes nothing.
        let with_keys = exported(&work, &format!("output {TOKENS}"));
        assert!(exported(&work, "output") == with_keys);
        assert_eq!(work.json("merged/config.json")["vocab_size"], 384);
        for folder in ["output", "merged"] {
            let reply = lines(&work, &format!("chat {folder} do_sample=false --json"), "Hello").remove(0);
            let reply: Value = serde_json::from_str(&reply).unwrap();
            assert_eq!((&reply["text"], &reply["stopped"]), (&json!("otter<|done|>"), &json!(true)), "{method}");

            let added = work.json(&format!("{folder}/tokenizer.json"))["added_tokens"].as_array().unwrap().clone();
            let summary = |token: &Value| json!([token["id"], token["content"], token["special"]]);
            let last_two: Vec<_> = added[added.len() - 2..].iter().map(summary).collect();
            assert_eq!(last_two, [json!([320, "otter", false]), json!([321, "<|done|>", true])]);
        }
    }
}

#[test]
fn new_rows_are_the_mean_of_the_old_ones_plus_noise_from_the_seed() {
    let work = Workdir::new();
    let original = exported(&work, "model");
    let other_seed = exported(&work, &format!("model {TOKENS} seed=1"));
    let grown = exported(&work, &format!("model {TOKENS}"));
    let mut noises = Vec::new();
    for name in [EMBEDDING, HEAD] {
        let old_rows = rows_of(&original[name]);
        let rows = rows_of(&grown[name]);
        assert!(rows.len() == 384 && rows[..320] == old_rows && grown[name] != other_seed[name]);
        let mean = |col: usize| old_rows.iter().map(|row| row[col]).sum::<f32>() / 320.0;
        let noise: Vec<_> = rows[320..].iter().flat_map(|row| (0..64).map(|col| row[col] - mean(col))).collect();
        let deviation = (noise.iter().map(|value| value * value).sum::<f32>() / noise.len() as f32).sqrt();
        assert!((deviation * 64_f32.sqrt() - 1.0).abs() < 0.05, "{deviation}");
        noises.push(noise);
    }
    assert!(noises[0].iter().zip(&noises[1]).any(|(a, b)| (a - b).abs() > 0.1));

    // Where the config says bf16, the rows are rounded to that. Saved adapters record only the seed, so every release
    // must draw these very values.
    work.edit_json("model/config.json", json!({ "torch_dtype": "bfloat16" }));
    let grown = exported(&work, &format!("model {TOKENS}"));
    assert_eq!(rows_of(&grown[EMBEDDING])[320][..3], [0.087_402_344, -0.164_062_5, 0.016_235_352]);
}

#[test]
fn gemmas_per_layer_table_grows_by_its_mean() {
    let work = Workdir::of("gemma4_text");
    let rows = rows_of(&exported(&work, &format!("model {}", many_tokens()))["model.embed_tokens_per_layer.weight"]);
    assert_eq!(work.json("merged/config.json")["vocab_size_per_layer_input"], 384);
    for (col, value) in rows[383].iter().enumerate() {
        let mean = rows[..331].iter().map(|row| row[col]).sum::<f32>() / 331.0;
        assert!((value - mean).abs() < 1e-6, "{value} and {mean}");
    }
}

#[test]
fn the_export_of_each_kind_of_model_has_the_loss_of_its_adapter() {
    for (family, size_key) in [
        ("llama3", "/vocab_size"),
        ("chatglm3", "/padded_vocab_size"),
        ("mamba2", "/vocab_size"),
        ("gemma4", "/text_config/vocab_size"),
        ("qwen2_vl", "/vocab_size"),
        ("qwen3_bnb", "/vocab_size"),
    ] {
        let work = with_new_tokens_in_data(family);
        for method in ["", "trainable_tokens=new"] {
            work.train(&format!("{NEW_ADAPTER} {} {method} max_steps=3 seed=7", many_tokens())).ok();
            exported(&work, "output");
            // Mamba-2's config has Python's spelling of an infinity, which is no JSON.
            let config = String::from_utf8(work.read("merged/config.json")).unwrap().replace("Infinity", "null");
            assert_eq!(
                serde_json::from_str::<Value>(&config).unwrap().pointer(size_key),
                Some(&json!(384)),
                "{family}"
            );
            let expected = eval_loss(&work, "adapter_name_or_path=output");
            assert!((loss_of_export(&work) - expected).abs() < 1e-4, "{family} {method}");
        }
    }
}

#[test]
fn tokens_that_fit_in_spare_rows_grow_nothing() {
    let work = with_new_tokens_in_data("qwen3_yarn");
    let report = work.train(&format!("{NEW_ADAPTER} {TOKENS} trainable_tokens=new")).ok();
    assert!(!notices(&report).contains("grows"), "{}", notices(&report));
    let original = rows_of(&exported(&work, "model")[EMBEDDING]);
    let trained = rows_of(&exported(&work, "output")[EMBEDDING]);
    let changed: Vec<_> = (0..323).filter(|id| original[*id] != trained[*id]).collect();
    assert_eq!((trained.len(), changed), (323, vec![320, 321]));
}

#[test]
fn a_later_run_keeps_the_tokens_and_may_add_more() {
    let work = with_new_tokens_in_data("llama");
    work.train(&format!("{NEW_ADAPTER} {TOKENS} trainable_tokens=new seed=7")).ok();
    let first_loss = eval_loss(&work, "adapter_name_or_path=output");
    let later = "adapter_name_or_path=output output_dir=later overwrite_output_dir=true";
    for keys in ["", TOKENS, "create_new_adapter=true"] {
        let report = work.train(&format!("{later} {keys}")).ok();
        assert!((losses(&report)[0] - first_loss).abs() < 1e-5, "{keys}");
        assert!(!notices(&report).contains("the tokenizer is that of the adapter"), "{}", notices(&report));
    }

    let more: Vec<_> = (0..70).map(|index| format!("<{index}>")).collect();
    let more = format!("create_new_adapter=true trainable_tokens=new add_tokens={}", more.join(","));
    let first_rows = rows_of(&exported(&work, "output")[HEAD]);
    work.train(&format!("{later} {more} learning_rate=0")).ok();
    let later_rows = rows_of(&exported(&work, "later")[HEAD]);
    assert!(later_rows.len() == 448 && later_rows[..384] == first_rows);

    // Whole matrices have the size that they were trained with.
    work.train(&format!("{NEW_ADAPTER} {TOKENS}")).ok();
    work.train(&format!("{later} {more}")).fails(2, "invalid", &["384 rows", "448", "fthost export"]);
    exported(&work, "output");
    work.train(&format!("{more} {NEW_ADAPTER} model_name_or_path=merged")).ok();
}

#[test]
fn a_run_with_new_tokens_resumes_to_the_same_bits_and_splits_over_two_workers() {
    let work = with_new_tokens_in_data("llama");
    let keys = format!("{NEW_ADAPTER} {TOKENS} trainable_tokens=new save_steps=3 gradient_accumulation_steps=1");
    let whole = work.train(&keys).ok();
    let resuming = format!("{keys} output_dir=again resume_from_checkpoint=output/checkpoint-3");
    work.train(&resuming).ok();
    assert!(work.read("again/adapter_model.safetensors") == work.read(SAVED_WEIGHTS));
    let split = work.train(&format!("{keys} output_dir=split --device cpu,cpu per_device_train_batch_size=1")).ok();
    assert_same_metrics(&split, &whole);

    work.train(&format!("{resuming} seed=1 data_seed=42")).fails(2, "invalid", &["384 rows from seed 42"]);
    work.train(&format!("{resuming} add_special_tokens=<|done|>,<|more|>")).fails(2, "invalid", &["<|more|> as 322"]);
}

#[test]
fn ref_model_gets_the_tokens_and_the_rows_that_the_policys_adapter_brings() {
    let work = with_new_tokens_in_data("llama");
    work.train(&format!("{NEW_ADAPTER} {TOKENS} trainable_tokens=new seed=7 max_steps=2")).ok();
    work.write("pairs.csv", "prompt,chosen,rejected\nHello,otter<|done|>,No.\n");
    let dpo = "stage=dpo dataset=pairs.csv adapter_name_or_path=output max_steps=1";
    // Without `ref_model`, the reference is the same base with the adapter switched off.
    let expected = losses(&work.train(&format!("{dpo} output_dir=own")).ok())[0];
    let found = losses(&work.train(&format!("{dpo} output_dir=named ref_model=model")).ok())[0];
    assert!((found - expected).abs() < 1e-5, "{found} and {expected}");
}

#[test]
fn new_tokens_that_nothing_trains_are_reported() {
    let work = with_new_tokens_in_data("llama");
    let notice = r#"nothing trains the new tokens \"otter\", \"<|done|>\""#;
    let continued = work.train(&format!("{TOKENS} max_steps=1")).ok();
    let with_other_target = work.train(&format!("{NEW_ADAPTER} {TOKENS} additional_target=norm max_steps=1")).ok();
    let without_head = work.train(&format!("{NEW_ADAPTER} {TOKENS} additional_target=embed_tokens max_steps=1")).ok();
    let export = work.ask(&format!("export model {TOKENS} export_dir=merged")).ok();
    for report in [continued, with_other_target, without_head, export] {
        assert!(notices(&report).contains(notice), "{}", notices(&report));
    }
}

#[test]
fn a_templates_stop_words_are_added_only_under_resize_vocab() {
    let work = Workdir::new();
    let keys = format!("{NEW_ADAPTER} template=llama3 max_steps=1");
    work.train(&keys).fails(2, "invalid", &["needs <|eot_id|>", "`resize_vocab: true`"]);
    work.train(&format!("{keys} resize_vocab=true add_tokens=otter")).ok();
    exported(&work, "output");
    assert_eq!(work.json("merged/tokenizer_config.json")["eos_token"], "<|eot_id|>");
    let stops = work.json("merged/generation_config.json")["eos_token_id"].clone();
    assert_eq!(stops.as_array().unwrap()[..2], [321, 322]);
}

#[test]
fn resize_vocab_gives_rows_to_a_tokenizer_that_has_outgrown_its_model() {
    let work = with_new_tokens_in_data("llama");
    work.edit_json("model/tokenizer_config.json", json!({ "additional_special_tokens": ["<|done|>"] }));
    work.train(NEW_ADAPTER).fails(2, "invalid", &["token 320", "resize_vocab"]);
    work.train(&format!("{NEW_ADAPTER} resize_vocab=true trainable_tokens=new")).ok();
    assert_eq!(exported(&work, "output")[HEAD].shape, [384, 64]);
}

#[test]
fn a_saved_sentencepiece_tokenizer_has_the_new_tokens() {
    let work = with_new_tokens_in_data("llama");
    fs::remove_file(work.path("model/tokenizer.json")).unwrap();
    let pieces = repository().join("tests/templates/spm-bpe/tokenizer.model");
    fs::copy(pieces, work.path("model/tokenizer.model")).unwrap();
    work.write("model/tokenizer_config.json", json!({ "tokenizer_class": "LlamaTokenizer" }).to_string());
    let keys = format!("{NEW_ADAPTER} template=default");
    let expected = first_row(&work, &format!("{keys} {TOKENS}"));
    exported(&work, &format!("model {TOKENS}"));
    assert_eq!(first_row(&work, &format!("{keys} model_name_or_path=merged")), expected);
    let declared = &work.json("merged/tokenizer_config.json")["added_tokens_decoder"];
    let last_id = expected.iter().filter_map(Value::as_u64).max().unwrap();
    assert_eq!(declared[last_id.to_string()]["content"], "<|done|>");
}

/// Rewrites the adapter in `output` as PEFT saves it, which is with no manifest and with the `copies` besides.
fn save_as_peft_does(work: &Workdir, copies: &[(&str, &Stored)]) {
    let mut saved = tensors::read(work, SAVED_WEIGHTS);
    saved.extend(copies.iter().map(|(name, tensor)| (format!("base_model.model.{name}"), (*tensor).clone())));
    tensors::write(work, SAVED_WEIGHTS, &saved);
    fs::remove_file(work.path("output/fthost.json")).unwrap();
}

#[test]
fn an_adapter_that_peft_saved_gives_the_size_and_its_frozen_rows() {
    let work = with_new_tokens_in_data("llama");
    let frozen = exported(&work, &format!("model {TOKENS} seed=7"));
    work.train(&format!("{NEW_ADAPTER} {TOKENS} seed=7 additional_target=embed_tokens")).ok();
    let expected = eval_loss(&work, "adapter_name_or_path=output");
    let trained = &tensors::read(&work, SAVED_WEIGHTS)[&format!("base_model.model.{EMBEDDING}")];
    let copies = [
        ("model.embed_tokens.original_module.weight", &frozen[EMBEDDING]),
        ("model.embed_tokens.modules_to_save.weight", trained),
        (HEAD, &frozen[HEAD]),
    ];
    save_as_peft_does(&work, &copies);
    for keys in ["", TOKENS] {
        assert_eq!(eval_loss(&work, &format!("adapter_name_or_path=output {keys}")), expected);
    }

    fs::remove_file(work.path("output/tokenizer.json")).unwrap();
    let export = |keys: &str| notices(&work.ask(&format!("export output export_dir=merged {keys}")).ok());
    assert!(export("").contains("its folder has no tokenizer"));
    assert!(!export(TOKENS).contains("new tokens"), "{}", export(TOKENS));

    let later = &format!("adapter_name_or_path=output output_dir=later learning_rate=0 {TOKENS}");
    work.train(later).fails(2, "invalid", &["frozen rows", "`create_new_adapter: true`"]);
    work.train(&format!("{later} create_new_adapter=true")).ok();
    exported(&work, "later");
    assert!((loss_of_export(&work) - expected).abs() < 1e-5);
}

#[test]
fn a_trainer_has_the_new_tokens_and_keeps_them() {
    let work = Workdir::new();
    let plain = json!({ "model_name_or_path": "model", "cutoff_len": 64, "output_dir": "saves/log" });
    let config = merged(plain.clone(), json!({ "add_special_tokens": "<|done|>", "trainable_tokens": "new" }));
    let batch = json!([{ "tokens": [5, 320, 320], "weights": [0, 1, 1] }]);
    let mut guest = Guest::with_trainer(&work, config.clone());
    assert_eq!(guest.call(json!(["encode", "<|done|>"])), json!([320]));
    // The frozen rows stay those of the first seed, and the saved adapter must say so.
    guest.call(json!(["reset", merged(config, json!({ "seed": 1 }))]));
    guest.call(json!(["forward_backward", batch]));
    guest.call(json!(["optim_step", 0.01]));
    guest.call(json!(["save", "saves/taught"]));
    let expected = guest.call(json!(["log_probs", batch]));
    for refused in [json!(["reset", plain]), json!(["reset", merged(plain.clone(), json!({ "add_tokens": "x y" }))])] {
        assert!(guest.attempt(refused)["error"]["message"].as_str().unwrap().contains("open another trainer"));
    }
    drop(guest);

    let mut guest =
        Guest::with_trainer(&work, merged(plain.clone(), json!({ "adapter_name_or_path": "saves/taught" })));
    assert_eq!(guest.call(json!(["log_probs", batch])), expected);
    assert_eq!(guest.call(json!(["decode", [320]])), "<|done|>");
    drop(guest);
    let refusal = Guest::with_trainer(&work, plain).attempt(json!(["load", "saves/taught"]));
    assert!(refusal["error"]["message"].as_str().unwrap().contains("other added tokens"), "{refusal}");
}

#[test]
fn a_trainer_whose_template_is_broken_saves_its_new_tokens() {
    let work = Workdir::new();
    work.write("model/chat_template.jinja", "{% for");
    let config = json!({
        "model_name_or_path": "model", "cutoff_len": 64, "output_dir": "saves/log",
        "add_special_tokens": "<|done|>", "trainable_tokens": "new",
    });
    Guest::with_trainer(&work, config).call(json!(["save", "saves/taught"]));
    let listed = work.json("saves/taught/tokenizer.json");
    assert_eq!(listed["added_tokens"].as_array().unwrap().last().unwrap()["content"], "<|done|>");
    assert_eq!(work.json("saves/taught/tokenizer_config.json")["added_tokens_decoder"]["320"]["content"], "<|done|>");
}

/// Loading this tokenizer takes several times the memory that a worker has before its plan is granted.
#[test]
fn the_plan_has_the_grown_size_without_weights_and_without_loading_the_tokenizer() {
    const SIZE: usize = 512_000;
    let work = Workdir::new();
    fs::remove_file(work.path("model/model.safetensors")).unwrap();
    work.edit_json("model/config.json", json!({ "vocab_size": SIZE }));
    let mut definition = work.json("model/tokenizer.json");
    let vocabulary = definition["model"]["vocab"].as_object_mut().unwrap();
    vocabulary.extend((vocabulary.len()..SIZE).map(|id| (format!("filler{id}"), json!(id))));
    work.write("model/tokenizer.json", definition.to_string());
    let plan = |keys: &str| work.ask(&format!("plan train.yaml {NEW_ADAPTER} {keys}")).ok();
    let grown = plan(&format!("{TOKENS} trainable_tokens=new"));
    assert_eq!(bytes(&grown, "parameters") - bytes(&plan(""), "parameters"), 2 * 64 * 64);
}

#[test]
fn descriptions_of_tokens_are_refused_by_name() {
    let work = Workdir::new();
    let parts = ["new_special_tokens_config", "add_special_tokens"];
    work.train("new_special_tokens_config=tokens.yaml").fails(2, "invalid", &parts);
    let report = work.train("init_special_tokens=desc_init max_steps=1").ok();
    assert!(notices(&report).contains("init_special_tokens ignored"), "{report}");
}
