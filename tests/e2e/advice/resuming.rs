//! Checkpoints that cannot be resumed as they are.

use std::fs;

use serde_json::json;

use crate::released::releases;
use crate::train::{ADAPTER, losses};
use crate::workdir::{Workdir, notices};

const ANYWAY: &str = "resume_with_changed_data=true";

/// Rewrites the dataset with `count` rows, repeating its own if need be.
fn resize_data(work: &Workdir, count: usize) {
    let rows = work.json("data/tiny.json");
    let rows: Vec<_> = rows.as_array().unwrap().iter().cycle().take(count).collect();
    work.write("data/tiny.json", json!(rows).to_string());
}

/// Swaps two rows. Every step of the reference config sees all rows, so this changes the tokens' hash but no gradient.
fn reorder_data(work: &Workdir) {
    let mut rows = work.json("data/tiny.json");
    rows.as_array_mut().unwrap().swap(0, 1);
    work.write("data/tiny.json", rows.to_string());
}

#[test]
fn a_released_checkpoint_resumes_on_other_tokens_with_its_optimizer() {
    for (_, work) in releases() {
        let expected = work.train("resume_from_checkpoint=output/checkpoint-3 output_dir=unchanged").ok();
        reorder_data(&work);
        let advice = ["the tokens differ", "`resume_with_changed_data: true`"];
        work.train("").fails(2, "invalid", &advice);

        let resumed = work.train(ANYWAY).ok();
        assert!(resumed["resumed_from_step"] == 3 && notices(&resumed).contains("the tokens differ"), "{resumed}");
        // With a new optimizer, the later losses would be far from these.
        let found = losses(&resumed);
        let expected = losses(&expected);
        assert!(found.len() == 6 && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4), "{found:?}");
    }
}

#[test]
fn a_released_checkpoint_resumes_on_another_number_of_rows() {
    for (_, work) in releases() {
        resize_data(&work, 11);
        let resumed = work.train(ANYWAY).ok();
        assert!(resumed["steps"] == 6 && notices(&resumed).contains("from epoch 3.00"), "{resumed}");
    }
}

#[test]
fn the_epochs_end_where_they_should_on_more_or_fewer_rows() {
    let keys = "max_steps=-1 num_train_epochs=2 gradient_accumulation_steps=1";
    // The run pauses a third into its second epoch, which leaves 8 of 12 rows, or 2 of 2.
    for (rows, steps) in [(12, 8), (2, 5)] {
        let [whole, paused] = [Workdir::new(), Workdir::new()];
        for work in [&whole, &paused] {
            work.train(&format!("{keys} stop_at_step=4")).ok();
            resize_data(work, rows);
        }
        let report = whole.train(&format!("{keys} {ANYWAY}")).ok();
        assert_eq!(report["steps"], steps);
        assert_eq!(whole.json("output/trainer_state.json")["epoch"], 2.0);

        // Later checkpoints belong to the new data, so they need no key.
        paused.train(&format!("{keys} {ANYWAY} stop_at_step=5")).ok();
        paused.train(keys).ok();
        assert!(paused.read(ADAPTER) == whole.read(ADAPTER));
    }
}

#[test]
fn the_best_evaluation_is_not_compared_across_changed_data() {
    let work = Workdir::new();
    let keys = "eval_dataset=eval.json eval_strategy=steps eval_steps=1 load_best_model_at_end=true";
    work.write("eval.json", work.read("data/tiny.json"));
    let earlier = work.train(&format!("{keys} stop_at_step=4")).ok();
    work.write("eval.json", json!([{ "instruction": "zq xj", "output": "qzx jqz vvk" }]).to_string());
    let resumed = work.train(&format!("{keys} {ANYWAY}")).ok();
    assert!(notices(&resumed).contains("early stopping start anew"), "{resumed}");
    assert!(resumed["eval_loss"].as_f64() > earlier["eval_loss"].as_f64(), "{resumed}");
}

#[test]
fn resume_with_changed_data_allows_no_other_change() {
    let work = Workdir::new();
    work.train("stop_at_step=2").ok();
    reorder_data(&work);
    work.train("quantization_bit=8").fails(2, "invalid", &["undo this: quantization_bit", "resume_with_changed_data"]);
    work.train(&format!("quantization_bit=8 {ANYWAY}")).fails(2, "invalid", &["quantization_bit was null and is 8"]);
}

#[test]
fn each_piece_of_advice_for_a_finished_run_on_new_data_works() {
    let work = Workdir::new();
    work.train("").ok();
    resize_data(&work, 2);
    let resume = "resume_from_checkpoint=output/checkpoint-6";
    work.train(&format!("{resume} output_dir=new")).fails(
        2,
        "invalid",
        &[
            "set `resume_with_changed_data: true`, and raise num_train_epochs or max_steps",
            "set `adapter_name_or_path: output/checkpoint-6`, and remove resume_from_checkpoint.",
            "from step 0, remove resume_from_checkpoint",
        ],
    );
    let idle = work.train(&format!("{resume} {ANYWAY} output_dir=idle")).ok();
    assert!(notices(&idle).contains("nothing is trained"), "{idle}");
    assert_eq!(work.train(&format!("{resume} {ANYWAY} max_steps=8 output_dir=longer")).ok()["steps"], 8);
    let further = work.train("adapter_name_or_path=output/checkpoint-6 output_dir=further").ok();
    assert!(losses(&further)[0] < losses(&work.train("output_dir=again").ok())[0]);
}

#[test]
fn advice_names_only_the_changes_that_a_new_run_needs() {
    let work = Workdir::new();
    work.train("create_new_adapter=true stop_at_step=2").ok();
    let advice =
        "set `adapter_name_or_path: adapter,output/checkpoint-2`, remove create_new_adapter, and choose another";
    work.train("create_new_adapter=true lora_rank=2").fails(2, "invalid", &[advice]);
    work.train("adapter_name_or_path=adapter,output/checkpoint-2 output_dir=other max_steps=1").ok();

    fs::remove_file(work.path("output/checkpoint-2/fthost.json")).unwrap();
    let advice = "remove resume_from_checkpoint and choose another output_dir, or set `overwrite_output_dir: true`";
    work.train("resume_from_checkpoint=output/checkpoint-2").fails(2, "invalid", &["adapter_name_or_path", advice]);
    work.train("adapter_name_or_path=output/checkpoint-2 overwrite_output_dir=true max_steps=1").ok();
}
