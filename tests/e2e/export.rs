//! `data`, `export` and `chat`, and adapters that are merged.

use std::fs::File;

use serde_json::{Value, json};

use crate::budget::{bytes, with_large_model};
use crate::train::losses;
use crate::workdir::{Answer, Workdir};

/// Evaluates on the `tiny` dataset without training, and returns the loss.
pub fn eval_loss(work: &Workdir, keys: &str) -> f64 {
    let only = "do_train=false do_eval=true eval_dataset=tiny output_dir=scores overwrite_output_dir=true";
    work.train(&format!("{only} {keys}")).ok()["eval_loss"].as_f64().unwrap()
}

/// Runs `fthost ARGUMENTS` with `input` on its standard input, checks that it succeeds, and returns its output's lines.
pub fn lines(work: &Workdir, arguments: &str, input: &str) -> Vec<String> {
    work.write("../input", input);
    let output = work.fthost(arguments).stdin(File::open(work.path("../input")).unwrap()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect()
}

#[test]
fn a_merged_model_has_its_adapters_loss() {
    for family in ["llama3", "llama_lm_head", "qwen2", "mamba2"] {
        let work = Workdir::of(family);
        work.ask("export train.yaml export_dir=merged export_size=0.00005").ok();
        assert!(work.path("merged/model.safetensors.index.json").exists());
        work.ask("export train.yaml --export_dir merged --infer-dtype=float32").ok();
        let merged = eval_loss(&work, "model_name_or_path=merged adapter_name_or_path=null");
        assert!((merged - eval_loss(&work, "")).abs() < 1e-4, "{family}");
        assert_eq!(work.listing("merged").keys().filter(|name| name.starts_with("model")).count(), 1);
    }
}

#[test]
fn exporting_the_config_that_trained_says_that_its_result_is_not_used() {
    let work = Workdir::new();
    let mentions_result = |keys: &str| {
        let report = work.ask(&format!("export train.yaml export_dir=merged {keys}")).ok();
        report["notices"].to_string().contains("the adapter that was trained into output is not used")
    };
    assert!(!mentions_result(""));
    work.train("max_steps=1").ok();
    assert!(mentions_result(""));
    assert!(!mentions_result("adapter_name_or_path=output"));
}

#[test]
fn export_unties_a_trained_head_and_carries_the_templates_eos() {
    let work = Workdir::of("llama3");
    work.edit_json("model/tokenizer_config.json", json!({ "eos_token": "<|endoftext|>", "chat_template": null }));
    assert_eq!(work.json("model/config.json")["tie_word_embeddings"], true);
    work.train("adapter_name_or_path=null lora_target=lm_head,q_proj template=chatml").ok();
    work.ask("export train.yaml adapter_name_or_path=output export_dir=merged template=chatml infer_dtype=float32")
        .ok();
    assert_eq!(work.json("merged/config.json")["tie_word_embeddings"], false);
    for folder in ["output", "merged"] {
        assert_eq!(work.json(&format!("{folder}/tokenizer_config.json"))["eos_token"], "<|im_end|>");
    }
    assert_eq!(
        work.json("merged/generation_config.json")["eos_token_id"][0],
        work.json("merged/config.json")["eos_token_id"]
    );
    // With no `template` key, the exported chat template formats the rows.
    let merged = eval_loss(&work, "model_name_or_path=merged adapter_name_or_path=null template=null");
    assert!((merged - eval_loss(&work, "adapter_name_or_path=output template=chatml")).abs() < 1e-4);
}

#[test]
fn export_needs_less_memory_than_the_model_and_replaces_no_other() {
    let work = with_large_model();
    work.train("max_steps=1").ok();
    let export = |keys: &str| work.ask(&format!("export train.yaml adapter_name_or_path=trainer_output {keys}"));
    for (keys, file) in [("", "model.safetensors"), ("export_gguf=q8_0", "model-q8_0.gguf")] {
        let report = export(&format!("export_dir=merged --memory 70MiB {keys}")).ok();
        assert!(
            bytes(&report, "peak_bytes") <= 70 << 20
                && work.path("merged").join(file).metadata().unwrap().len() > 20 << 20
        );
    }
    export("export_dir=merged --memory 8MiB").fails(3, "over-budget", &["--memory"]);
    export("export_dir=model overwrite_output_dir=true").fails(2, "invalid", &["is read from"]);
    export("export_dir=adapter overwrite_output_dir=false").fails(2, "invalid", &["did not export"]);
    work.ask("export train.yaml adapter_name_or_path=adapter export_dir=other").fails(
        2,
        "invalid",
        &["lora_A", "shape"],
    );
    assert!(!work.path("other").exists());
}

/// LLaMA-Factory 0.9.5 logged these losses for the same keys. After a merge it initializes the new adapter differently,
/// so only the start of that run is compared.
#[test]
fn lora_plus_and_merged_adapters_take_llamafactorys_steps() {
    for (keys, expected) in [
        ("loraplus_lr_ratio=4", &[6.81929, 6.81929, 6.57899, 6.15233, 5.84133, 5.67221][..]),
        ("adapter_name_or_path=adapter,adapter", &[6.69645, 6.69645, 6.61371, 6.44602, 6.30847, 6.2306]),
        ("create_new_adapter=true", &[6.81929, 6.81929]),
    ] {
        let found = losses(&Workdir::new().train(&format!("learning_rate=1e-3 {keys}")).ok());
        assert!(found.len() == 6 && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 5e-4), "{keys}: {found:?}");
    }
}

#[test]
fn data_shows_the_rows_that_are_trained_in_file_order() {
    let work = Workdir::new();
    std::fs::remove_file(work.path("model/model.safetensors")).unwrap();
    let rows = |keys: &str| -> Vec<Value> {
        lines(&work, &format!("data train.yaml --json {keys}"), "")
            .iter()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    };
    let all = rows("");
    let kept = rows("val_size=2");
    assert_eq!(json!(all), work.json("expected.json")["llamafactory"]["examples"]);
    assert!(kept.len() == 4 && all.iter().filter(|row| kept.contains(row)).eq(&kept));
    assert!(lines(&work, "data train.yaml --rows 1", "").concat().contains("assistant⟦"));
    let shown = Answer::of(&mut work.fthost("data train.yaml cutoff_len=20")).stderr;
    assert!(shown.contains("cutoff_len 20 cut") && shown.contains("6 rows have 120 tokens"), "{shown}");
}

#[test]
fn chat_streams_what_it_would_give_whole_and_remembers_until_it_is_cleared() {
    let work = Workdir::new();
    let input = "Hello\nHello\nclear\nHello\nexit\nunheard";
    let keys = "do_sample=false max_new_tokens=6";
    let replies = lines(&work, &format!("chat train.yaml {keys} --json"), input);
    assert!(replies.len() == 3 && replies[0] == replies[2] && replies[0] != replies[1], "{replies:?}");
    let whole: Value = serde_json::from_str(&replies[0]).unwrap();
    let plain = |text: &str| text.replace(|letter: char| !letter.is_ascii_alphabetic(), "");
    let streamed = lines(&work, &format!("chat train.yaml {keys}"), "Hello").concat();
    let spelled: String = whole["text"]
        .as_str()
        .unwrap()
        .chars()
        .filter(|letter| *letter != '\n')
        .map(|letter| if letter.is_control() { letter.escape_default().to_string() } else { letter.into() })
        .collect();
    assert_eq!(plain(&streamed), plain(&spelled));
}

#[test]
fn markers_whose_embeddings_were_never_trained_are_named() {
    let work = Workdir::new();
    let mut weights = work.read("model/model.safetensors");
    let width = 4 * bytes(&work.json("model/config.json"), "hidden_size") as usize;
    let (header, tensors) = safetensors::SafeTensors::read_metadata(&weights).unwrap();
    let start = 8 + header + tensors.info("model.embed_tokens.weight").unwrap().data_offsets.0;
    weights[start..start + 3 * width].fill(0);
    work.write("model/model.safetensors", weights);
    let notices = work.train("max_steps=1").ok()["notices"].to_string();
    assert!(notices.contains("<|im_start|>, <|im_end|> look untrained") && notices.contains("instruct"), "{notices}");
}
