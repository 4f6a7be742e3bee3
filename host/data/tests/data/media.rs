//! A row with an image, a video or audio is refused with its number, and a row without any trains as text.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray, RecordBatch, StringArray, StructArray};
use fthost_types::Result;
use parquet::arrow::ArrowWriter;
use serde_json::{Value, json};

use crate::fixtures::{fixtures_dir, tokenize};
use crate::serving::encoder;

const PNG_SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";

fn read(folder: &Path, dataset: &str, template: &str) -> Result<(Value, Vec<String>)> {
    let config = json!({ "template": template, "dataset": dataset, "dataset_dir": folder });
    tokenize(&fixtures_dir().join("templates/bytelevel"), config)
}

fn chat(question: Value) -> Value {
    json!({ "messages": [question, { "role": "assistant", "content": "A" }] })
}

fn chat_with_content(content: Value) -> Value {
    chat(json!({ "role": "user", "content": content }))
}

fn chat_with_column(name: &str, value: &Value) -> Value {
    let mut row = chat_with_content(json!("Q"));
    row[name] = value.clone();
    row
}

/// Reads a row of text and then `second`, with an entry that names a column for each kind of media.
fn read_after_text(second: &Value, template: &str) -> Result<(Value, Vec<String>)> {
    let folder = tempfile::tempdir().unwrap();
    let columns = json!({ "messages": "messages", "images": "pictures", "videos": "films", "audios": "sounds" });
    let entry = json!({ "file_name": "rows.json", "formatting": "sharegpt", "columns": columns });
    fs::write(folder.path().join("dataset_info.json"), json!({ "rows": entry }).to_string()).unwrap();
    fs::write(folder.path().join("rows.json"), format!("{:#}", json!([chat_with_content(json!("Q")), second])))
        .unwrap();
    read(folder.path(), "rows", template)
}

#[track_caller]
fn assert_refused(outcome: Result<(Value, Vec<String>)>, cause: &str) {
    let message = outcome.unwrap_err().message;
    assert!(message.contains("row 2: ") && message.contains(cause), "{message}");
    assert!(message.contains("only text is supported"), "{message}");
}

#[test]
fn a_column_of_media_is_refused_only_in_a_row_that_fills_it() {
    let expected = read_after_text(&chat_with_content(json!("Q")), "qwen2_vl").unwrap();
    for name in ["pictures", "films", "sounds", "images", "Image", "video", "audio"] {
        for media in [json!("a.png"), json!([null, "null"]), json!([["1.png"]]), json!({ "bytes": null, "path": "a" })]
        {
            assert_refused(read_after_text(&chat_with_column(name, &media), "qwen"), &format!("has {name:?}"));
        }
        for nothing in [json!(null), json!(""), json!([]), json!("[]"), json!([null]), json!([{ "path": "" }])] {
            assert_eq!(read_after_text(&chat_with_column(name, &nothing), "qwen2_vl").unwrap(), expected, "{nothing}");
        }
    }
}

#[test]
fn media_in_a_message_are_refused() {
    for (row, cause) in [
        (chat_with_content(json!([{ "type": "text", "text": "Q" }, { "type": "image" }])), "type \"image\""),
        (chat_with_content(json!([{ "type": "input_audio", "input_audio": {} }])), "type \"input_audio\""),
        (chat_with_content(json!([{ "video": "a.mp4" }])), "has \"video\""),
        (chat_with_content(json!([{ "type": "text", "text": "Q", "image": "a.png" }])), "has \"image\""),
        (chat(json!({ "role": "user", "content": "Q", "images": ["a.png"] })), "message 1: has \"images\""),
    ] {
        assert_refused(read_after_text(&row, "qwen"), cause);
    }
    let without_image = chat_with_content(json!([{ "type": "text", "text": "Q", "image": null }]));
    let (rows, _) = read_after_text(&without_image, "qwen").unwrap();
    assert_eq!(rows[0], rows[1]);
}

#[test]
fn a_placeholder_is_refused_in_rows_and_in_a_guests_chat_under_a_multimodal_template() {
    let row = chat_with_content(json!("<image>Q"));
    assert_refused(read_after_text(&row, "qwen2_vl"), "has <image>, which the template qwen2_vl");
    assert!(read_after_text(&row, "qwen").is_ok());

    let encoder = encoder(&fixtures_dir().join("templates/bytelevel"), json!({ "template": "qwen2_vl" }));
    assert!(encoder.encode_chat(&row.to_string()).is_err_and(|error| error.message.contains("has <image>")));
}

#[test]
fn a_column_that_is_read_as_text_may_have_the_name_of_media() {
    let folder = tempfile::tempdir().unwrap();
    let entry = json!({ "file_name": "rows.json", "columns": { "prompt": "video", "response": "summary" } });
    fs::write(folder.path().join("dataset_info.json"), json!({ "rows": entry }).to_string()).unwrap();
    fs::write(folder.path().join("rows.json"), r#"[{"video": "A transcript.", "summary": "Short."}]"#).unwrap();
    assert_eq!(read(folder.path(), "rows", "qwen").unwrap().0.as_array().unwrap().len(), 1);
}

/// Reads a Parquet file of two rows of text, with `column` as one more column.
fn read_parquet(column: ArrayRef) -> Result<(Value, Vec<String>)> {
    let texts: ArrayRef = Arc::new(StringArray::from(vec!["a", "b"]));
    let columns = [("prompt", Arc::clone(&texts)), ("completion", texts), ("scan", column)];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let file = File::create(folder.path().join("rows.parquet")).unwrap();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
    read(folder.path(), "rows.parquet", "qwen")
}

#[test]
fn images_in_parquet_are_refused_under_any_name_and_at_any_size() {
    let binary = |bytes: Option<&[u8]>| -> ArrayRef { Arc::new(BinaryArray::from(vec![None, bytes])) };
    let as_datasets_stores_it = |bytes: Option<&[u8]>, path: Option<&str>| -> ArrayRef {
        let paths: ArrayRef = Arc::new(StringArray::from(vec![None, path]));
        Arc::new(StructArray::try_from(vec![("bytes", binary(bytes)), ("path", paths)]).unwrap())
    };
    let large_png = [PNG_SIGNATURE, &vec![0; 5 << 20]].concat();
    for column in [
        as_datasets_stores_it(Some(b"BM"), None),
        as_datasets_stores_it(Some(&large_png), None),
        as_datasets_stores_it(None, Some("a.png")),
        binary(Some(&large_png)),
    ] {
        assert_refused(read_parquet(column), "has \"scan\"");
    }
    let expected = read_parquet(binary(None)).unwrap();
    for column in
        [as_datasets_stores_it(None, None), as_datasets_stores_it(Some(b""), Some("")), binary(Some(&[255; 99]))]
    {
        assert_eq!(read_parquet(column).unwrap(), expected);
    }
}
