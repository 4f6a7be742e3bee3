//! Named, frozen copies of a trainer's adapter.

use serde_json::{Value, json};

use super::{on_every_setup, open};
use crate::guest::Guest;
use crate::processes::descriptors;
use crate::trainer_life::assert_refused;
use crate::trainers::{adapter_config, batch, list};
use crate::workdir::Workdir;

/// Returns the result of every call that takes a policy.
fn behaviour(work: &Workdir, guest: &mut Guest, policy: &str) -> Value {
    let batch = batch(work);
    let sequences: Vec<_> = list(&batch).iter().map(|example| &example["tokens"]).collect();
    let soft = json!({ "tokens": [1, 2], "k": 2, "targets": [0, 0, 5, 6], "weights": [0, 0, 1, 1] });
    let calls = [
        json!(["log_probs", batch, { "policy": policy }]),
        json!(["score_tokens", sequences, { "policy": policy, "top_k": 2 }]),
        json!(["score_targets", [soft], { "policy": policy }]),
        json!(["sample", [[1, 2], [3]], { "policy": policy, "seed": 1, "max_new_tokens": 4 }]),
    ];
    calls.into_iter().map(|call| guest.call(call)).collect()
}

fn train(work: &Workdir, guest: &mut Guest) {
    guest.call(json!(["cross_entropy", batch(work)]));
    guest.call(json!(["optim_step", 0.01]));
}

#[test]
fn a_snapshot_keeps_the_adapters_bits_until_it_is_replaced_or_dropped() {
    on_every_setup("llama", |work, guest| {
        let held = guest.held();
        let mut taken = Vec::new();
        for name in ["a", "b", "a"] {
            train(work, guest);
            guest.call(json!(["snapshot", name]));
            taken.push(behaviour(work, guest, "current"));
        }
        assert!(taken[0] != taken[1] && taken[1] != taken[2]);
        let pairs = json!([list(&batch(work))[..2]]);
        let against = |name: &str| json!(["host_dpo", pairs, { "reference": name, "forward_only": true }]);
        let [same, earlier] = ["a", "b"].map(|name| guest.call(against(name))["loss"].as_f64().unwrap() - 2_f64.ln());
        assert!(same.abs() < 1e-5 && earlier.abs() > 1e-3, "{same} and {earlier}");

        guest.call(json!(["load", "adapter"]));
        assert_eq!(guest.call(json!(["info"]))["snapshots"], json!(["a", "b"]));
        assert!(behaviour(work, guest, "a") == taken[2]);
        guest.call(json!(["drop_snapshot", "a"]));
        assert!(behaviour(work, guest, "b") == taken[1] && guest.held() == held);
        let answer = guest.attempt(json!(["sample", [[1]], { "policy": "a" }]));
        assert_refused(&answer, "invalid", "current, initial, base, b,");
        guest.call(json!(["reset", adapter_config(json!({}))]));
        assert_eq!(guest.call(json!(["info"]))["snapshots"], json!([]));
    });
}

#[test]
fn snapshots_have_a_limit_and_leave_nothing_behind() {
    let work = Workdir::new();
    let mut guest = open(&work, "cpu", json!({}));
    let limit = guest.call(json!(["info"]))["limits"]["snapshots"].as_u64().unwrap() as usize;
    let open_files = descriptors(guest.worker());
    for name in (0..limit).chain([0]) {
        guest.call(json!(["snapshot", name.to_string()]));
    }
    assert_refused(&guest.attempt(json!(["snapshot", "more"])), "invalid", "drop or replace");
    assert!(descriptors(guest.worker()) == open_files + limit && work.listing("../tmp").is_empty());
    guest.call(json!(["drop_snapshot", "7"]));
    guest.call(json!(["snapshot", "more"]));
    guest.call(json!(["reset", adapter_config(json!({}))]));
    assert_eq!(descriptors(guest.worker()), open_files);
}

#[test]
fn a_snapshot_that_cannot_be_written_leaves_the_earlier_one() {
    let work = Workdir::new();
    let mut guest = open(&work, "cpu,cpu", json!({}));
    guest.call(json!(["snapshot", "old"]));
    let before = behaviour(&work, &mut guest, "old");
    train(&work, &mut guest);
    std::fs::remove_dir(work.path("../tmp")).unwrap();
    for name in ["old", "new"] {
        let answer = guest.attempt(json!(["snapshot", name]));
        assert!(answer["error"]["message"].as_str().unwrap().contains("TMPDIR"), "{answer}");
    }
    assert_eq!(guest.call(json!(["info"]))["snapshots"], json!(["old"]));
    assert!(behaviour(&work, &mut guest, "old") == before);
}

#[test]
fn a_snapshot_keeps_doras_magnitudes_and_whole_modules() {
    let work = Workdir::new();
    let keys = json!({ "adapter_name_or_path": null, "use_dora": true, "additional_target": "embed_tokens,lm_head" });
    let mut guest = open(&work, "cpu", keys);
    train(&work, &mut guest);
    guest.call(json!(["snapshot", "first"]));
    let first = behaviour(&work, &mut guest, "current");
    train(&work, &mut guest);
    assert!(behaviour(&work, &mut guest, "first") == first && behaviour(&work, &mut guest, "current") != first);
}
