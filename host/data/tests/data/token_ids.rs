//! Rows that are tokenized already are trained as they are, or refused with the cause.

use serde_json::{Value, json};

use crate::fixtures::{Project, fixtures_dir, rows_as_json, tokenize};

fn read(row: Value, keys: &str) -> fthost_types::Result<(Value, String)> {
    let (found, notices) = Project::with_rows(&[row]).datasets(keys)?;
    Ok((rows_as_json(&found.train, false), notices))
}

#[test]
fn labels_and_masks_say_what_is_trained_and_padding_is_removed() {
    let expected = json!([{ "input_ids": [30, 31, 32], "labels": [-100, 31, 32] }]);
    for row in [
        json!({ "input_ids": [30, 31, 32], "labels": [-100, 31, 32] }),
        json!({ "input_ids": [30, 31, 32], "completion_mask": [0, 1, 1] }),
        json!({ "input_ids": [[30, 31, 32]], "assistant_masks": [[false, true, true]] }),
        json!({ "input_ids": [30, 31, 32, 0], "attention_mask": [1, 1, 1, 0], "labels": [-100.0, 31.0, 32.0, 0.0] }),
    ] {
        for keys in ["", "stage: pt\npacking: false"] {
            assert_eq!(read(row.clone(), keys).unwrap(), (expected.clone(), String::new()), "{row}");
        }
        let project = Project::with_rows(&[row]);
        assert_eq!(project.guest("").unwrap(), project.run("").unwrap().0);
    }
    let folder = fixtures_dir().join("templates");
    for extension in ["jsonl", "csv", "parquet", "arrow"] {
        let config = json!({ "dataset": folder.join(format!("preferences/trl_ids.{extension}")) });
        assert_eq!(tokenize(&folder.join("bytelevel"), config).unwrap().0, expected, "{extension}");
    }
}

#[test]
fn ids_without_labels_are_all_trained_and_are_cut_or_packed() {
    let row = json!({ "input_ids": (0..10_000).map(|index| 30 + index % 2).collect::<Vec<_>>() });
    let block = json!({ "input_ids": [30, 31, 30, 31], "labels": [30, 31, 30, 31] });
    let (rows, notices) = read(row.clone(), "cutoff_len: 4").unwrap();
    assert_eq!(rows, json!([block]));
    assert!(notices.contains("cutoff_len 4 cut 1 of 1 rows"), "{notices}");
    assert_eq!(read(row, "stage: pt\ncutoff_len: 4").unwrap().0, json!(vec![block; 2500]));
}

#[test]
fn a_row_without_the_labels_that_its_dataset_has_is_dropped() {
    let rows = [json!({ "input_ids": [30, 31], "labels": [-100, 31] }), json!({ "input_ids": [30, 31] })];
    let (kept, notices) = Project::with_rows(&rows).run("").unwrap();
    assert!(kept.len() == 1 && notices.contains("\"labels\" is missing"), "{notices}");
}

#[test]
fn wrong_ids_labels_and_masks_are_refused_with_their_row() {
    for (row, keys, cause) in [
        (json!({ "input_ids": [30, 1000] }), "", "has the token 1000, but the vocabulary has only 1000"),
        (json!({ "input_ids": [30, 31], "labels": [30, 1000] }), "", "has the token 1000"),
        (json!({ "input_ids": [30, -1] }), "", "\"input_ids\" has -1; expected a token's id"),
        (json!({ "input_ids": [[30], [31]] }), "", "\"input_ids\" has 30]"),
        (json!({ "input_ids": [30, 31], "labels": [31] }), "", "\"labels\" has 1 items, but \"input_ids\" has 2"),
        (json!({ "input_ids": [30, 31], "labels": 1 }), "", "\"labels\" is 1; expected a list"),
        (json!({ "input_ids": [30, 31], "attention_mask": [1, 2] }), "", "\"attention_mask\" has 2; expected 0 or 1"),
        (json!({ "input_ids": [30, 31], "completion_mask": [1, 0] }), "stage: pt", "set `packing: false`"),
    ] {
        let error = read(row, keys).unwrap_err().message;
        assert!(error.contains("row 1: ") && error.contains(cause), "{error}");
    }
    let error = Project::with_rows(&[json!({ "input_ids": [30, 999] })]).guest("").unwrap_err().message;
    assert!(error.contains("has the token 999"), "{error}");
}

#[test]
fn shifted_labels_and_ids_beside_text_get_a_notice() {
    let shifted = json!({ "input_ids": [30, 31], "labels": [31, 32] });
    assert!(read(shifted.clone(), "").unwrap().1.contains("must not be shifted already"));
    assert!(Project::with_rows(&[shifted]).guest("").unwrap_err().message.contains("without a shift"));

    let both = json!({ "prompt": "a", "completion": "b", "input_ids": [30, 31] });
    assert!(read(both.clone(), "").unwrap().1.contains("\"input_ids\" is not read"));
    assert_eq!(read(both, "dataset_columns: input_ids").unwrap().0[0]["input_ids"], json!([30, 31]));
}
