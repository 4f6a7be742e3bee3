//! Files with no entry in `dataset_info.json` are read as people save them, in every format.

use std::fs;

use fthost_types::{ErrorCode, Result};
use rand_mt::Mt;
use serde_json::{Value, json};

use crate::fixtures::{fixtures_dir, model_with_own_template, tokenize};

const CLEAN: &str = r#"[{"instruction": "Café, \"now\"?", "output": "Yes.\nNo."}, {"instruction": "Add", "input": "2", "output": "42"}]"#;
const TABLE: &str = "instruction,input,output\n\"Café, \"\"now\"\"?\",,\"Yes.\nNo.\"\nAdd,2,42\n";

/// Tokenizes `contents` as a file called `name`. If `config` has the key `own`, that is the model's own chat template.
fn read_with(name: &str, contents: impl AsRef<[u8]>, mut config: Value) -> Result<Value> {
    let folder = model_with_own_template(config["own"].as_str().unwrap_or("{{ messages }}"));
    fs::write(folder.path().join(name), contents).unwrap();
    if config.as_object_mut().unwrap().remove("own").is_none() {
        config.as_object_mut().unwrap().entry("template").or_insert(json!("mistral"));
    }
    config["dataset"] = json!(folder.path().join(name));
    tokenize(folder.path(), config).map(|(rows, _)| rows)
}

fn read(name: &str, contents: impl AsRef<[u8]>) -> Result<Value> {
    read_with(name, contents, json!({}))
}

#[test]
fn csv_files_and_other_column_layouts_give_the_tokens_of_clean_json() {
    let chat = |user: Value, reply: &str| json!({ "messages": [{ "role": "user", "content": user }, { "role": "assistant", "content": reply }] });
    let parts = json!([{ "type": "text", "text": "Add\n" }, { "type": "text", "text": "2" }]);
    let utf16: Vec<u8> = format!("\u{feff}{TABLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (name, contents) in [
        ("a.csv", TABLE.into()),
        ("a.csv", utf16),
        ("A.CSV", format!("\u{feff}{}", TABLE.replace('\n', "\r\n")).into_bytes()),
        ("a.csv", "sep=;\nMy rows, 2024\n\n;Instruction ; INPUT;Output;Notes\n0;\"Café, \"\"now\"\"?\";NaN;\"Yes.\nNo.\";x\n;;;;\n1;Add;2;42".into()),
        ("a.csv", "instruction, input, output\n\"Café, \"\"now\"\"?\", , \"Yes.\nNo.\"\nAdd,2,  42".into()),
        ("a.tsv", "Prompt\tinput\tCompletion\nCafé, \"now\"?\t\t\"Yes.\nNo.\"\nAdd\t2\t42\t\n".into()),
        ("a.json", CLEAN.replace(r#""output": "Yes"#, r#""input": NaN, "Output": "Yes"#).into()),
        ("a.json", CLEAN.replace("Café", "<s>Café").into()),
        ("a.json", format!("{}\n{{}}\n{}", chat(json!("Café, \"now\"?"), "Yes.\nNo."), chat(parts, "42")).into()),
    ] {
        assert_eq!(read(name, &contents).unwrap(), read("a.json", CLEAN).unwrap(), "{}", String::from_utf8_lossy(&contents));
    }
    let legacy: Vec<u8> = TABLE.chars().map(|letter| letter as u8).collect();
    assert!(read("a.csv", &legacy).unwrap_err().message.contains("dataset_encoding"));
    assert_eq!(read_with("a.csv", legacy, json!({ "dataset_encoding": "cp1252" })), read("a.json", CLEAN));

    let documents = |name, text: &str| read_with(name, text, json!({ "stage": "pt", "packing": false })).unwrap();
    assert_eq!(
        documents("a.txt", "Rain fell.\r\n\r\nNaN"),
        documents("a.jsonl", r#"{"text": "Rain fell."} {"text": "NaN"}"#)
    );
    // The limit on a row holds for each line, also where lines end in a carriage return alone.
    let blank_lines = format!("{}\r", " ".repeat(1 << 20)).repeat(5);
    assert_eq!(documents("a.txt", &format!("Rain\r{blank_lines}fell.")), documents("a.txt", "Rain\nfell.\n"));
}

#[test]
fn what_is_ambiguous_or_not_text_is_refused_with_its_row() {
    let image = r#"{"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}"#;
    for (name, contents, cause) in [
        ("a.csv", "instruction,output\na,b\nc, d,e\n", "row 3: has 3 fields"),
        ("a.csv", "instruction,output\na,\"b\nc,d\n", "row 2: has a field that begins with a quote"),
        ("a.csv", "instruction,output\n\"Hi\" she said,b\n", "row 2: has a field that begins with a quote"),
        ("a.csv", "instruction,Output,OUTPUT\na,b,c\n", "row 2: has both"),
        ("a.csv", "frage,antwort\na,b\n", "its columns are [\"antwort\", \"frage\"]"),
        ("a.jsonl", image, "row 1: message 1: \"content\" has a part of type \"image_url\""),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.xlsx", "PK", "save it as"),
    ] {
        let error = read(name, contents).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[test]
fn a_template_whose_replies_cannot_be_found_or_that_never_ends_is_refused() {
    let rows = r#"{"instruction": "c", "output": "d", "history": [["a", "b"]]}"#;
    for (own, cause) in [
        ("{% for m in messages | reverse %}{{ m.content }};{% endfor %}", "cannot be told apart"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
        ("{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "limit of 4 MiB"),
        ("{{ raise_exception('No.') }}", "No."),
    ] {
        let error = read_with("a.json", rows, json!({ "own": own })).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[test]
fn a_template_may_refuse_empty_messages_and_ask_whether_no_tools_are_iterable() {
    let plain = "{% for m in messages %}{{ m.content }};{% endfor %}";
    let tokens = |own: String| read_with("a.json", CLEAN, json!({ "own": own })).unwrap();
    for check in [
        "{% for m in messages if not m.content %}{{ raise_exception('Empty.') }}{% endfor %}",
        "{% if tools is iterable and tools | length > 0 %}Tools.{% endif %}",
    ] {
        assert_eq!(tokens([check, plain].concat()), tokens(plain.to_owned()), "{check}");
    }
}

#[test]
fn tools_that_close_more_than_they_open_are_refused_as_bad_json() {
    let own = "{% for m in messages %}{{ m.content }};{% endfor %}";
    let row = r#"{"instruction": "a", "output": "b", "tools": "]"}"#;
    let error = read_with("a.json", row, json!({ "own": own })).unwrap_err();
    assert!(error.message.contains("row 1: tools: expected value"), "{error}");
}

#[test]
fn any_text_survives_a_csv_file_with_any_delimiter() {
    let mut random = Mt::new(3);
    let words = ["a", " ", ",", ";", "\t", "\"", "\n", "é", "output", "|"];
    for delimiter in [",", ";", "\t"].repeat(10) {
        let mut cell = || (0..6).map(|_| words[random.next_u32() as usize % words.len()]).collect::<String>() + "x";
        let rows: Vec<_> = (0..3).map(|_| [cell(), cell()]).collect();
        let line = |row: &[String; 2]| {
            row.each_ref().map(|cell| format!("\"{}\"", cell.replace('"', "\"\""))).join(delimiter) + "\r\n"
        };
        let table = format!("instruction{delimiter}output\r\n{}", rows.iter().map(line).collect::<String>());
        let clean: Value = rows.iter().map(|[user, reply]| json!({ "instruction": user, "output": reply })).collect();
        assert_eq!(read("a.csv", &table).unwrap(), read("a.json", clean.to_string()).unwrap(), "{table}");
    }
}

#[test]
fn columnar_files_that_are_cut_short_are_refused() {
    let mut random = Mt::new(5);
    for name in ["rows.parquet", "rows.arrow", "saved/train/data-00000-of-00002.arrow"] {
        let whole = fs::read(fixtures_dir().join("templates/conversations").join(name)).unwrap();
        for _ in 0..20 {
            let cut = &whole[..random.next_u32() as usize % (whole.len() - 12)];
            assert_eq!(read(name.rsplit('/').next().unwrap(), cut).unwrap_err().code, ErrorCode::Invalid);
        }
    }
}
