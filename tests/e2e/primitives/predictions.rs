//! Scores at every position with their top k, and several weighted targets for each token.

use serde_json::{Value, json};

use super::{assert_close, assert_within_plan, flattened, on_every_setup, open, take_gradient};
use crate::guest::Guest;
use crate::trainers::{batch, list, numbers};
use crate::workdir::Workdir;

/// Returns the example that trains `target` after `prefix`, and nothing else.
fn single_target(prefix: &[Value], target: &Value, weight: f64) -> Value {
    let mut weights = vec![0.0; prefix.len()];
    weights.push(weight);
    json!({ "tokens": ([prefix, std::slice::from_ref(target)].concat()), "weights": weights })
}

fn last_scores(guest: &mut Guest, method: &str, examples: &[Value], options: &Value) -> Vec<f64> {
    let scores = guest.call(json!([method, examples, options]));
    list(&scores).iter().map(|scores| *numbers(scores).last().unwrap()).collect()
}

fn check_top_k(work: &Workdir, guest: &mut Guest) {
    let vocab = guest.call(json!(["info"]))["vocab_size"].as_u64().unwrap();
    let mut sequences: Vec<_> = list(&batch(work)).iter().map(|example| example["tokens"].clone()).collect();
    sequences.extend([json!([7]), json!([9, 8, 5])]);
    let options = json!({ "temperature": 0.7 });
    let found = guest.call(json!(["score_tokens", sequences, { "temperature": 0.7, "top_k": 64 }]));
    let plain = guest.call(json!(["score_tokens", sequences, options]));
    for (index, tokens) in sequences.iter().enumerate() {
        let weights: Vec<_> = (0..list(tokens).len()).map(|token| u8::from(token > 0)).collect();
        let expected =
            numbers(&guest.call(json!(["log_probs", [{ "tokens": tokens, "weights": weights }], options]))[0]);
        let scored = numbers(&found[index]["log_probs"]);
        assert!(scored.len() == expected.len() && scored.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4));
        assert_eq!(list(&found[index]["top"]).len(), 64 * scored.len());
        assert_eq!(numbers(&found[index]["top_log_probs"])[..64], [0.0; 64]);
        assert!(plain[index]["log_probs"] == found[index]["log_probs"] && plain[index]["top"] == json!([]));
    }

    // The whole distribution after [9, 8] comes from one example for each id.
    let every: Vec<_> = (0..vocab).map(|id| single_target(&[json!(9), json!(8)], &json!(id), 1.0)).collect();
    let by_id = last_scores(guest, "log_probs", &every, &options);
    let mut ranked = by_id.clone();
    ranked.sort_by(|a, b| b.total_cmp(a));
    let last = list(&found).last().unwrap();
    let of_top_ids: Vec<_> = numbers(&last["top"])[128..].iter().map(|id| by_id[*id as usize]).collect();
    assert_close(&numbers(&last["top_log_probs"])[128..], &ranked[..64], 1e-5, "the top log-probabilities");
    assert_close(&of_top_ids, &ranked[..64], 1e-5, "the top ids");
}

#[test]
fn every_token_is_scored_with_the_likeliest_ids_in_its_place() {
    on_every_setup("llama", check_top_k);
}

/// The examples differ in their numbers of targets, and have repeated targets, negative weights and untrained tokens.
fn soft_examples(work: &Workdir) -> Vec<Value> {
    let soft_example = |(example, k): (&Value, usize)| {
        let tokens = &list(&example["tokens"])[..7];
        let entries = 0..tokens.len() * k;
        let targets: Vec<_> = entries.clone().map(|entry| entry * entry % 5 + 11 * (entry / k)).collect();
        let weight = |entry: usize| if (entry / k).is_multiple_of(3) { 0.0 } else { (entry % 7) as f64 / 8.0 - 0.25 };
        json!({ "tokens": tokens, "k": k, "targets": targets, "weights": entries.map(weight).collect::<Vec<_>>() })
    };
    list(&batch(work)).iter().zip([6, 2, 6]).map(soft_example).collect()
}

fn check_soft_targets(work: &Workdir, guest: &mut Guest) {
    let examples = soft_examples(work);
    let options = json!({ "temperature": 1.3 });
    let mut singles = Vec::new();
    let mut unweighted = Vec::new();
    // For each target, this says whether its token is the first, and whether the token has any weight.
    let mut kinds = Vec::new();
    for example in &examples {
        let k = example["k"].as_u64().unwrap() as usize;
        let weights = numbers(&example["weights"]);
        for (entry, target) in list(&example["targets"]).iter().enumerate() {
            let position = entry / k;
            let prefix = &list(&example["tokens"])[..position.max(1)];
            singles.push(single_target(prefix, target, weights[entry]));
            unweighted.push(single_target(prefix, target, 1.0));
            kinds.push((position == 0, weights[position * k..][..k].iter().any(|weight| *weight != 0.0)));
        }
    }
    let scores = last_scores(guest, "log_probs", &unweighted, &options);
    let expected = |all_positions: bool| -> Vec<f64> {
        let is_scored = kinds.iter().map(|(is_first, has_weight)| *has_weight || (all_positions && !is_first));
        scores.iter().zip(is_scored).map(|(score, is_scored)| if is_scored { *score } else { 0.0 }).collect()
    };
    guest.call(json!(["forward_backward", singles, options]));
    let gradient = take_gradient(work, guest);

    for all_positions in [false, true] {
        let options = json!({ "temperature": 1.3, "all_positions": all_positions });
        for method in ["score_targets", "forward_backward_targets"] {
            let found = guest.call(json!([method, examples, options]));
            assert_close(&flattened(&found), &expected(all_positions), 1e-5, method);
        }
        assert_close(&take_gradient(work, guest), &gradient, 1e-4, "the gradient");
    }
}

#[test]
fn several_targets_give_the_sum_of_the_gradients_of_each() {
    on_every_setup("llama", check_soft_targets);
}

#[test]
fn top_k_and_targets_follow_a_soft_cap_and_an_adapter_on_the_head() {
    for family in ["gemma3_text", "llama_lm_head"] {
        let work = Workdir::of(family);
        let mut guest = open(&work, "cpu", json!({}));
        check_top_k(&work, &mut guest);
        check_soft_targets(&work, &mut guest);
    }
}

#[test]
fn one_target_for_each_token_trains_as_forward_backward_does_under_dropout_and_offloading() {
    let work = Workdir::new();
    let keys = json!({ "adapter_name_or_path": null, "lora_dropout": 0.3, "offload": "all", "quantization_bit": 8 });
    let norms = ["forward_backward", "forward_backward_targets"].map(|method| {
        let mut examples = batch(&work);
        for example in examples.as_array_mut().unwrap() {
            example["k"] = json!(1);
            example["targets"] = example["tokens"].clone();
        }
        let mut guest = open(&work, "cpu", keys.clone());
        [(); 2].map(|()| {
            guest.call(json!([method, examples]));
            guest.call(json!(["optim_step", 0.01])).as_f64().unwrap()
        })
    });
    assert_close(&norms[1], &norms[0], 1e-4, "the norms");
}

/// A part holds 4,096 positions with 64 ids each, so the sequence is scored in two.
#[test]
fn a_sequence_with_more_ids_than_a_part_holds_stays_inside_the_plan() {
    let work = Workdir::new();
    let mut guest = open(&work, "cpu", json!({ "cutoff_len": 4200 }));
    let tokens: Vec<_> = (0..4200).map(|position| position * position % 311).collect();
    let wide = guest.call(json!(["score_tokens", [tokens], { "top_k": 64 }]))[0].take();
    let narrow = guest.call(json!(["score_tokens", [tokens], { "top_k": 1 }]))[0].take();
    let top_log_probs = numbers(&wide["top_log_probs"]);
    let likeliest: Vec<_> = top_log_probs.iter().copied().step_by(64).collect();
    assert_close(&numbers(&wide["log_probs"]), &numbers(&narrow["log_probs"]), 1e-6, "the log-probabilities");
    assert_close(&likeliest, &numbers(&narrow["top_log_probs"]), 1e-6, "the likeliest");

    // All the weight is on each token's likeliest id, so that one target for each token gives the same gradient.
    let weights = |k: usize| -> Vec<_> { (0..4200 * k).map(|at| f64::from(at >= k && at % k == 0) / 4096.0).collect() };
    let example = json!({ "tokens": tokens, "k": 64, "targets": wide["top"], "weights": weights(64) });
    let found = guest.call(json!(["forward_backward_targets", [example]]));
    assert_close(&flattened(&found), &top_log_probs, 1e-6, "the targets");
    assert_within_plan(&mut guest);
    let gradient = take_gradient(&work, &mut guest);
    let targets: Vec<_> = list(&wide["top"]).iter().step_by(64).collect();
    let example = json!({ "tokens": tokens, "k": 1, "targets": targets, "weights": weights(1) });
    guest.call(json!(["forward_backward_targets", [example]]));
    assert_close(&gradient, &take_gradient(&work, &mut guest), 1e-4, "the gradient");
}

#[test]
fn targets_without_weight_make_a_step_as_an_example_without_weight_does() {
    let work = Workdir::new();
    let mut guest = open(&work, "cpu,cpu", json!({}));
    let batch = json!([{ "tokens": [1, 2], "k": 1, "targets": [0, 3], "weights": [0, 0] }]);
    for (method, step) in [("forward_backward", 1), ("forward_backward_targets", 2)] {
        assert_eq!(guest.call(json!([method, batch])), json!([[0.0, 0.0]]));
        assert_eq!(guest.call(json!(["optim_step", 0.01])), 0.0);
        assert_eq!(guest.call(json!(["info"]))["step"], step, "{method}");
    }
}
