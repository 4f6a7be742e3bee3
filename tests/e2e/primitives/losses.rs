//! DPO and the clipped policy gradient in one pass, held to two passes with numerical derivatives.

use serde_json::{Value, json};

use super::{assert_close, assert_within_plan, flattened, on_every_setup, open, take_gradient};
use crate::guest::Guest;
use crate::trainers::{assert_gradient, assert_near, batch, list, numbers, weighted};
use crate::workdir::{Workdir, merged};

fn slope(function: impl Fn(f64) -> f64, at: f64) -> f64 {
    (function(at + 1e-6) - function(at - 1e-6)) / 2e-6
}

fn reference_pairs(work: &Workdir) -> Vec<Value> {
    let pair = |pair: &Value| json!([weighted(&pair["chosen"]), weighted(&pair["rejected"])]);
    list(&work.json("expected.json")["dpo"]["pairs"]).iter().map(pair).collect()
}

/// Returns `example` with the weight of each token multiplied by `factor(token)`.
fn reweighted(example: &Value, factor: impl Fn(usize) -> f64) -> Value {
    let weights = numbers(&example["weights"]).into_iter().enumerate();
    let weights: Value = weights.map(|(token, weight)| weight * factor(token)).collect();
    json!({ "tokens": example["tokens"], "weights": weights })
}

fn unevenly_weighted(example: &Value) -> Value {
    reweighted(example, |token| [0.5, 1.0, 0.0, 2.0][token % 4])
}

fn weighted_sums(examples: &[Value], scores: &Value) -> Vec<f64> {
    let sum = |(example, scores): (&Value, &Value)| {
        numbers(&example["weights"]).iter().zip(numbers(scores)).map(|(weight, score)| weight * score).sum()
    };
    examples.iter().zip(list(scores)).map(sum).collect()
}

#[test]
fn the_hosts_dpo_gives_the_reference_loss_and_gradient() {
    on_every_setup("llama", |work, guest| {
        let expected = &work.json("expected.json")["dpo"];
        let options = json!({ "pref_beta": expected["beta"], "reference": "base" });
        let found = guest.call(json!(["host_dpo", reference_pairs(work), options]));
        assert_near(&found["loss"], &expected["loss"], 1e-5, "the loss");
        assert_gradient(work, guest, "dpo");
    });
}

/// Returns the loss of one pair, given each reply's sum of log-probabilities, the reference's, and its total weight.
fn pair_loss(options: &Value, sums: [f64; 2], reference: &[f64], lengths: &[f64]) -> f64 {
    let option = |key: &str| options[key].as_f64().unwrap_or(0.0);
    let log_sigmoid = |x: f64| -(-x).exp().ln_1p();
    let beta = option("pref_beta");
    let [chosen_mean, rejected_mean] = [0, 1].map(|side| sums[side] / lengths[side]);
    let margin = sums[0] - reference[0] - sums[1] + reference[1];
    let log_odds = |mean: f64| mean - (1.0 - mean.exp()).ln();
    let loss = match options["pref_loss"].as_str().unwrap() {
        "sigmoid" => {
            let smoothing = option("dpo_label_smoothing");
            -(1.0 - smoothing) * log_sigmoid(beta * margin) - smoothing * log_sigmoid(-beta * margin)
        }
        "hinge" => (1.0 - beta * margin).max(0.0),
        "ipo" => {
            let reference_margin = reference[0] / lengths[0] - reference[1] / lengths[1];
            (chosen_mean - rejected_mean - reference_margin - 0.5 / beta).powi(2)
        }
        "simpo" => -log_sigmoid(beta * (chosen_mean - rejected_mean) - option("simpo_gamma")),
        _ => -chosen_mean - beta * log_sigmoid(log_odds(chosen_mean) - log_odds(rejected_mean)),
    };
    loss - option("pref_ftx") * chosen_mean
}

fn check_dpo(work: &Workdir, guest: &mut Guest, options: &Value) {
    let examples: Vec<_> = reference_pairs(work).iter().flat_map(list).map(unevenly_weighted).collect();
    let pairs: Vec<_> = examples.chunks(2).collect();
    let count = pairs.len() as f64;
    let lengths: Vec<f64> = examples.iter().map(|example| numbers(&example["weights"]).iter().sum()).collect();
    let scores = guest.call(json!(["log_probs", examples, { "temperature": 0.8 }]));
    let sums = weighted_sums(&examples, &scores);
    let of_base = guest.call(json!(["log_probs", examples, { "temperature": 0.8, "policy": "base" }]));
    let reference = weighted_sums(&examples, &of_base);

    let mut loss = 0.0;
    let mut linear = Vec::new();
    for first in (0..examples.len()).step_by(2) {
        let loss_at = |sums| pair_loss(options, sums, &reference[first..], &lengths[first..]) / count;
        let chosen = sums[first];
        let rejected = sums[first + 1];
        loss += loss_at([chosen, rejected]);
        linear.push(reweighted(&examples[first], |_| -slope(|chosen| loss_at([chosen, rejected]), chosen)));
        linear.push(reweighted(&examples[first + 1], |_| -slope(|rejected| loss_at([chosen, rejected]), rejected)));
    }
    guest.call(json!(["forward_backward", linear, { "temperature": 0.8 }]));
    let gradient = take_gradient(work, guest);

    let options = merged(options.clone(), json!({ "temperature": 0.8 }));
    let has_reference = options["pref_loss"] != "orpo" && options["pref_loss"] != "simpo";
    let by_policy =
        if has_reference { merged(options.clone(), json!({ "reference": "base" })) } else { options.clone() };
    let given = has_reference.then(|| reference.chunks(2).collect::<Vec<_>>());
    let found = guest.call(json!(["host_dpo", pairs, by_policy]));
    let evaluated = guest.call(json!(["host_dpo", pairs, merged(options, json!({ "forward_only": true })), given]));
    for report in [&found, &evaluated] {
        assert_near(&report["loss"], &json!(loss), 1e-5 * loss.max(1.0), "the loss");
        assert_close(&flattened(&report["scores"]), &flattened(&scores), 1e-5, "the scores");
    }
    assert_close(&take_gradient(work, guest), &gradient, 1e-4, "the gradient");
}

#[test]
fn every_variant_of_dpo_agrees_with_two_passes() {
    let work = Workdir::new();
    let longest = reference_pairs(&work).iter().flat_map(list).map(|example| list(&example["tokens"]).len()).max();
    // With this `cutoff_len`, the longest pair does not fit a micro-batch.
    for (devices, cutoff_len) in [("cpu", Some(256)), ("cpu,cpu", longest)] {
        let mut guest = open(&work, devices, json!({ "cutoff_len": cutoff_len }));
        for options in [
            json!({ "pref_loss": "sigmoid", "pref_beta": 0.2, "dpo_label_smoothing": 0.1, "pref_ftx": 0.3 }),
            json!({ "pref_loss": "hinge", "pref_beta": 0.01 }),
            json!({ "pref_loss": "ipo", "pref_beta": 0.5 }),
            json!({ "pref_loss": "orpo", "pref_beta": 0.3 }),
            json!({ "pref_loss": "simpo", "pref_beta": 2.0, "simpo_gamma": 0.7 }),
        ] {
            println!("{devices} {options}");
            check_dpo(&work, &mut guest, &options);
        }
    }
}

#[test]
fn dpo_compares_with_the_initial_policy_and_takes_replies_without_weight() {
    on_every_setup("llama", |work, guest| {
        let found = guest.call(json!(["host_dpo", reference_pairs(work)]));
        assert_near(&found["loss"], &json!(2_f64.ln()), 1e-5, "the first loss");
        guest.call(json!(["optim_step", 0.01]));
        let metrics = &guest.call(json!(["host_dpo", reference_pairs(work), { "forward_only": true }]))["metrics"];
        assert!(metrics["rewards/accuracies"] == 1.0 && metrics["rewards/margins"].as_f64() > Some(0.0), "{metrics}");

        let empty = json!({ "tokens": [3, 4], "weights": [0, 0] });
        let found = guest.call(json!(["host_dpo", [[empty, empty]], {}, [[0, 10]]]));
        assert_near(&found["loss"], &json!((-1_f64).exp().ln_1p()), 1e-6, "a pair without weights");
        assert!(found["scores"] == json!([[0.0, 0.0], [0.0, 0.0]]) && guest.call(json!(["optim_step", 0])) == 0.0);
    });
}

/// Returns rollouts whose ratios are on both sides of both limits, with advantages of both signs.
fn rollouts(work: &Workdir, guest: &mut Guest) -> Vec<Value> {
    let mut examples: Vec<_> = list(&batch(work)).iter().map(unevenly_weighted).collect();
    examples.push(json!({ "tokens": [3, 4], "weights": [0, 0] }));
    let scores = guest.call(json!(["log_probs", examples, { "temperature": 0.8 }]));
    let rollout = |(example, scores): (Value, &Value)| {
        let mut old = Vec::new();
        let mut advantages = Vec::new();
        for (token, score) in numbers(scores).into_iter().enumerate() {
            // An entry that is to be ignored becomes a NaN.
            old.push((score != 0.0).then(|| score - [0.5_f64, 0.85, 1.0, 1.25, 1.6][token % 5].ln()));
            advantages.push([1.5, -1.0, 0.25][token % 3]);
        }
        merged(example, json!({ "old": old, "advantages": advantages }))
    };
    examples.into_iter().zip(list(&scores)).map(rollout).collect()
}

#[test]
fn the_policy_gradient_agrees_with_two_passes() {
    on_every_setup("llama", |work, guest| {
        let rollouts = rollouts(work, guest);
        let scores = guest.call(json!(["log_probs", rollouts, { "temperature": 0.8 }]));
        let total: f64 = rollouts.iter().flat_map(|rollout| numbers(&rollout["weights"])).sum();
        let mut loss = 0.0;
        let mut linear = Vec::new();
        let mut is_clipped = Vec::new();
        for (rollout, scores) in rollouts.iter().zip(list(&scores)) {
            let mut weights = numbers(&rollout["weights"]);
            for (token, weight) in weights.iter_mut().enumerate().filter(|(_, weight)| **weight != 0.0) {
                let [score, old, advantage] =
                    [scores, &rollout["old"], &rollout["advantages"]].map(|values| values[token].as_f64().unwrap());
                let share = *weight / total;
                let loss_at = |score: f64| {
                    let ratio = (score - old).exp();
                    -share * (ratio * advantage).min(ratio.clamp(0.9, 1.3) * advantage)
                };
                loss += loss_at(score);
                *weight = -slope(loss_at, score);
                is_clipped.push(f64::from(*weight == 0.0));
            }
            linear.push(json!({ "tokens": rollout["tokens"], "weights": weights }));
        }
        guest.call(json!(["forward_backward", linear, { "temperature": 0.8 }]));
        let gradient = take_gradient(work, guest);

        let options = json!({ "temperature": 0.8, "clip": 0.1, "clip_high": 0.3 });
        let found = guest.call(json!(["host_policy_gradient", rollouts, options]));
        let summed = merged(options, json!({ "reduction": "sum", "forward_only": true }));
        let summed = guest.call(json!(["host_policy_gradient", rollouts, summed]));
        let clip_fraction = is_clipped.iter().sum::<f64>() / is_clipped.len() as f64;
        assert!(clip_fraction > 0.1 && clip_fraction < 0.9);
        assert_near(&found["loss"], &json!(loss), 1e-5, "the loss");
        assert_near(&summed["loss"], &json!(loss * total), 1e-5 * total, "the sum");
        assert_near(&found["metrics"]["clip_fraction"], &json!(clip_fraction), 1e-9, "clip_fraction");
        assert_close(&flattened(&found["scores"]), &flattened(&scores), 1e-5, "the scores");
        assert_close(&take_gradient(work, guest), &gradient, 1e-4, "the gradient");
    });
}

#[test]
fn a_call_in_several_parts_gives_the_loss_metrics_and_gradient_of_one() {
    let work = Workdir::new();
    let mut guest = open(&work, "cpu", json!({}));
    let pairs = reference_pairs(&work);
    let rollouts = rollouts(&work, &mut guest);
    let pair_tokens: usize = pairs.iter().flat_map(list).map(|example| list(&example["tokens"]).len()).sum();
    let rollout_tokens: usize = rollouts.iter().map(|rollout| list(&rollout["tokens"]).len()).sum();
    // A part has 65,536 tokens of pairs, or half as many of rollouts.
    for (method, small, options, copies) in [
        ("host_dpo", pairs, json!({ "reference": "base" }), 70_000 / pair_tokens),
        ("host_policy_gradient", rollouts, json!({ "temperature": 0.8 }), 35_000 / rollout_tokens),
    ] {
        let expected = guest.call(json!([method, small, options]));
        let gradient = take_gradient(&work, &mut guest);
        let large: Vec<_> = small.iter().cycle().take(copies * small.len()).collect();
        let found = guest.call(json!([method, large, options]));
        assert_near(&found["loss"], &expected["loss"], 1e-5, method);
        for (name, value) in expected["metrics"].as_object().unwrap() {
            assert_near(&found["metrics"][name], value, 1e-4, name);
        }
        assert_close(&flattened(&found["scores"]), &flattened(&expected["scores"]).repeat(copies), 1e-5, method);
        assert_close(&take_gradient(&work, &mut guest), &gradient, 1e-4, method);
    }
    assert_within_plan(&mut guest);
}
