//! Datasets by name.

use std::fs;

use serde_json::json;

use super::stand_in::{COMMIT, Fault};
use super::{Lab, SHORT, assert_right, contents};
use crate::workdir::Answer;

const DATASET_CACHE: &str = "../hub/hub/datasets--lab--rows";
const TRAIN: &str = "data/train-00000-of-00001.json";
const PREFS: &str = "data/train_prefs-00000-of-00001.json";
const OTHER_ROWS: &str = r#"[{"instruction": "Which split is this?", "output": "Another one."}]"#;

/// Publishes the working folder's rows as `rows_file`, beside a `train_prefs` split and `fillers` other files.
fn with_dataset(rows_file: &str, fillers: usize) -> Lab {
    let lab = Lab::new();
    let mut files = contents(&[("README.md", "# Rows"), (PREFS, OTHER_ROWS)]);
    files.insert(rows_file.to_owned(), lab.work.read("data/tiny.json"));
    files.extend((0..fillers).map(|number| (format!("assets/{number}.png"), Vec::new())));
    lab.hub.publish("datasets/lab/rows", files);
    lab
}

fn train(lab: &Lab, is_offline: bool) -> Answer {
    let mut command =
        lab.fthost(&format!("train train.yaml dataset=lab/rows overwrite_output_dir=true {SHORT} --json"));
    Answer::of(command.env("HF_HUB_OFFLINE", is_offline.to_string()))
}

#[test]
fn a_split_is_downloaded_once_and_takes_in_no_other() {
    // With so many other files, the split is only on a later page of the listing.
    for fillers in [0, 2500] {
        let lab = with_dataset(TRAIN, fillers);
        assert_right(train(&lab, false));
        assert!(lab.hub.take_requests().iter().all(|request| !request.path.contains("train_prefs")));
        assert_right(train(&lab, false));
        assert!(lab.hub.take_requests().is_empty());
        assert_right(train(&lab, true));
    }
}

#[test]
fn pairs_come_from_train_prefs_if_there_is_no_train() {
    let lab = Lab::new();
    let pairs = r#"[{"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."}]"#;
    lab.hub
        .publish("datasets/lab/rows", contents(&[(PREFS, pairs), ("data/train_sft-00000-of-00001.json", OTHER_ROWS)]));
    for is_offline in [false, true] {
        let mut command = lab.fthost("data train.yaml stage=dpo dataset=lab/rows");
        let output = command.env("HF_HUB_OFFLINE", is_offline.to_string()).output().unwrap();
        let shown = String::from_utf8_lossy(&output.stdout);
        assert!(shown.contains("⟦Green."), "{shown}{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn a_dataset_card_names_a_file_whose_name_needs_escaping() {
    let lab = with_dataset("my rows/part #1.json", 0);
    lab.hub.set_dataset_card(
        json!({ "configs": [{ "config_name": "default", "data_files": "./my rows/part #[0-9].json" }] }),
    );
    assert_right(train(&lab, false));
}

#[test]
fn a_failed_or_poisoned_dataset_file_is_downloaded_again() {
    let lab = with_dataset(TRAIN, 0);
    lab.hub.fail_downloads(TRAIN, usize::MAX, Fault::Status(429));
    train(&lab, false).fails(1, "failed", &[TRAIN, "429"]);
    lab.hub.recover();
    assert_right(train(&lab, false));

    fs::write(lab.work.path(&format!("{DATASET_CACHE}/snapshots/{COMMIT}/{TRAIN}")), OTHER_ROWS).unwrap();
    train(&lab, true).fails(2, "invalid", &[TRAIN, "does not match its hash"]);
    assert_right(train(&lab, false));
}

#[test]
fn a_split_that_an_earlier_release_chose_is_chosen_again() {
    let lab = with_dataset(TRAIN, 0);
    lab.work.write(&format!("{DATASET_CACHE}/snapshots/{COMMIT}/{TRAIN}"), lab.work.read("data/tiny.json"));
    lab.work.write(&format!("{DATASET_CACHE}/snapshots/{COMMIT}/{PREFS}"), OTHER_ROWS);
    lab.work.write(&format!("{DATASET_CACHE}/fthost-38493615.json"), json!([COMMIT, [TRAIN, PREFS]]).to_string());
    let offline = train(&lab, true);
    assert!(offline.code == 0 && offline.stderr.contains(PREFS), "{offline:?}");
    assert_right(train(&lab, false));
    assert!(lab.hub.take_range_starts(TRAIN).is_empty());
}
