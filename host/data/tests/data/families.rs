//! The templates of Phi, Gemma, Qwen-VL and later models do what LLaMA-Factory's do, as `families.jsonl` records it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use fthost_data::{Encoder, TOKENIZER_CONFIG};
use serde_json::{Value, json};

use crate::fixtures::{fixture_cases, fixtures_dir, tokenize};
use crate::own_templates::trained_text_in;
use crate::serving::{encoder, prompts, server};

fn edit_config(model: &Path, changes: impl IntoIterator<Item = (String, Value)>) {
    let path = model.join(TOKENIZER_CONFIG);
    let mut keys: serde_json::Map<_, _> = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    keys.extend(changes);
    fs::write(path, json!(keys).to_string()).unwrap();
}

/// Returns a folder with one of the tokenizers that the first line of the fixture describes.
fn model(name: &str) -> tempfile::TempDir {
    let text = fs::read_to_string(fixtures_dir().join("templates/families.jsonl")).unwrap();
    let tokenizers: Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    let source = fixtures_dir().join("templates").join(tokenizers[name]["folder"].as_str().unwrap());
    let copy = tempfile::tempdir().unwrap();
    for file in ["tokenizer.json", TOKENIZER_CONFIG] {
        fs::copy(source.join(file), copy.path().join(file)).unwrap();
    }
    edit_config(copy.path(), tokenizers[name]["changes"].as_object().unwrap().clone());
    copy
}

/// Returns the tokens of a chat as one text.
fn spelled(encoder: &Encoder, chat: &Value) -> String {
    let row = encoder.encode_chat(&chat.to_string()).unwrap();
    row.example.tokens.iter().map(|id| encoder.tokenizer().id_to_token(*id).unwrap()).collect()
}

#[test]
fn each_template_gives_llamafactorys_ids_labels_stop_tokens_and_refusals() {
    let lines = fixture_cases("families.jsonl");
    let datasets = &lines[1];
    assert_eq!(lines.len(), 141);
    for case in &lines[2..] {
        let name = format!("{} {} {}", case["tokenizer"], case["dataset"], case["settings"]);
        let model = model(case["tokenizer"].as_str().unwrap());
        let rows = model.path().join("rows.json");
        fs::write(&rows, datasets[case["dataset"].as_str().unwrap()].to_string()).unwrap();
        let mut config = case["settings"].clone();
        config["dataset"] = json!(rows);

        let found = tokenize(model.path(), config);
        if case["refused"] == true {
            let cause = if case["settings"]["train_on_prompt"] == true { "train_on_prompt" } else { "row 1: has <" };
            assert!(found.is_err_and(|error| error.message.contains(cause)), "{name}");
            continue;
        }
        assert_eq!(found.unwrap_or_else(|error| panic!("{name}: {error}")).0, case["examples"], "{name}");

        if case["settings"]["stage"] != "pt" {
            let encoder = encoder(model.path(), case["settings"].clone());
            let eos = encoder.eos_override().or(encoder.tokenizer().eos).unwrap();
            assert_eq!(json!(eos), case["eos"], "{name}");
            // fthost also stops at the EOS that a template has replaced.
            let mut stops: BTreeSet<u32> = serde_json::from_value(case["stop_ids"].clone()).unwrap();
            stops.extend(encoder.tokenizer().eos);
            assert_eq!(BTreeSet::from_iter(encoder.stop_ids()), stops, "{name}");
        }
    }
}

#[test]
fn each_template_is_served_with_the_text_that_it_trains() {
    let lines = fixture_cases("families.jsonl");
    let templates: BTreeSet<_> = lines[2..].iter().map(|case| case["settings"]["template"].as_str().unwrap()).collect();
    assert_eq!(templates.len(), 19);
    let awkward = &lines[1]["awkward tools"][0];
    let parsed = |json: &Value| serde_json::from_str::<Value>(json.as_str().unwrap()).unwrap();
    let question = json!({ "role": "user", "content": "Tide?" });
    let calls = parsed(&awkward["conversations"][2]["value"]);
    let calling = json!({ "role": "assistant", "content": "Wait.", "reasoning_content": "Hm", "tool_calls": calls });
    let result = json!({ "role": "tool", "content": "6:10" });
    let mut tools = parsed(&awkward["tools"]);
    tools.as_array_mut().unwrap().push(parsed(&lines[1]["flat tool"][0]["tools"])[0].clone());
    let mut chats = prompts();
    chats.push(json!({ "messages": [question, calling, result, result], "tools": tools }));
    let answer = json!({ "role": "assistant", "content": "Soon." });
    let answered = json!({ "messages": [question, calling, result, answer] });

    let model = model("plain");
    for template in templates {
        for mut config in [json!({}), json!({ "enable_thinking": false }), json!({ "preserve_thinking": true })] {
            config["template"] = json!(template);
            let trained = encoder(model.path(), config.clone());
            let served = server(&trained, model.path());
            for chat in &chats {
                assert_eq!(spelled(&served, chat), spelled(&trained, chat), "{config} {chat}");
            }
            // Under `efficient_eos` training ends a row with an EOS that no chat template writes.
            let whole = spelled(&trained, &answered);
            let has_final_eos = ["gemma2", "gpt_oss"].contains(&template);
            let whole = if has_final_eos { whole.strip_suffix("</s>").unwrap() } else { &whole };
            assert_eq!(spelled(&served, &answered), whole, "{config}");
        }
    }
}

#[test]
fn a_saved_tokenizer_keeps_the_newline_that_phi3_was_trained_with() {
    let model = model("phi3");
    let chat = &prompts()[0];
    let trained = encoder(model.path(), json!({ "template": "phi" }));
    assert!(spelled(&trained, chat).ends_with("<|end|>\n<|assistant|>"));

    // Once `<|end|>` is the EOS, the template changes nothing. Only the saved keys can then keep the newline.
    edit_config(model.path(), [("eos_token".to_owned(), json!("<|end|>"))]);
    assert!(spelled(&encoder(model.path(), json!({ "template": "phi" })), chat).ends_with("<|end|><|assistant|>"));
    let changes = trained.tokenizer().changed_config_keys().into_iter().filter(|(key, _)| *key != "eos_token");
    edit_config(model.path(), changes.map(|(key, value)| (key.to_owned(), value)));
    for reloaded in [encoder(model.path(), json!({ "template": "phi" })), server(&trained, model.path())] {
        assert_eq!(spelled(&reloaded, chat), spelled(&trained, chat));
        assert!(reloaded.tokenizer().changed_config_keys().is_empty());
    }
}

#[test]
fn a_header_that_strips_the_start_of_a_reply_is_not_trained() {
    let model = model("phi3");
    let own = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}\
               {% if add_generation_prompt %}<|assistant|>\n{% endif %}";
    fs::write(model.path().join("chat_template.jinja"), own).unwrap();
    let (text, _) = trained_text_in(model.path(), &[json!({ "prompt": "e", "completion": "\nt" })], json!({})).unwrap();
    assert!(text.contains("<|assistant|>⟦t"), "{text}");
}

#[test]
fn reasoning_takes_the_templates_own_tags_and_other_tags_are_reported() {
    let model = model("plain");
    let trained = |template: &str, reply: Value| {
        let row = json!({ "messages": [{ "role": "user", "content": "Q" }, reply] });
        trained_text_in(model.path(), &[row], json!({ "template": template, "default_system": "" })).unwrap()
    };
    for (template, expected) in [
        ("gemma4", "⟦<|channel>thought\nHm<channel|>No<turn|>\n⟧"),
        ("gpt_oss", "⟦<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>No</s>⟧"),
    ] {
        let (text, notices) = trained(template, json!({ "role": "assistant", "content": "No", "thinking": "Hm" }));
        assert!(text.ends_with(expected) && notices.is_empty(), "{text} {notices:?}");
        let (_, notices) = trained(template, json!({ "role": "assistant", "content": "<think>\nHm\n</think>\n\nNo" }));
        assert!(notices.concat().contains("trained as part of the answer"), "{notices:?}");
    }
}

#[test]
fn a_call_whose_arguments_have_no_names_is_refused_where_the_template_lists_them() {
    let model = model("plain");
    let reply = json!({ "role": "assistant", "tool_calls": [{ "name": "tide", "arguments": [1] }] });
    let rows = [json!({ "messages": [{ "role": "user", "content": "Q" }, reply] })];
    for template in ["gemma4", "lfm2", "qwen3_5"] {
        let error = trained_text_in(model.path(), &rows, json!({ "template": template })).unwrap_err();
        assert!(error.message.contains("row 1: the arguments of the call of \"tide\" are a list"), "{error}");
    }
}

#[test]
fn a_template_is_refused_for_a_tokenizer_without_its_end_of_turn() {
    let folder = fixtures_dir().join("templates/bytelevel");
    for (template, token) in [("gemma2", "<end_of_turn>"), ("gemma4", "<turn|>"), ("phi", "<|end|>")] {
        let error = tokenize(&folder, json!({ "template": template })).unwrap_err();
        assert!(error.message.contains(&format!("{template} needs {token}")), "{error}");
    }
}
