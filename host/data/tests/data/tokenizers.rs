//! Tokens that are declared outside the vocabulary, and the names that GGUF gives to pre-tokenizers.

use std::fs;
use std::path::Path;

use fthost_data::{NewToken, TokenKind, Tokenizer, VocabularyScan};
use fthost_files::Files;
use fthost_types::Grants;
use serde_json::{Value, json};

use crate::fixtures::{fixture_cases, fixtures_dir, load_tokenizer};

fn definition(name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixtures_dir().join("templates").join(name).join("tokenizer.json")).unwrap())
        .unwrap()
}

fn write_vocabulary(name: &str, folder: &Path) {
    if name == "vocab" {
        let model = &definition("bytelevel")["model"];
        let line = |pair: &Value| format!("{} {}\r\n", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
        let merges: String = model["merges"].as_array().unwrap().iter().map(line).collect();
        fs::write(folder.join("vocab.json"), model["vocab"].to_string()).unwrap();
        fs::write(folder.join("merges.txt"), format!("#version: 0.2\r\n{merges}")).unwrap();
    } else {
        let file = if name == "spm-bpe" { "tokenizer.model" } else { "tokenizer.json" };
        fs::copy(fixtures_dir().join("templates").join(name).join(file), folder.join(file)).unwrap();
    }
}

/// Returns a folder with the tokenizer of a case in `tokenizers.jsonl`.
fn folder_of(case: &Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    write_vocabulary(case["vocabulary"].as_str().unwrap(), folder.path());
    for (name, contents) in case["files"].as_object().unwrap() {
        fs::write(folder.path().join(name), contents.as_str().unwrap()).unwrap();
    }
    folder
}

/// Scans a tokenizer and adds tokens to it, each with whether it is special. Then it loads the tokenizer with them.
fn add_tokens(path: &Path, model_type: &str, tokens: &[(&str, bool)]) -> fthost_types::Result<(Vec<u32>, Tokenizer)> {
    let folder = Files::new(Grants::Everything).folder(path)?;
    let texts: Vec<_> = tokens.iter().map(|(text, _)| *text).collect();
    let mut scan = VocabularyScan::read(&folder, model_type, &texts)?.unwrap();
    let new_tokens: Vec<NewToken> = tokens.iter().map(|(text, special)| scan.add(text, *special)).collect();
    let tokenizer = Tokenizer::load_with(&folder, model_type, &new_tokens)?;
    assert_eq!(scan.id_count(), tokenizer.id_count());
    Ok((new_tokens.iter().map(|token| token.id).collect(), tokenizer))
}

#[test]
fn new_tokens_get_the_ids_of_transformers_from_a_scan() {
    let cases = fixture_cases("tokenizers.jsonl");
    let results = fixture_cases("new_tokens.jsonl");
    assert_eq!(cases.len(), results.len());
    let listed = |key: &str, special| {
        results[0][key].as_array().unwrap().iter().map(move |text| (text.as_str().unwrap(), special))
    };
    let tokens: Vec<_> = listed("tokens", false).chain(listed("special_tokens", true)).collect();
    let mut wrong = Vec::new();
    for (case, result) in cases.iter().zip(&results).skip(1) {
        let folder = folder_of(case);
        let (new_ids, tokenizer) = add_tokens(folder.path(), case["model_type"].as_str().unwrap(), &tokens).unwrap();
        let ids = tokenizer.ids(results[0]["text"].as_str().unwrap()).unwrap();
        let found = json!({ "new_ids": new_ids, "count": tokenizer.id_count(), "ids": ids });
        if found != result["expected"] {
            wrong.push(format!("{}:\n{found}\n{}", case["name"], result["expected"]));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_new_token_follows_the_pieces_of_sentencepiece_and_those_of_chatglm() {
    for name in ["spm-bpe", "spm-unigram"] {
        let path = fixtures_dir().join("templates").join(name);
        let pieces = load_tokenizer(&path, "llama").unwrap().id_count() as u32;
        for (model_type, id) in [("llama", pieces), ("chatglm", pieces + 9)] {
            let (new_ids, tokenizer) = add_tokens(&path, model_type, &[("<|done|>", true)]).unwrap();
            assert_eq!((new_ids, tokenizer.ids("<|done|>").unwrap()), (vec![id], vec![id]));
            assert!(tokenizer.is_special(id) && tokenizer.decode(&[id]).unwrap() == "<|done|>");
        }
        let refusal = add_tokens(&path, "chatglm", &[("<|user|>", true)]).err().unwrap();
        assert!(refusal.message.contains("only a template can write"), "{refusal}");
    }
}

#[test]
fn tokens_get_the_ids_of_transformers_wherever_they_are_declared() {
    let cases = fixture_cases("tokenizers.jsonl");
    let text = cases[0]["text"].as_str().unwrap();
    assert_eq!(cases.len(), 52);
    let mut wrong = Vec::new();
    for case in &cases[1..] {
        let folder = folder_of(case);
        let tokenizer = load_tokenizer(folder.path(), case["model_type"].as_str().unwrap()).unwrap();
        let found = json!({ "ids": tokenizer.ids(text).unwrap(), "bos": tokenizer.bos, "eos": tokenizer.eos });
        if found != case["expected"] {
            wrong.push(format!("{}:\n{found}\n{}", case["name"], case["expected"]));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_class_is_found_in_a_model_config_that_has_an_infinity() {
    let folder = tempfile::tempdir().unwrap();
    write_vocabulary("vocab", folder.path());
    let config = r#"{"time_step_limit": [0.0, Infinity], "tokenizer_class": "GPT2Tokenizer"}"#;
    fs::write(folder.path().join("config.json"), config).unwrap();
    let tokenizer = load_tokenizer(folder.path(), "llama").unwrap();
    assert_eq!(tokenizer.id_to_token(tokenizer.eos.unwrap()).unwrap(), "<|endoftext|>");
}

#[test]
fn a_token_that_does_not_get_its_declared_id_is_reported() {
    let folder = tempfile::tempdir().unwrap();
    write_vocabulary("bytelevel", folder.path());
    let config =
        json!({ "tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": { "500": { "content": "<plan>" } } });
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    let notices = load_tokenizer(folder.path(), "qwen2").unwrap().notices.concat();
    assert!(notices.contains("\"<plan>\" as token 500, but it gets the id 414"), "{notices}");
    assert!(notices.contains("\"<unk>\" is tokenized as plain text"), "{notices}");
}

#[test]
fn gguf_names_a_pre_tokenizer_only_if_every_step_matches() {
    let split = |pattern: &str| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let bytes = |use_regex, add_prefix_space| json!({ "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex });
    let digits = |individual| json!({ "type": "Digits", "individual_digits": individual });
    let words = |number: &str| {
        split(&format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ))
    };
    let word = |upper: char, lower: char| {
        let letters =
            format!(r"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}]{upper}[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}]{lower}");
        format!(r"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
    };
    let no_word = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let gpt_4o = split(&format!("{}|{}|{no_word}", word('*', '+'), word('+', '*')));
    let scripts = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
    let coder = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", scripts].map(split);
    let plain = bytes(false, false);
    let no_change = json!({});
    for (steps, changes, expected) in [
        (vec![bytes(true, false)], &no_change, Some("gpt-2")),
        (vec![digits(true), bytes(true, false)], &no_change, Some("smollm")),
        (vec![words(r"\p{N}"), plain.clone()], &json!({ "normalizer": { "type": "NFC" } }), Some("qwen2")),
        (vec![words(r"\p{N}{1,3}"), plain.clone()], &json!({ "ignore_merges": true }), Some("llama-bpe")),
        (vec![words(r"\p{N}{1,3}"), plain.clone()], &no_change, Some("smaug-bpe")),
        (vec![gpt_4o.clone(), plain.clone()], &no_change, Some("gpt-4o")),
        (vec![gpt_4o, plain.clone()], &json!({ "ignore_merges": true }), Some("gpt-4o")),
        ([&coder[..], &[digits(true), plain.clone()]].concat(), &no_change, Some("deepseek-coder")),
        ([&coder[1..], &[digits(true), plain.clone()]].concat(), &no_change, None),
        (vec![digits(false), bytes(true, false)], &no_change, None),
        (vec![bytes(true, true)], &no_change, None),
        (vec![plain.clone()], &no_change, None),
        (vec![words(r"\p{N}{1,2}"), plain.clone()], &no_change, None),
        (vec![digits(true), words(r"\p{N}"), plain.clone()], &no_change, None),
        (vec![bytes(true, false)], &json!({ "normalizer": { "type": "Lowercase" } }), None),
        (vec![json!({ "type": "Whitespace" })], &no_change, None),
    ] {
        let mut file = definition("bytelevel");
        file["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": steps });
        file["normalizer"] = changes["normalizer"].clone();
        file["model"]["ignore_merges"] = (changes["ignore_merges"] == true).into();
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
        let found = load_tokenizer(folder.path(), "llama").unwrap().vocabulary(414);
        assert_eq!(found.ok().map(|found| found.pre_tokenizer), expected.map(Some), "{steps:?} {changes}");
    }
    let sentencepiece = load_tokenizer(&fixtures_dir().join("templates/sentencepiece"), "llama").unwrap();
    assert_eq!(sentencepiece.vocabulary(423).unwrap().pre_tokenizer, None);
}

#[test]
fn gguf_takes_gemmas_tokenizer_for_sentencepiece() {
    let added = |content: &str, special: bool| {
        let strips = content == "<turn|>";
        json!({
            "id": 0, "content": content, "special": special, "rstrip": strips,
            "lstrip": false, "single_word": false, "normalized": false,
        })
    };
    let expected_kinds = [
        (added("▁▁", false), TokenKind::Normal),
        (added("<table>", false), TokenKind::UserDefined),
        (added("<|channel>", true), TokenKind::UserDefined),
        (added("<turn|>", true), TokenKind::Control),
    ];
    let vocabulary = |normalizer: Value| {
        let mut file = definition("sentencepiece");
        file["normalizer"] = normalizer;
        file["pre_tokenizer"] =
            json!({ "type": "Split", "pattern": { "String": " " }, "behavior": "MergedWithPrevious", "invert": false });
        file["added_tokens"] = expected_kinds.iter().map(|(token, _)| token.clone()).collect();
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
        load_tokenizer(folder.path(), "gemma3_text").unwrap().vocabulary(440)
    };

    let found = vocabulary(json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" })).unwrap();
    assert_eq!(found.pre_tokenizer, None);
    assert!(!found.add_prefix_space);
    assert_eq!(found.stripping_token.as_deref(), Some("<turn|>"));
    for (token, kind) in &expected_kinds {
        assert!(found.tokens.contains(&(token["content"].as_str().unwrap().to_owned(), *kind)), "{token}");
    }
    // Without the normalizer, the text would really be split at its spaces.
    assert!(vocabulary(Value::Null).is_err());
}

#[test]
fn a_chat_template_that_only_the_processor_has_is_reported() {
    let model = crate::fixtures::model_with_own_template("{{ messages }}");
    fs::write(model.path().join("chat_template.json"), r#"{"chat_template": "{{ messages }}"}"#).unwrap();
    let notices = || load_tokenizer(model.path(), "llama").unwrap().notices.concat();
    assert_eq!(notices(), "");
    fs::write(model.path().join("tokenizer_config.json"), "{}").unwrap();
    assert!(notices().contains("chat_template.json is not read"), "{}", notices());
}
