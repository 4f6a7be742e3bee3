//! Bad arguments to the calls for research.

use serde_json::{Value, json};

use crate::guest::Guest;
use crate::trainer_life::{assert_refused, fresh, trace};
use crate::trainers::batch;
use crate::workdir::{Workdir, merged};

fn example() -> Value {
    json!({ "tokens": [1, 2], "weights": [0, 1], "old": [0, -1], "advantages": [0, 1] })
}

fn soft_example() -> Value {
    json!({ "tokens": [1, 2], "k": 2, "targets": [0, 0, 3, 4], "weights": [0, 0, 1, 1] })
}

/// Returns calls whose second item is wrong, each with a part of its error.
fn calls_with_a_bad_item() -> Vec<(Value, &'static str)> {
    let soft = |changes| json!(["forward_backward_targets", [soft_example(), merged(soft_example(), changes)]]);
    let rollout = |changes| json!(["host_policy_gradient", [example(), merged(example(), changes)]]);
    let pairs = |changes| json!([[example(), example()], [example(), merged(example(), changes)]]);
    vec![
        (json!(["score_tokens", [[1], [1, 320]]]), "sequences[1]: tokens[1] is 320"),
        (json!(["score_tokens", [[1], []]]), "0 tokens"),
        (json!(["score_tokens", [[1], vec![1; 257]]]), "cutoff_len"),
        (soft(json!({ "k": 0 })), "0 targets per token"),
        (soft(json!({ "k": 65 })), "expected 1 to 64"),
        (soft(json!({ "targets": [3, 4] })), "expected 4 of each"),
        (soft(json!({ "weights": [0, 0, 1] })), "3 weights"),
        (soft(json!({ "targets": [0, 0, 3, 320] })), "targets[3] is 320"),
        (soft(json!({ "weights": [0, 1, 1, 1] })), "weights[1] is 1"),
        (soft(json!({ "weights": [0, 0, 1, null] })), "weights[3] is NaN"),
        (rollout(json!({ "old": [-1] })), "2 tokens and 1 old-log-probs"),
        (rollout(json!({ "old": [0, null] })), "old-log-probs[1] is NaN"),
        (rollout(json!({ "advantages": [0, 1e39] })), "advantages[1] is inf"),
        (json!(["host_dpo", pairs(json!({ "tokens": [1, 320] }))]), "pairs[1]: rejected: tokens[1]"),
        (json!(["host_dpo", pairs(json!({ "weights": [0, 0] })), { "pref_loss": "ipo" }]), "add up to 0"),
        (json!(["host_dpo", pairs(json!({})), {}, [[0, 0], [0, null]]]), "reference-log-probs[3] is NaN"),
    ]
}

fn other_bad_calls() -> Vec<(Value, &'static str)> {
    let dpo = |options| json!(["host_dpo", [[example(), example()]], options]);
    let dpo_against = |options| json!(["host_dpo", [[example(), example()]], options, [[0, 0]]]);
    let policy_gradient = |options| json!(["host_policy_gradient", [example()], options]);
    vec![
        (json!(["score_tokens", []]), "sequences is empty"),
        (json!(["score_tokens", [[1]], { "top_k": 65 }]), "expected 0 to 64"),
        (json!(["score_tokens", vec![vec![1; 256]; 1100], { "top_k": 64 }]), "lower top_k"),
        (json!(["score_targets", [soft_example()], { "policy": "teacher" }]), "take a snapshot"),
        (json!(["forward_backward_targets", [soft_example()], { "policy": "base" }]), "unknown field `policy`"),
        (json!(["rewards", [[1]]]), "stage: rm"),
        (json!(["host_dpo", []]), "pairs is empty"),
        (dpo(json!({ "pref_loss": "kto_pair" })), "pref_loss"),
        (dpo(json!({ "pref_beta": 0 })), "pref_beta is 0"),
        (dpo(json!({ "pref_ftx": -1 })), "pref_ftx is -1"),
        (dpo(json!({ "dpo_label_smoothing": 1 })), "dpo_label_smoothing is 1"),
        (dpo(json!({ "pref_loss": "hinge", "dpo_label_smoothing": 0.1 })), "no use for dpo_label_smoothing"),
        (dpo(json!({ "simpo_gamma": 1 })), "no use for simpo_gamma"),
        (dpo(json!({ "pref_loss": "orpo", "reference": "base" })), "no use for reference"),
        (dpo(json!({ "reference": "teacher" })), "reference is \"teacher\""),
        (dpo_against(json!({ "reference": "base" })), "give one of them"),
        (dpo_against(json!({ "pref_loss": "simpo" })), "has no reference"),
        (policy_gradient(json!({ "clip_low": -0.1 })), "clip_low is -0.1"),
        (policy_gradient(json!({ "reduction": "none" })), "reduction"),
        (json!(["host_policy_gradient", [merged(example(), json!({ "weights": [0, -1] }))]]), "add up to -1"),
        (json!(["snapshot", ""]), "1 to 64"),
        (json!(["snapshot", "a b"]), "1 to 64"),
        (json!(["snapshot", "base"]), "choose another name"),
        (json!(["drop_snapshot", "absent"]), "no snapshot absent"),
        (json!(["log", { "step": "3" }]), "step is not a whole number"),
        (json!(["log", { "replies": ["a", 1] }]), "replies"),
        (json!(["log", { "elapsed_time": "soon" }]), "of its own"),
        (json!(["log", { "reply": "a".repeat(1 << 20) }]), "limit of 1 MiB"),
    ]
}

#[test]
fn bad_arguments_are_invalid_and_change_nothing() {
    let work = Workdir::new();
    let expected = trace(&mut Guest::with_trainer(&work, fresh(json!({}))), &batch(&work));
    let mut guest = Guest::with_trainer(&work, fresh(json!({})));
    for (call, cause) in calls_with_a_bad_item() {
        let answer = guest.attempt(call);
        assert_refused(&answer, "invalid", cause);
        assert_eq!(answer["error"]["index"], 1, "{answer}");
    }
    for (call, cause) in other_bad_calls() {
        assert_refused(&guest.attempt(call), "invalid", cause);
    }
    assert_eq!(trace(&mut guest, &batch(&work)), expected);
}

#[test]
fn a_trainer_that_does_not_train_scores_everything_and_adds_no_gradient() {
    let work = Workdir::new();
    let mut guest = Guest::with_trainer(&work, fresh(json!({ "do_train": false })));
    let pairs = json!([[example(), example()]]);
    guest.call(json!(["snapshot", "only"]));
    guest.call(json!(["score_tokens", [vec![1; 256]], { "top_k": 64, "policy": "only" }]));
    guest.call(json!(["score_targets", [soft_example()]]));
    for (method, items) in [("host_dpo", pairs), ("host_policy_gradient", json!([example()]))] {
        guest.call(json!([method, items, { "forward_only": true }]));
        assert_refused(&guest.attempt(json!([method, items])), "invalid", "do_train");
    }
    assert_refused(&guest.attempt(json!(["forward_backward_targets", [soft_example()]])), "invalid", "do_train");
}
