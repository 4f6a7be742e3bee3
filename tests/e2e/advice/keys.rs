//! Advice about keys and files.

use serde_json::json;

use crate::train::losses;
use crate::workdir::Workdir;

const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a2146\nsize 12345\n";

#[test]
fn the_hint_for_another_tools_key_changes_what_is_trained() {
    let work = Workdir::new();
    let whole = work.train("max_steps=1 output_dir=whole").ok();
    work.train("max_seq_length=24 lora_r=4 load_in_4bit=true pissa_init=true optim=adamw_8bit").fails(
        2,
        "invalid",
        &["mean \"cutoff_len\"", "mean \"lora_rank\"", "`quantization_bit: 4`", "pissa_init", "adamw_8bit"],
    );
    let ignored = work.train("max_steps=1 max_length=24 output_dir=ignored").ok();
    assert!(ignored["notices"].to_string().contains("max_length ignored: cutoff_len"), "{ignored}");
    let cut = work.train("max_steps=1 cutoff_len=24").ok();
    assert!(ignored["tokens"] == whole["tokens"] && cut["tokens"].as_u64() < whole["tokens"].as_u64());
}

#[test]
fn all_wrong_names_in_a_datasets_entry_are_named_at_once() {
    let work = Workdir::new();
    work.train("dataset=wiki").fails(2, "invalid", &["has no dataset \"wiki\"; it has tiny"]);
    for (mut entry, named) in [
        (json!({ "cloud_file_name": "a", "script_url": "b" }), "cloud_file_name, script_url are not supported"),
        (json!({ "columns": { "kto_tag": "a", "label": "b" } }), r#""kto_tag", "label" are not supported"#),
        (json!({ "tags": { "rol_tag": "a", "speaker": "b" } }), r#"(did you mean "role_tag"?), "speaker" are unknown"#),
    ] {
        entry["file_name"] = json!("tiny.json");
        work.write("data/dataset_info.json", json!({ "tiny": entry }).to_string());
        work.train("").fails(2, "invalid", &[named]);
    }
}

#[test]
fn a_cutoff_len_past_the_context_gets_a_warning() {
    let work = Workdir::new();
    for command in ["plan", "data", "train"] {
        let warns = |cutoff_len: usize| {
            let answer = work.ask(&format!("{command} train.yaml overwrite_output_dir=true cutoff_len={cutoff_len}"));
            assert_eq!(answer.code, 0, "{answer:?}");
            answer.stderr.contains("past the model's context of 256 tokens")
        };
        assert!(warns(257) && !warns(256), "{command}");
    }
}

#[test]
fn any_git_lfs_pointer_is_called_one() {
    for file in [
        "train.yaml",
        "model/config.json",
        "model/model.safetensors",
        "model/tokenizer.json",
        "model/tokenizer_config.json",
        "model/chat_template.jinja",
        "adapter/adapter_config.json",
        "adapter/adapter_model.safetensors",
        "data/dataset_info.json",
        "data/tiny.json",
    ] {
        let work = Workdir::new();
        work.write(file, POINTER);
        work.train("").fails(2, "invalid", &[&format!("{file}: is a Git LFS pointer"), "git lfs pull"]);
    }
    let work = Workdir::new();
    work.write("guest.wasm", POINTER);
    work.ask("run guest.wasm").fails(2, "invalid", &["guest.wasm: is a Git LFS pointer"]);
}

#[test]
fn a_pointer_that_is_not_needed_is_neither_refused_nor_copied() {
    let work = Workdir::new();
    work.write("model/tokenizer.model", POINTER);
    work.write("model/pytorch_model.bin", POINTER);
    work.train("max_steps=1").ok();
    assert!(!work.path("output/tokenizer.model").exists());
}

#[test]
fn mistral_has_a_window_only_on_its_sliding_layers() {
    let first_loss = |changes| {
        let work = Workdir::of("mistral");
        work.edit_json("model/config.json", changes);
        losses(&work.train("max_steps=1").ok())[0]
    };
    let [sliding, full] = ["sliding_attention", "full_attention"];
    let everywhere = first_loss(json!({}));
    let nowhere = first_loss(json!({ "sliding_window": null }));
    assert_eq!(first_loss(json!({ "layer_types": [sliding, sliding] })), everywhere);
    assert_eq!(first_loss(json!({ "layer_types": [full, full] })), nowhere);
    assert!(![everywhere, nowhere].contains(&first_loss(json!({ "layer_types": [full, sliding] }))));
}
