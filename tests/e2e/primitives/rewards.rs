//! A reward model that a run trained, scoring replies for a guest.

use serde_json::{Value, json};

use super::{assert_close, open};
use crate::guest::Guest;
use crate::trainer_life::assert_refused;
use crate::trainers::{assert_near, batch, list, numbers};
use crate::workdir::{Workdir, merged};

/// Trains a reward model into `saves/rm`, and returns its loss on its own pairs.
fn train_reward_model(work: &Workdir) -> Value {
    let pair = |last: usize| {
        let chosen = &"1 2 3 4 5"[..2 * last - 1];
        json!({ "prompt": format!("Count to {last}."), "chosen": chosen, "rejected": "No" })
    };
    work.write("data/pairs.json", (2..=5).map(pair).collect::<Value>().to_string());
    let columns = json!({ "prompt": "prompt", "chosen": "chosen", "rejected": "rejected" });
    let pairs = json!({ "file_name": "pairs.json", "ranking": true, "columns": columns });
    work.edit_json("data/dataset_info.json", json!({ "pairs": pairs }));
    let keys = "stage=rm dataset=pairs eval_dataset=pairs do_eval=true max_steps=3 output_dir=saves/rm";
    work.train(keys).ok()["eval_loss"].take()
}

fn reward_model(changes: Value) -> Value {
    merged(
        json!({ "stage": "rm", "adapter_name_or_path": "saves/rm", "template": "chatml", "dataset": "pairs" }),
        changes,
    )
}

/// Returns the rewards of the dataset's replies. Each chosen reply comes before its rejected one.
fn rewards(guest: &mut Guest, policy: &str) -> Vec<f64> {
    let rows = guest.call(json!(["examples", "train"]));
    let replies: Vec<_> = list(&rows).iter().flat_map(|row| [&row["tokens"], &row["rejected"]["tokens"]]).collect();
    numbers(&guest.call(json!(["rewards", replies, { "policy": policy }])))
}

#[test]
fn a_guests_rewards_give_the_runs_evaluation_loss() {
    let work = Workdir::new().with_gpus("8.0:2048");
    let expected = train_reward_model(&work);
    for devices in ["cpu", "cpu,cpu", "cuda"] {
        let mut guest = open(&work, devices, reward_model(json!({ "do_train": false })));
        let rewards = rewards(&mut guest, "current");
        let loss: f64 = rewards.chunks(2).map(|pair| (pair[1] - pair[0]).exp().ln_1p() / 4.0).sum();
        assert_near(&json!(loss), &expected, 1e-5, devices);
        assert_eq!(list(&guest.call(json!(["rewards", [[1], vec![2; 256]]]))).len(), 2);
    }
}

#[test]
fn each_policy_has_its_own_value_head() {
    let work = Workdir::new();
    train_reward_model(&work);
    let trained = rewards(&mut open(&work, "cpu", reward_model(json!({}))), "current");
    let mut guest = open(&work, "cpu", reward_model(json!({ "adapter_name_or_path": null })));
    let first = rewards(&mut guest, "current");
    guest.call(json!(["cross_entropy", batch(&work)]));
    guest.call(json!(["optim_step", 0.01]));
    guest.call(json!(["snapshot", "tuned"]));
    guest.call(json!(["save", "saves/tuned"]));
    let tuned = rewards(&mut guest, "current");
    assert!(first != tuned && tuned != trained);

    work.train("stage=rm dataset=pairs adapter_name_or_path=saves/tuned max_steps=3 output_dir=saves/later").ok();
    guest.call(json!(["load", "saves/later"]));
    assert!(rewards(&mut guest, "current") != tuned && rewards(&mut guest, "tuned") == tuned);
    assert_close(&rewards(&mut guest, "initial"), &first, 1e-5, "the initial rewards");
    guest.call(json!(["load", "saves/tuned"]));
    assert_eq!(rewards(&mut guest, "current"), tuned);
    assert_refused(&guest.attempt(json!(["rewards", [[1]], { "policy": "base" }])), "invalid", "no value head");
    assert_refused(&guest.attempt(json!(["rewards", [[1], []]])), "invalid", "sequences[1]");
}
