//! The chat template that is saved with a model gives a server the prompts that were trained.

use std::fs;
use std::rc::Rc;

use fthost_config::Settings;
use fthost_data::{DEFAULT_TEMPLATE, Encoder, Runtime};
use serde_json::{Value, json};

use crate::fixtures::{fixture_cases, fixtures_dir, load_tokenizer, model_with_own_template};

pub fn encoder(folder: &std::path::Path, mut config: Value) -> Encoder {
    config["model_name_or_path"] = json!(folder);
    Encoder::new(Rc::new(load_tokenizer(folder, "llama").unwrap()), &Settings::parse(&config.to_string()).unwrap().data)
        .unwrap()
}

/// Returns an encoder that knows nothing of training but the saved chat template, as a server would.
pub fn server(trained: &Encoder, tokenizer: &std::path::Path) -> Encoder {
    let saved = tempfile::tempdir().unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(tokenizer.join(name), saved.path().join(name)).unwrap();
    }
    let source = &trained.served_chat_templates(Runtime::Transformers)[DEFAULT_TEMPLATE];
    fs::write(saved.path().join("chat_template.jinja"), source).unwrap();
    encoder(saved.path(), json!({}))
}

/// Chats that wait for a reply: plain ones, and one with tools, a call and its results.
pub fn prompts() -> Vec<Value> {
    let message = |role, text| json!({ "role": role, "content": text });
    let history =
        [message("user", "Hot?"), message("assistant", "<think>\nHm\n</think>\n\nYes."), message("user", "Why?")];
    let mut with_tools = fixture_cases("chats.jsonl").swap_remove(0);
    *with_tools["messages"].as_array_mut().unwrap().last_mut().unwrap() = message("tool", "7:20");
    vec![
        json!({ "messages": [message("user", "Hot?")] }),
        json!({ "messages": [message("system", "Be brief."), message("user", "Hot?")] }),
        json!({ "messages": history }),
        with_tools,
    ]
}

#[test]
fn every_named_template_is_served_with_the_prompts_that_it_trains() {
    let mut cases = fixture_cases("expected.jsonl");
    cases.retain(|case| case["settings"]["template"] != "empty");
    assert!(cases.len() > 70);
    for case in cases {
        let name = case["tokenizer"].as_str().unwrap();
        let folder = fixtures_dir().join("templates").join(name);
        for changes in [json!({}), json!({ "default_system": "Say \"%}\" {{ x }}\n\\n", "enable_thinking": false })] {
            let mut config = json!({ "template": case["settings"]["template"] });
            config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            let trained = encoder(&folder, config.clone());
            let served = server(&trained, &folder);
            for chat in prompts() {
                let prompt_of = |encoder: &Encoder| {
                    let row =
                        encoder.encode_chat(&chat.to_string()).unwrap_or_else(|error| panic!("{config}: {error}"));
                    // Where two pieces meet, a server may merge letters that training kept apart. So the texts are
                    // compared, with every space that SentencePiece adds.
                    String::from_iter(row.example.tokens.iter().map(|id| encoder.tokenizer().id_to_token(*id).unwrap()))
                };
                assert_eq!(prompt_of(&served), prompt_of(&trained), "{name} {config}");
            }
        }
    }
}

#[test]
fn a_models_own_template_is_kept_only_if_it_writes_what_was_trained() {
    let thinks_first = "{{ bos_token }}{% for m in messages %}{{ '<｜User｜>' + m.content if m.role == 'user' else \
                        '<｜Assistant｜>' + m.content + eos_token }}{% endfor %}{{ '<｜Assistant｜><think>' if add_generation_prompt }}";
    let model = model_with_own_template(thinks_first);
    let trained = encoder(model.path(), json!({ "template": "deepseek3" }));
    let ids = server(&trained, model.path()).encode_chat(&prompts()[0].to_string()).unwrap().example.tokens;
    assert_eq!(trained.tokenizer().decode(&ids).unwrap(), "<s><｜User｜>Hot?<｜Assistant｜>");

    let alike = trained.served_chat_templates(Runtime::Transformers)[DEFAULT_TEMPLATE].clone() + "{# Its own. #}";
    let model = model_with_own_template(&alike);
    let served = |config| encoder(model.path(), config).served_chat_templates(Runtime::Transformers);
    assert_eq!(served(json!({ "template": "deepseek3" }))[DEFAULT_TEMPLATE], alike);
    assert!(served(json!({ "template": "deepseek3", "default_system": "S" }))[DEFAULT_TEMPLATE].ends_with(&alike));
    assert!(!served(json!({ "template": "chatml" }))[DEFAULT_TEMPLATE].contains("Its own."));
}

#[test]
fn a_models_own_template_is_served_with_the_settings_of_training_until_they_are_changed() {
    let own = "  {% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}\
               {% if add_generation_prompt %}<assistant>{{ '()' if enable_thinking is false }}{% endif %}";
    let prompt = |encoder: &Encoder, chat: &Value| {
        encoder.tokenizer().decode(&encoder.encode_chat(&chat.to_string()).unwrap().example.tokens).unwrap()
    };
    let model = model_with_own_template(own);
    let trained = encoder(model.path(), json!({ "default_system": "Say \"%}\"\n", "enable_thinking": false }));
    let served = server(&trained, model.path());
    assert_eq!(prompt(&served, &prompts()[0]), "<system>Say \"%}\"\n</s><user>Hot?</s><assistant>()");
    assert_eq!(prompt(&served, &prompts()[1]), "<system>Be brief.</s><user>Hot?</s><assistant>()");

    let saved = model_with_own_template(&served.tokenizer().chat_templates[DEFAULT_TEMPLATE]);
    let retrained = encoder(saved.path(), json!({ "default_system": "", "enable_thinking": true }));
    for encoder in [&retrained, &server(&retrained, saved.path())] {
        assert_eq!(prompt(encoder, &prompts()[0]), "<user>Hot?</s><assistant>");
    }
}
