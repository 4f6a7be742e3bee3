//! Resuming, early stopping and pruning.

use std::process::Command;

use fthost_types::Reason;
use serde_json::{Value, json};

use super::{Workspace, repository};

const ADAPTER: &str = "adapter_model.safetensors";

/// With a learning rate of zero, every evaluation gives the same loss, so the first stays the best.
fn never_improving(changes: Value) -> Value {
    let mut config = json!({ "learning_rate": 0, "eval_dataset": "tiny", "eval_strategy": "steps", "eval_steps": 1 });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn logged_losses(work: &Workspace) -> Vec<f64> {
    let state = work.json("trainer_state.json");
    state["log_history"].as_array().unwrap().iter().filter_map(|entry| entry["loss"].as_f64()).collect()
}

#[test]
fn a_run_that_pauses_inside_and_between_epochs_ends_with_the_same_bits() {
    let straight = Workspace::new();
    let expected = straight.train(json!({})).unwrap().outcome;

    let work = Workspace::new();
    for stop in [2, 6] {
        let paused = work.train(json!({ "stop_at_step": stop })).unwrap().outcome;
        assert!(paused.stopped && paused.steps == stop);
    }
    let resumed = work.train(json!({})).unwrap().outcome;
    assert_eq!(resumed.resumed_from_step, Some(6));
    assert_eq!(resumed.train_loss, expected.train_loss);
    assert!(work.read(ADAPTER) == straight.read(ADAPTER));
    assert_eq!(logged_losses(&work).len(), 8);
    assert_eq!(logged_losses(&work), logged_losses(&straight));
}

#[test]
fn a_checkpoint_of_other_tokens_is_resumed_only_on_request() {
    let work = Workspace::new();
    work.train(json!({ "stop_at_step": 2 })).unwrap();
    let refusal = work.train(json!({ "train_on_prompt": true })).unwrap_err();
    assert_eq!(refusal.reason, Reason::OtherRun);
    assert!(refusal.message.contains("the training data was"), "{refusal}");

    let resumed = work.train(json!({ "train_on_prompt": true, "resume_with_changed_data": true })).unwrap();
    assert_eq!(resumed.outcome.resumed_from_step, Some(2));
    assert!(resumed.notices.iter().any(|notice| notice.contains("the tokens differ")), "{resumed:?}");
}

#[test]
fn a_checkpoint_is_not_resumed_under_another_objective() {
    let work = Workspace::new();
    work.train(json!({ "stop_at_step": 2 })).unwrap();
    let changes = json!({ "stage": "pt", "packing": false, "resume_with_changed_data": true });
    let refusal = work.train(changes).unwrap_err();
    assert!(refusal.message.contains(r#"stage was "sft" and is "pt""#), "{refusal}");
}

#[test]
fn early_stopping_counts_evaluations_since_the_best_across_a_pause() {
    let work = Workspace::new();
    let paused = work.train(never_improving(json!({ "early_stopping_steps": 3, "stop_at_step": 2 }))).unwrap().outcome;
    assert!(paused.stopped && !paused.stopped_early);
    let ended = work.train(never_improving(json!({ "early_stopping_steps": 3 }))).unwrap().outcome;
    assert!(ended.stopped_early && !ended.stopped);
    assert_eq!(ended.steps, 4);
}

#[test]
fn early_stopping_leaves_a_run_that_improves_alone() {
    let improving = never_improving(json!({ "learning_rate": 1e-3, "early_stopping_steps": 1, "lora_dropout": 0 }));
    let outcome = Workspace::new().train(improving).unwrap().outcome;
    assert!(!outcome.stopped_early && outcome.steps == 8);
}

#[test]
fn pruning_keeps_the_newest_checkpoints() {
    let work = Workspace::new();
    work.train(json!({ "save_steps": 2, "save_total_limit": 3 })).unwrap();
    assert_eq!(work.checkpoint_steps(), [4, 6, 8]);
}

#[test]
fn pruning_keeps_the_best_checkpoint_only_if_it_will_be_loaded() {
    for (loads_best, kept) in [(true, [1, 8]), (false, [7, 8])] {
        let work = Workspace::new();
        let keys = json!({ "save_steps": 1, "save_total_limit": 2, "load_best_model_at_end": loads_best });
        let outcome = work.train(never_improving(keys)).unwrap().outcome;
        assert_eq!(work.checkpoint_steps(), kept);
        assert_eq!(outcome.best_step, loads_best.then_some(1));
        assert_eq!(work.json("trainer_state.json")["best_model_checkpoint"].is_string(), loads_best);
    }
}

/// Only the keys that both fingerprints have are compared, so a reworded key would go unchecked.
#[test]
fn a_released_checkpoint_has_no_fingerprint_key_that_goes_unchecked() {
    let work = Workspace::new();
    work.train(json!({ "max_steps": 1 })).unwrap();
    let today = &work.json("fthost.json")["run"]["identity"];

    let releases = std::fs::read_dir(repository().join("tests/released")).unwrap().map(|entry| entry.unwrap().path());
    let mut checked_keys = 0;
    for release in releases.filter(|path| path.is_dir()) {
        let mut tar = Command::new("tar");
        tar.arg("-xzOf").arg(release.join("stored.tar.gz")).arg("work/output/checkpoint-3/fthost.json");
        let manifest: Value = serde_json::from_slice(&tar.output().unwrap().stdout).unwrap();
        for (section, values) in manifest["run"]["identity"].as_object().unwrap() {
            for key in values.as_object().unwrap().keys() {
                assert!(today[section].get(key).is_some(), "{}: {section} has lost {key:?}", release.display());
                checked_keys += 1;
            }
        }
    }
    assert!(checked_keys > 0);
}

/// The released checkpoint has neither of these keys.
#[test]
fn the_fingerprint_keys_of_evaluation_and_quantization_keep_their_wording() {
    let work = Workspace::new();
    work.train(never_improving(json!({ "max_steps": 1, "quantization_bit": 4 }))).unwrap();
    let fixed = &work.json("fthost.json")["run"]["identity"]["fixed"];
    assert!(fixed["the evaluation data"].is_string() && fixed["double_quantization"].is_boolean(), "{fixed}");
}
