//! Token ids and labels equal those of LLaMA-Factory and SentencePiece, as `tests/templates` records them.

use std::fs;
use std::rc::Rc;

use fthost_config::Settings;
use fthost_data::{Encoder, Examples, Tokenizer};
use fthost_files::Files;
use fthost_types::{Grants, Split, WeightedExample};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::fixtures::{datasets, fixture_cases, fixtures_dir, model_with_own_template, no_hub, rows_as_json, tokenize};

#[test]
fn every_template_gives_llamafactorys_ids_and_labels() {
    let folder = fixtures_dir().join("templates");
    let cases = fixture_cases("expected.jsonl");
    assert_eq!(cases.len(), 86);
    for case in cases {
        let mut config = case["settings"].clone();
        config["dataset"] = json!("rows");
        config["dataset_dir"] = json!(folder);
        let (found, _) = tokenize(&folder.join(case["tokenizer"].as_str().unwrap()), config).unwrap();
        assert_eq!(found, case["examples"], "{} {}", case["tokenizer"], case["settings"]);
    }
}

#[test]
fn conversations_give_llamafactorys_tokens_or_those_of_the_models_own_template() {
    let folder = fixtures_dir().join("templates");
    let cases = fixture_cases("conversations.jsonl");
    let own = model_with_own_template(&fs::read_to_string(folder.join("own/thinking.jinja")).unwrap());
    assert_eq!(cases.len(), 19);
    for case in cases {
        let mut config = case["settings"].clone();
        config["dataset_dir"] = json!(folder.join("conversations"));
        let tokenizer = if config["template"].is_null() { own.path().to_owned() } else { folder.join("bytelevel") };
        assert_eq!(tokenize(&tokenizer, config).unwrap().0, case["examples"], "{}", case["settings"]);
    }
}

#[test]
fn every_kind_of_file_gives_the_same_conversations_with_no_entry() {
    let folder = fixtures_dir().join("templates");
    for name in ["rows.jsonl", "rows.parquet", "rows.arrow", "saved", "saved/train"] {
        let config = json!({ "template": "qwen3", "dataset": folder.join("conversations").join(name) });
        assert_eq!(
            tokenize(&folder.join("bytelevel"), config).unwrap().0,
            fixture_cases("conversations.jsonl")[0]["examples"],
            "{name}"
        );
    }
}

#[test]
fn held_out_and_packed_rows_are_llamafactorys() {
    let folder = fixtures_dir().join("templates");
    let cases = fixture_cases("datasets.jsonl");
    assert_eq!(cases.len(), 15);
    for case in cases {
        let copy = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(folder.join(case["tokenizer"].as_str().unwrap())).unwrap().flatten() {
            fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
        }
        let settings = copy.path().join("tokenizer_config.json");
        let mut keys: serde_json::Map<_, _> =
            fs::read(&settings).map_or_else(|_| Default::default(), |text| serde_json::from_slice(&text).unwrap());
        keys.extend(case["changes"].as_object().unwrap().clone());
        fs::write(settings, json!(keys).to_string()).unwrap();

        let mut config = case["settings"].clone();
        config["dataset"] = json!("many");
        config["dataset_dir"] = json!(folder);
        let (found, _) = datasets(copy.path(), "llama", config).unwrap();
        assert_eq!(
            json!([rows_as_json(&found.train, true), rows_as_json(&found.eval, true)]),
            case["splits"],
            "{}",
            case["settings"]
        );
    }
}

/// Returns the token ids of `rows` under the fixture tokenizer `name`.
fn ids(name: &str, model_type: &str, rows: Vec<Value>, mut config: Value) -> Vec<Value> {
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    fs::write(&file, json!(rows).to_string()).unwrap();
    config["dataset"] = json!(file.path());
    let (found, _) = datasets(&fixtures_dir().join("templates").join(name), model_type, config).unwrap();
    rows_as_json(&found.train, false).as_array().unwrap().iter().map(|row| row["input_ids"].clone()).collect()
}

#[test]
fn sentencepiece_models_give_the_ids_of_the_sentencepiece_package() {
    for (name, model_type) in [("spm-bpe", "chatglm"), ("spm-unigram", "llama")] {
        let cases = fixture_cases(&format!("{name}/expected.jsonl"));
        let found = ids(
            name,
            model_type,
            cases.iter().map(|case| json!({ "text": case["text"] })).collect(),
            json!({ "stage": "pt", "packing": false }),
        );
        assert_eq!(found.len(), 63);
        for (found, case) in found.iter().zip(cases) {
            assert_eq!(
                *found,
                json!([&case["ids"].as_array().unwrap()[..], &[json!(2)]].concat()),
                "{name}: {}",
                case["text"]
            );
        }
    }
}

#[test]
fn chatglm3s_special_tokens_take_the_ids_after_its_vocabulary() {
    let cases = fixture_cases("spm-bpe/expected.jsonl");
    let ids_of_case = |index: usize| cases[index]["ids"].as_array().unwrap().clone();
    let newline = ids_of_case(2);
    let question = ids_of_case(3);
    let answer = ids_of_case(4);
    let row = json!({ "instruction": cases[3]["text"], "output": cases[4]["text"] });
    let gmask = vec![json!(421)];
    let sop = vec![json!(423)];
    let user = vec![json!(426)];
    let assistant = vec![json!(427)];
    let eos = vec![json!(2)];
    let expected = [gmask, sop, user, newline.clone(), question, assistant, newline, answer, eos].concat();
    assert_eq!(ids("spm-bpe", "chatglm", vec![row], json!({ "template": "chatglm3" })), [json!(expected)]);
}

#[test]
fn documents_train_eos_even_if_it_is_the_pad_token_and_mask_any_other_pad_token() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(fixtures_dir().join("templates/bytelevel/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    fs::write(folder.path().join("rows.json"), r#"{"text": "<s><s><unk>"}"#).unwrap();
    for (pad, labels) in [("</s>", [1, 1, 0, 2]), ("<unk>", [1, 1, -100, 2])] {
        fs::write(
            folder.path().join("tokenizer_config.json"),
            json!({ "eos_token": "</s>", "pad_token": pad }).to_string(),
        )
        .unwrap();
        let config = json!({ "stage": "pt", "packing": false, "dataset": folder.path().join("rows.json") });
        assert_eq!(tokenize(folder.path(), config).unwrap().0[0]["labels"], json!(labels));
    }
}

#[test]
fn the_reference_datasets_give_their_examples() {
    for (family, template) in [("llama", "chatml"), ("mistral", "default")] {
        let folder = fixtures_dir().join("reference").join(family);
        let expected: Value = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        let config = json!({ "dataset": "tiny", "dataset_dir": folder.join("data"), "template": template });
        assert_eq!(tokenize(&folder.join("model"), config).unwrap().0, expected["llamafactory"]["examples"]);
    }
}

#[test]
fn a_template_that_does_not_suit_the_model_is_refused() {
    let folder = fixtures_dir().join("reference/llama");
    for (template, cause) in [(json!("llama3"), "needs <|eot_id|>"), (json!("chatmI"), "did you mean \"chatml\"")] {
        let error = tokenize(&folder.join("model"), json!({ "template": template })).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[test]
fn chats_with_tools_and_ranked_pairs_give_llamafactorys_tokens() {
    let folder = fixtures_dir().join("templates");
    let files = Files::new(Grants::Everything);
    let scratch = tempfile::tempdir().unwrap();
    let text = fs::read_to_string(folder.join("chats.jsonl")).unwrap();
    let chat = text.lines().next().unwrap();
    let cases = fixture_cases("chats.jsonl");
    let columns = json!({ "prompt": "instruction", "chosen": "chosen", "rejected": "rejected" });
    let catalog = json!({ "pair": { "file_name": "pair.json", "ranking": true, "columns": columns } });
    fs::write(scratch.path().join("dataset_info.json"), catalog.to_string()).unwrap();
    fs::write(scratch.path().join("pair.json"), cases[1].to_string()).unwrap();

    let tokenizer = Rc::new(Tokenizer::load(&files.folder(&folder.join("bytelevel")).unwrap(), "llama").unwrap());
    let tokens_and_trained = |example: WeightedExample| json!({ "tokens": example.tokens, "trained": example.weights.iter().sum::<f32>() as u64 });
    assert_eq!(cases.len(), 13);
    for case in &cases[2..] {
        let settings_with_cutoff = |cutoff_len: usize| {
            let config = json!({
                "model_name_or_path": "-", "template": case["template"], "cutoff_len": cutoff_len, "dataset": "pair",
                "dataset_dir": scratch.path(),
            });
            Settings::for_trainer(&config.to_string()).unwrap().data
        };
        let long = settings_with_cutoff(4096);
        let short = settings_with_cutoff(40);
        let encoder = |settings| Encoder::new(Rc::clone(&tokenizer), settings).unwrap();
        let found = encoder(&long).encode_chat(chat).unwrap().example;
        let expected = &case["chat"];
        assert_eq!(
            tokenizer.decode(&found.tokens),
            tokenizer.decode(&Vec::<u32>::deserialize(&expected["tokens"]).unwrap())
        );
        assert_eq!(tokens_and_trained(found), *expected, "{}", case["template"]);
        let row = Examples::open(&files, &short, Ok(&encoder(&short)), &no_hub, drop)
            .unwrap()
            .get(Split::Train, 0, &encoder(&short))
            .unwrap();
        assert_eq!(
            json!([tokens_and_trained(row.example), tokens_and_trained(row.details.rejected.unwrap())]),
            case["pair"],
            "{}",
            case["template"]
        );
    }
}
