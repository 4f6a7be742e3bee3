//! The value head of the stage `rm`: where it is saved, and where it is found again.

use std::fs;

use serde_json::json;

use super::{VALUE_HEAD, with_preferences};
use crate::train::{ADAPTER, losses};
use crate::workdir::Workdir;

fn eval_loss(work: &Workdir, keys: &str) -> f64 {
    work.train(&format!("stage=rm do_train=false output_dir=scores {keys}")).ok()["eval_loss"].as_f64().unwrap()
}

#[test]
fn the_best_model_has_the_value_head_of_its_own_step() {
    let work = with_preferences("llama");
    let keys = "stage=rm learning_rate=3e-2 max_steps=8 eval_strategy=steps eval_steps=1 load_best_model_at_end=true";
    let best_step = work.train(keys).ok()["best_step"].as_u64().unwrap();
    assert!(best_step < 7, "the run must go on past its best step");
    let best = work.read(&format!("output/checkpoint-{best_step}/value_head.safetensors"));
    assert!(work.read(VALUE_HEAD) == best && work.read("output/checkpoint-8/value_head.safetensors") != best);

    work.train(&format!("{keys} stop_at_step=7")).ok();
    work.train(&format!("{keys} resume_from_checkpoint=true")).ok();
    assert!(work.read(VALUE_HEAD) == best);
}

#[test]
fn an_export_keeps_the_value_head() {
    let work = with_preferences("llama");
    let trained = work.train("stage=rm").ok()["eval_loss"].as_f64().unwrap();
    let export = "export train.yaml export_dir=merged infer_dtype=float32";
    work.ask(&format!("{export} adapter_name_or_path=output")).ok();
    assert!(work.read("merged/value_head.safetensors") == work.read(VALUE_HEAD));
    assert!((eval_loss(&work, "model_name_or_path=merged adapter_name_or_path=null") - trained).abs() < 1e-4);

    // Neither a later result nor a later export of another stage inherits the head.
    work.train("stage=dpo").ok();
    work.ask(&format!("{export} adapter_name_or_path=output")).ok();
    assert!(!work.path(VALUE_HEAD).exists() && !work.path("merged/value_head.safetensors").exists());
}

#[test]
fn a_new_adapter_goes_on_from_the_merged_adapters_value_head() {
    let work = with_preferences("llama");
    work.train("stage=rm create_new_adapter=true learning_rate=0").ok();
    let [saved, first] = [VALUE_HEAD, "adapter/value_head.safetensors"].map(|path| crate::tensors::read(&work, path));
    assert!(saved == first);
}

#[test]
fn a_missing_value_head_is_refused_where_it_cannot_be_trained_anew() {
    let work = with_preferences("llama");
    work.train("stage=rm stop_at_step=1").ok();
    let before = work.read(ADAPTER);
    fs::remove_file(work.path("output/checkpoint-1/value_head.safetensors")).unwrap();
    let named = ["value_head.safetensors"];
    work.train("stage=rm resume_from_checkpoint=true").fails(2, "invalid", &named);
    work.train("stage=rm do_train=false adapter_name_or_path=output/checkpoint-1").fails(2, "invalid", &named);
    assert!(work.read(ADAPTER) == before);
}

#[test]
fn the_value_head_has_dropout_in_training_unless_the_model_says_otherwise() {
    let work = with_preferences("llama");
    let training_loss = || losses(&work.train("stage=rm max_steps=1").ok())[0];
    let without_dropout = eval_loss(&work, "eval_dataset=pairs");
    let by_default = training_loss();
    assert!((by_default - without_dropout).abs() > 1e-3);
    for (dropout, expected) in [(0.1, by_default), (0.0, without_dropout)] {
        work.edit_json("model/config.json", json!({ "summary_dropout_prob": dropout }));
        assert!((training_loss() - expected).abs() < 1e-5, "{dropout}");
    }
}
