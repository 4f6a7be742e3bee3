//! JSON files and entries of `dataset_info.json` are read, or refused with a message that names the row and the cause.

use std::fs;

use fthost_types::{ErrorCode, Result};
use rand_mt::Mt;
use serde_json::{Value, json};

use crate::fixtures::{fixtures_dir, tokenize};

const FIRST: &str = r#"{"instruction": "Café?", "input": "", "output": "Yes."}"#;
const SECOND: &str = r#"{"instruction": "Add.", "input": "40 and 2", "output": "42"}"#;

/// Tokenizes `contents` as the file `rows.json`, which the catalog's `entry` describes. Returns the rows and the
/// notices.
fn read_as(entry: Value, contents: impl AsRef<[u8]>, mut config: Value) -> Result<(Value, Vec<String>)> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("rows.json"), contents).unwrap();
    fs::write(folder.path().join("dataset_info.json"), json!({ "rows": entry }).to_string()).unwrap();
    config["dataset_dir"] = json!(folder.path());
    config["template"] = json!("chatml");
    config.as_object_mut().unwrap().entry("dataset").or_insert(json!("rows"));
    tokenize(&fixtures_dir().join("templates/bytelevel"), config)
}

fn read(contents: impl AsRef<[u8]>) -> Result<(Value, Vec<String>)> {
    read_as(json!({ "file_name": "rows.json" }), contents, json!({}))
}

#[test]
fn files_as_people_save_them_give_the_same_tokens() {
    let clean = format!("[{FIRST},\n{SECOND}]");
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for variant in [
        format!("\u{feff}\r\n [\r\n{FIRST},\r\n{SECOND}\r\n]\r\n").into_bytes(),
        format!("{FIRST}\r\n\r\n{SECOND}\r\n\r\n").into_bytes(),
        clean.replace(r#""input": """#, r#""input": null, "id": [1, {}]"#).into_bytes(),
        clean.replace(r#""input": "", "#, "").replace(r#""42""#, "42").replace('é', "\\u00e9").into_bytes(),
        format!("\n \t\n  {clean}").into_bytes(),
        utf16,
    ] {
        assert_eq!(read(&variant).unwrap(), read(&clean).unwrap(), "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn a_broken_row_is_named_with_its_cause() {
    let long = json!({ "instruction": "x".repeat(5 << 20), "output": "y" }).to_string();
    for (row, cause) in [
        (&br#"{"instruction": "a", "output": {"text": "b"}}"#[..], "\"output\" is an object; expected text"),
        (br#"{"instruction": "a" "output": "b"}"#, "is not valid JSON"),
        (br#"{"instruction": "a", "output": "b", "output": "c"}"#, "has the column \"output\" twice"),
        (br#""just text""#, "is text; expected an object"),
        (b"{\"instruction\": \"caf\xe9\", \"output\": \"b\"}", "is not UTF-8"),
        (long.as_bytes(), "is longer than the limit of 4 MiB"),
    ] {
        for [open, between, close] in [["[", ",", "]"], ["", "\n", "\n"]] {
            let error = read([open.as_bytes(), FIRST.as_bytes(), between.as_bytes(), row, close.as_bytes()].concat())
                .unwrap_err();
            assert!(error.message.contains(&format!("rows.json, row 2: {cause}")), "{error}");
        }
    }
}

#[test]
fn dropped_cut_and_unread_content_is_reported() {
    let rows = format!(
        "{FIRST}\n{{\"instruction\": \"a\"}}\n{{\"instruction\": \"a\", \"output\": \"b\", \"system\": \"c\"}}"
    );
    let (examples, notices) = read_as(json!({ "file_name": "rows.json" }), rows, json!({ "cutoff_len": 4 })).unwrap();
    assert_eq!(examples.as_array().unwrap().len(), 2);
    let expected = [
        "dropped 1 of 3 rows: 1 because \"output\" is missing or empty (the first is row 2",
        "cut 2 of 2 rows; 2 lost the end",
        "1 of 2 rows have no token to train on",
        "\"system\" is not read",
    ];
    assert!(
        notices.len() == 4 && notices.iter().zip(expected).all(|(notice, text)| notice.contains(text)),
        "{notices:?}"
    );

    assert!(read(r#"{"text": "Rain fell."}"#).unwrap_err().message.contains("these rows suit `stage: pt`"));
    assert!(read("[]").unwrap_err().message.contains("has no rows"));
}

#[test]
fn datasets_are_joined_and_each_is_cut_to_max_samples() {
    let config = json!({ "dataset": "rows, rows", "max_samples": 1 });
    let (examples, _) = read_as(json!({ "file_name": "rows.json" }), format!("[{FIRST}, {SECOND}]"), config).unwrap();
    assert_eq!(examples, read(format!("[{FIRST}, {FIRST}]")).unwrap().0);
}

#[test]
fn catalog_entries_are_honoured_or_refused_by_name() {
    let renamed = json!({ "file_name": "rows.json", "columns": { "prompt": "q", "response": "a" } });
    assert_eq!(read_as(renamed, r#"{"q": "Café?", "a": "Yes."}"#, json!({})).unwrap(), read(FIRST).unwrap());
    for (entry, named) in [
        (json!({ "file_name": "rows.json", "formatting": "chatml" }), "formatting"),
        (json!({ "file_name": "rows.json", "num_samples": 0 }), "num_samples"),
        (json!({ "file_name": "rows.json", "columns": { "system": "s" } }), "prompt and response"),
        (json!({ "ms_hub_url": "some/where" }), "ms_hub_url"),
        (json!({ "file_name": "absent.json" }), "absent.json: no such file"),
    ] {
        assert!(read_as(entry, FIRST, json!({})).unwrap_err().message.contains(named), "{named}");
    }
    let misspelt = read_as(json!({}), FIRST, json!({ "dataset": "rwos" })).unwrap_err();
    assert!(misspelt.message.contains("did you mean \"rows\""), "{misspelt}");
}

#[test]
fn damaged_files_are_read_or_refused_and_never_crash() {
    let mut random = Mt::new(7);
    let mut refused = 0;
    for _ in 0..300 {
        let mut bytes = format!("[{FIRST},\n{SECOND}]").into_bytes();
        let at = random.next_u32() as usize % bytes.len();
        match random.next_u32() % 3 {
            0 => bytes.truncate(at),
            1 => _ = bytes.remove(at),
            _ => bytes[at] = random.next_u32() as u8,
        }
        if let Err(error) = read(bytes) {
            assert!(error.code == ErrorCode::Invalid && error.message.contains("rows.json"), "{error}");
            refused += 1;
        }
    }
    assert!((100..300).contains(&refused), "{refused}");
}
