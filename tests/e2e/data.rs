//! Datasets of pairs, of feedback and of token ids.

use serde_json::{Value, json};

use crate::export::lines;
use crate::workdir::Workdir;

fn shown_ids(work: &Workdir, keys: &str) -> Vec<Value> {
    let rows = lines(work, &format!("data train.yaml --json {keys}"), "");
    rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect()
}

#[test]
fn fthost_data_shows_pairs_and_feedback_with_the_ids_of_their_chats() {
    let work = Workdir::new();
    work.write("rows.csv", "ask,good,bad,liked\nSky?,Blue.,Green.,TRUE\nSnow?,White.,Red.,FALSE\n");
    let chosen = shown_ids(&work, "dataset=rows.csv dataset_columns=ask,good");
    let rejected = shown_ids(&work, "dataset=rows.csv dataset_columns=ask,bad");

    let pairs = "dataset=rows.csv stage=dpo dataset_columns=ask,good,bad";
    let expected = json!({
        "input_ids": chosen[1]["input_ids"], "labels": chosen[1]["labels"],
        "rejected_input_ids": rejected[1]["input_ids"], "rejected_labels": rejected[1]["labels"],
    });
    assert_eq!(shown_ids(&work, pairs)[1], expected);
    let text = lines(&work, &format!("data train.yaml {pairs}"), "").concat();
    for part in ["── chosen: ", "⟦Blue.", "── rejected: ", "⟦Green."] {
        assert!(text.contains(part), "{text}");
    }

    let feedback = "dataset=rows.csv stage=kto dataset_columns=ask,good,liked";
    let rows = shown_ids(&work, feedback);
    assert_eq!([&rows[0]["label"], &rows[1]["label"]], [true, false]);
    assert_eq!(rows[1]["input_ids"], chosen[1]["input_ids"]);
    let trained = |labels: &Value| -> Vec<Value> {
        labels.as_array().unwrap().iter().filter(|label| **label != -100).cloned().collect()
    };
    assert_eq!(trained(&rows[1]["kl_labels"]), trained(&chosen[0]["labels"]));
    assert!(lines(&work, &format!("data train.yaml {feedback}"), "").concat().contains("── undesirable: "));
}

#[test]
fn the_ids_that_fthost_data_prints_train_as_their_text_does() {
    let work = Workdir::new();
    work.write("ids.jsonl", lines(&work, "data train.yaml --json", "").join("\n"));
    work.train("output_dir=text").ok();
    work.train("output_dir=ids dataset=ids.jsonl").ok();
    assert_eq!(work.read("ids/adapter_model.safetensors"), work.read("text/adapter_model.safetensors"));
}
