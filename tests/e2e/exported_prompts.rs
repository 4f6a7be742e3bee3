//! An export and a chat give the model the tokens and the prompts that its adapter was trained with.

use std::fs;

use serde_json::{Value, json};

use crate::export::{eval_loss, lines};
use crate::workdir::{Workdir, notices};

/// Returns the tokenized rows that `fthost data` prints for `model`. It uses no config file, so only `keys` and the
/// model's own files decide the template.
fn rows(work: &Workdir, model: &str, keys: &str) -> Vec<String> {
    lines(work, &format!("data model_name_or_path={model} dataset=tiny --json {keys}"), "")
}

#[test]
fn an_adapters_folder_is_enough_to_export_and_chat_as_it_was_trained() {
    for template in ["template=null", "template=chatml", "template=vicuna"] {
        let work = Workdir::new();
        let keys = format!("{template} default_system=Classify.");
        work.train(&format!("{keys} max_steps=3")).ok();
        let report = work.ask("export output export_dir=merged infer_dtype=float32").ok();
        assert_eq!(report["notices"], json!([]));
        assert_eq!(rows(&work, "merged", ""), rows(&work, "model", &keys), "{template}");

        let trained = eval_loss(&work, &format!("adapter_name_or_path=output {keys}"));
        for unsaid in ["adapter_name_or_path=output", "model_name_or_path=merged adapter_name_or_path=null"] {
            assert!(
                (eval_loss(&work, &format!("{unsaid} template=null")) - trained).abs() < 1e-4,
                "{template} {unsaid}"
            );
        }
        let reply = |start: &str| lines(&work, &format!("chat {start} do_sample=false max_new_tokens=8 --json"), "Hi");
        let expected = reply(&format!("train.yaml adapter_name_or_path=output {keys}"));
        assert_eq!([reply("output"), reply("merged")], [expected.clone(), expected]);

        let report = work.ask("export output export_dir=merged default_system=Other.").ok();
        assert!(notices(&report).contains("overrides what the adapter was trained with"), "{report}");
        assert_eq!(rows(&work, "merged", ""), rows(&work, "model", &format!("{template} default_system=Other.")));
    }
}

#[test]
fn a_models_own_template_gives_way_to_the_trained_one_once_tools_are_trained() {
    let work = Workdir::new();
    work.write("data/tools.json", r#"{"prompt": "a", "completion": "b", "tools": [{"name": "f"}]}"#);
    for (dataset, is_replaced) in [("tiny", false), ("tools.json", true)] {
        work.train(&format!(
            "dataset={dataset} template=qwen3_nothink cutoff_len=1024 max_steps=1 overwrite_output_dir=true"
        ))
        .ok();
        work.ask("export output export_dir=merged").ok();
        assert_eq!(work.path("merged/chat_template.jinja").exists(), is_replaced);
        let keys = format!("dataset={dataset}");
        assert_eq!(rows(&work, "merged", &keys), rows(&work, "model", &format!("{keys} template=qwen3_nothink")));
    }
}

#[test]
fn training_on_without_the_system_text_names_it() {
    let work = Workdir::new();
    work.train("default_system=Pirate. stop_at_step=2").ok();
    work.train("").fails(2, "invalid", &["default_system was \"Pirate.\""]);
    let further = work.train("adapter_name_or_path=output output_dir=further max_steps=1").ok();
    assert!(notices(&further).contains("default_system \\\"Pirate."), "{further}");
}

#[test]
fn an_adapter_that_was_trained_on_top_of_another_is_exported_with_both() {
    let work = Workdir::new();
    work.train("create_new_adapter=true").ok();
    work.ask("export output export_dir=merged infer_dtype=float32").ok();
    let merged = eval_loss(&work, "model_name_or_path=merged adapter_name_or_path=null");
    assert!((merged - eval_loss(&work, "adapter_name_or_path=adapter,output")).abs() < 1e-4);
    for wrong in ["train.yaml adapter_name_or_path=output", "output adapter_name_or_path=null"] {
        let alone = work.ask(&format!("export {wrong} export_dir=alone")).ok();
        assert!(notices(&alone).contains("trained on top of the adapters"), "{alone}");
    }
    let twice = work.ask("export output model_name_or_path=merged export_dir=twice").ok();
    assert!(notices(&twice).contains("trained on other weights"), "{twice}");
}

#[test]
fn an_adapters_own_tokens_and_templates_are_trained_and_exported() {
    let work = Workdir::new();
    let mut config = work.json("model/tokenizer_config.json");
    let source = config["chat_template"].as_str().unwrap().to_owned();
    config["extra_special_tokens"] = json!(["<plan>"]);
    work.write("adapter/tokenizer_config.json", config.to_string());
    // The last eight tokens make room for the new one.
    let mut definition = work.json("model/tokenizer.json");
    definition["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id.as_u64() < Some(312));
    let merges = definition["model"]["merges"].as_array_mut().unwrap();
    merges.truncate(merges.len() - 8);
    work.write("adapter/tokenizer.json", definition.to_string());
    work.write("adapter/chat_template.jinja", &source);
    fs::create_dir(work.path("adapter/additional_chat_templates")).unwrap();
    work.write("adapter/additional_chat_templates/tool_use.jinja", format!("{{{{ tools | length }}}}{source}"));
    work.write("data/plan.json", r#"{"prompt": "<plan>", "completion": "a", "tools": [{"name": "f"}]}"#);

    work.ask("export train.yaml template=null export_dir=merged").ok();
    let expected = rows(&work, "model", "dataset=plan.json adapter_name_or_path=adapter");
    assert_eq!(rows(&work, "merged", "dataset=plan.json"), expected);
    assert!(expected[0].contains(",312,"), "{expected:?}");
    let shown = lines(&work, "data model_name_or_path=merged dataset=plan.json", "").concat();
    assert!(shown.contains("1<|im_start|>user"), "{shown}");
    assert!(notices(&work.train("max_steps=1").ok()).contains("the tokenizer is that of the adapter"));

    // The token now differs from the model's only by its declaration, and fthost has saved the adapter.
    work.write("model/tokenizer.json", definition.to_string());
    assert!(rows(&work, "model", "dataset=plan.json adapter_name_or_path=output")[0].contains(",312,"));
}

#[test]
fn an_export_says_when_it_has_no_adapter_and_refuses_an_eos_that_the_model_lacks() {
    let work = Workdir::new();
    let report = work.ask("export model export_dir=plain").ok();
    assert!(notices(&report).contains("no adapter is named"), "{report}");
    work.ask("export data export_dir=m").fails(2, "invalid", &["has neither adapter_config.json nor config.json"]);
    work.edit_json("adapter/adapter_config.json", json!({ "base_model_name_or_path": "./moved" }));
    work.ask("export adapter export_dir=m").fails(2, "invalid", &["./moved", "model_name_or_path="]);

    let many: Vec<_> = (0..20).map(|number| format!("<|extra{number}|>")).collect();
    let decoder = many.iter().zip(312..).map(|(text, id)| (format!("{id}"), json!({ "content": text })));
    let changes = json!({ "added_tokens_decoder": Value::from_iter(decoder), "eos_token": many[19] });
    work.edit_json("model/tokenizer_config.json", changes);
    for format in ["", "export_gguf=f16"] {
        let keys = format!("template=default export_dir=m {format}");
        work.ask(&format!("export train.yaml {keys}")).fails(2, "invalid", &["<|extra19|>", "past the model's 320"]);
        assert!(!work.path("m").exists());
    }
}

/// Returns the first byte of a key's value in a GGUF file. The value follows the key and four bytes of type.
fn gguf_byte(file: &[u8], key: &str) -> u8 {
    let at = file.windows(key.len()).position(|found| found == key.as_bytes()).unwrap();
    file[at + key.len() + 4]
}

#[test]
fn a_gguf_file_begins_and_ends_a_prompt_as_training_did() {
    let work = Workdir::new();
    work.edit_json("model/tokenizer_config.json", json!({ "bos_token": "<|im_start|>", "eos_token": "<|endoftext|>" }));
    for (template, adds_bos, eos) in [("llama2", 1, 0), ("default", 0, 0), ("chatml", 0, 2)] {
        work.ask(&format!("export train.yaml template={template} export_dir=g export_gguf=f16")).ok();
        let file = work.read("g/model-f16.gguf");
        let keys = ["add_bos_token", "add_eos_token", "bos_token_id", "eos_token_id"];
        assert_eq!(
            keys.map(|key| gguf_byte(&file, &format!("tokenizer.ggml.{key}"))),
            [adds_bos, 0, 1, eos],
            "{template}"
        );
    }
}

#[test]
fn an_adapter_saved_without_trained_with_keeps_its_template_and_system_text() {
    let work = Workdir::new();
    let keys = "template=vicuna default_system=Classify.";
    work.train(&format!("{keys} max_steps=1")).ok();
    let mut manifest = work.json("output/fthost.json");
    manifest.as_object_mut().unwrap().remove("trained_with").unwrap();
    work.write("output/fthost.json", manifest.to_string());
    let saved = "{%- set has_system = messages[0]['role'] == 'system' %}\n\
                 {%- set system = messages[0]['content'] if has_system else \"Classify.\" %}\n";
    work.write("output/chat_template.jinja", saved);
    assert_eq!(work.ask("export output export_dir=merged").ok()["notices"], json!([]));
    assert_eq!(rows(&work, "merged", ""), rows(&work, "model", keys));
}

#[test]
fn a_token_that_stops_stripping_white_space_as_the_new_eos_is_saved_so() {
    let work = Workdir::new();
    let mut definition = work.json("model/tokenizer.json");
    let end_of_turn = &mut definition["added_tokens"][2];
    assert_eq!(end_of_turn["content"], "<|im_end|>");
    end_of_turn["rstrip"] = json!(true);
    work.write("model/tokenizer.json", definition.to_string());
    let stripped = rows(&work, "model", "template=chatml");
    work.edit_json("model/tokenizer_config.json", json!({ "eos_token": "<|endoftext|>" }));
    let trained = rows(&work, "model", "template=chatml");
    assert_ne!(trained, stripped);

    work.train("template=chatml adapter_name_or_path=null max_steps=1").ok();
    work.ask("export output export_dir=merged").ok();
    assert_eq!(rows(&work, "merged", ""), trained);
}
