//! A run and a guest's trainer read the same rows into each split.

use std::fs;

use fthost_config::Settings;
use fthost_data::{Encoder, Examples, Sources};
use fthost_files::Files;
use fthost_types::{Grants, Split};
use serde_json::{Value, json};

use crate::fixtures::{fixtures_dir, load_tokenizer, no_hub};

#[test]
fn a_run_and_a_trainer_sample_drop_and_hold_out_the_same_rows() {
    let folder = tempfile::tempdir().unwrap();
    // Every fifth row has no output, and is dropped.
    let row = |n: u32| json!({ "instruction": n.to_string(), "output": (!n.is_multiple_of(5)).then_some("Yes.") });
    fs::write(folder.path().join("rows.json"), (0..30).map(row).collect::<Value>().to_string()).unwrap();
    let catalog = json!({ "rows": { "file_name": "rows.json", "num_samples": 20 } });
    fs::write(folder.path().join("dataset_info.json"), catalog.to_string()).unwrap();
    let config = json!({
        "model_name_or_path": "-", "template": "chatml", "dataset": "rows,rows", "dataset_dir": folder.path(),
        "val_size": 0.25,
    });
    let settings = Settings::for_trainer(&config.to_string()).unwrap().data;
    let tokenizer = load_tokenizer(&fixtures_dir().join("templates/bytelevel"), "llama").unwrap();
    let encoder = Encoder::new(tokenizer.into(), &settings).unwrap();
    let files = Files::new(Grants::Everything);

    let mut run_notices = Vec::new();
    let sources = Sources::open(&files, &settings, &no_hub, true).unwrap();
    let run = sources.tokenize(&encoder, 1000, |text| run_notices.push(text)).unwrap();
    let mut guest_notices = Vec::new();
    let guest = Examples::open(&files, &settings, Ok(&encoder), &no_hub, |text| guest_notices.push(text)).unwrap();
    assert_eq!(run_notices.len(), 2);
    assert_eq!(run_notices, guest_notices);

    let guest_ids = |split, rows| -> Vec<Vec<u32>> {
        (0..rows).map(|index| guest.get(split, index, &encoder).unwrap().example.tokens).collect()
    };
    let run_train: Vec<_> = run.in_file_order().map(|row| run.train.read(row.unwrap()).unwrap().ids).collect();
    assert_eq!(run_train, guest_ids(Split::Train, guest.rows().train));

    // A run keeps its held-out rows in their shuffled order.
    let read_eval = |index| run.eval.read(run.eval.row(index).unwrap()).unwrap().ids;
    let mut run_eval: Vec<_> = (0..run.eval.rows()).map(read_eval).collect();
    let mut guest_eval = guest_ids(Split::Eval, guest.rows().eval);
    run_eval.sort();
    guest_eval.sort();
    assert!(!run_eval.is_empty());
    assert_eq!(run_eval, guest_eval);
}
