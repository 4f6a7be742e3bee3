//! The `training` interface from a real guest: what a trainer holds, refuses, stores and gives back.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::guest::Guest;
use crate::processes::{children, descriptors, memory, signal};
use crate::trainers::{adapter_config, batch};
use crate::workdir::{Workdir, config, endless, merged};

pub fn fresh(changes: Value) -> Value {
    crate::workdir::merged(adapter_config(json!({ "adapter_name_or_path": null, "lora_dropout": 0.2 })), changes)
}

/// Takes two steps and a sample, whose results depend on every bit of a trainer's state.
pub fn trace(guest: &mut Guest, batch: &Value) -> Value {
    let step = [json!(["cross_entropy", batch]), json!(["optim_step", 0.01])];
    step.iter()
        .chain(&step)
        .chain([&json!(["sample", [[1, 2]], { "max_new_tokens": 4 }])])
        .map(|call| guest.call(call.clone()))
        .collect()
}

#[track_caller]
pub fn assert_refused(answer: &Value, code: &str, cause: &str) {
    assert!(
        answer["error"]["code"] == code && answer["error"]["message"].as_str().unwrap().contains(cause),
        "{answer}"
    );
}

#[test]
fn bad_arguments_are_refused_with_their_index_and_change_nothing() {
    let work = Workdir::new();
    let batch = batch(&work);
    let good = json!({ "tokens": [1, 2], "weights": [0, 1] });
    let expected = trace(&mut Guest::with_trainer(&work, fresh(json!({}))), &batch);
    let mut guest = Guest::with_trainer(&work, fresh(json!({ "template": "chatml" })));
    for (tokens, weights, cause) in [
        (json!([1, 320]), json!([0, 1]), "tokens[1] is 320"),
        (json!([1, 2, 3]), json!([0, 1]), "3 tokens and 2 weights"),
        (json!([1, 2]), json!([0, null]), "weights[1] is NaN"),
        (json!([1, 2]), json!([0, 1e39]), "weights[1] is inf"),
        (json!([1, 2]), json!([1, 1]), "weights[0]"),
        (json!([]), json!([]), "0 tokens"),
        (json!(vec![1; 257]), json!(vec![0; 257]), "cutoff_len"),
    ] {
        for method in ["forward_backward", "log_probs"] {
            let answer = guest.attempt(json!([method, [good, { "tokens": tokens, "weights": weights }]]));
            assert_refused(&answer, "invalid", cause);
            assert_eq!(answer["error"]["index"], 1);
        }
    }
    work.write("saves/cut/adapter_config.json", work.read("adapter/adapter_config.json"));
    work.write("saves/cut/adapter_model.safetensors", &work.read("adapter/adapter_model.safetensors")[..9000]);
    for (call, code, cause) in [
        (json!(["forward_backward", []]), "invalid", "batch is empty"),
        (json!(["forward_backward", [good], { "policy": "base" }]), "invalid", "unknown field `policy`"),
        (json!(["log_probs", [good], { "temperature": 0 }]), "invalid", "temperature is 0"),
        (json!(["log_probs", [good], { "policy": "old" }]), "invalid", "policy"),
        (json!(["sample", []]), "invalid", "prompts is empty"),
        (json!(["sample", [[1], [999]]]), "invalid", "prompts[1]"),
        (json!(["sample", [[1]], { "max_tokens": 3 }]), "invalid", "max_tokens"),
        (json!(["sample", [[1]], { "top_p": 0 }]), "invalid", "top_p"),
        (json!(["sample", [[1]], { "stop": [""] }]), "invalid", "stop[0]"),
        (json!(["optim_step", null]), "invalid", "learning-rate"),
        (json!(["decode", [320]]), "invalid", "tokens[0]"),
        (json!(["encode_chat", [{ "role": "user", "content": "", "wieght": 0 }]]), "invalid", "wieght"),
        (json!(["log", { "loss": null }]), "invalid", "loss"),
        (json!(["reset", fresh(json!({ "bf16": true }))]), "invalid", "keeps the loaded model"),
        (json!(["reset", fresh(json!({ "dataset": "absent", "template": "chatml" }))]), "invalid", "absent"),
        (json!(["reset", fresh(json!({ "cutoff_len": 8192 }))]), "over-budget", "cutoff_len"),
        (json!(["load", "saves/cut"]), "invalid", "adapter_model.safetensors"),
        (json!(["save", "elsewhere"]), "denied", "--write"),
    ] {
        assert_refused(&guest.attempt(call), code, cause);
    }
    assert_eq!(trace(&mut guest, &batch), expected);
}

#[test]
fn a_reply_of_weight_zero_is_not_trained_in_a_prompt_either() {
    let work = Workdir::new();
    let mut guest = Guest::with_trainer(&work, fresh(json!({ "template": "chatml" })));
    let user = json!({ "role": "user", "content": "a" });
    for weight in [0, 1] {
        let reply = json!({ "role": "assistant", "content": "b", "weight": weight });
        for chat in [json!([user, reply]), json!([user, reply, user])] {
            let row = guest.call(json!(["encode_chat", chat]));
            assert_eq!(row["weights"].as_array().unwrap().contains(&json!(1.0)), weight == 1, "{chat}");
        }
    }
}

#[test]
fn a_gradient_that_is_not_finite_changes_no_parameter() {
    let work = Workdir::new();
    let batch = batch(&work);
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({})));
    let before = guest.call(json!(["log_probs", batch]));
    guest.call(json!(["forward_backward", [{ "tokens": [1, 2, 3], "weights": [0, 3e38, 3e38] }]]));
    assert_eq!(guest.call(json!(["optim_step", 0.1])), Value::Null);
    assert!(guest.call(json!(["log_probs", batch])) == before && guest.call(json!(["info"]))["step"] == 0);
    let first = trace(&mut guest, &batch);
    guest.call(json!(["reset", adapter_config(json!({}))]));
    assert_eq!(trace(&mut guest, &batch), first);
}

#[test]
fn a_saved_trainer_goes_on_with_the_same_bits_and_reset_is_as_good_as_new() {
    let work = Workdir::new();
    let batch = batch(&work);
    let mut guest = Guest::with_trainer(&work, fresh(json!({})));
    let first = trace(&mut guest, &batch);
    let worker = guest.worker();
    guest.call(json!(["save", "saves/two"]));
    let second = trace(&mut guest, &batch);

    guest.call(json!(["reset", fresh(json!({ "seed": 7, "lora_rank": 4 }))]));
    assert_ne!(trace(&mut guest, &batch), first);
    assert_refused(&guest.attempt(json!(["load", "saves/two"])), "invalid", "rank 8");
    guest.call(json!(["reset", fresh(json!({}))]));
    assert_eq!((trace(&mut guest, &batch), guest.worker()), (first, worker));

    let mut other = Guest::with_trainer(&work, fresh(json!({ "seed": 9 })));
    other.call(json!(["forward_backward", batch]));
    other.call(json!(["load", "saves/two"]));
    assert_eq!((&other.call(json!(["info"]))["step"], trace(&mut other, &batch)), (&json!(2), second));
    other.call(json!(["reset", adapter_config(json!({ "adapter_name_or_path": "saves/two" }))]));
    work.train("adapter_name_or_path=saves/two").ok();
}

#[test]
fn logged_metrics_reach_the_log_and_the_plots() {
    let work = Workdir::new();
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({})));
    guest.call(json!(["log", { "loss": 2.5, "../reward": 1 }]));
    guest.call(json!(["log", { "loss": 1.5, "step": 9 }]));
    guest.call(json!(["save", "saves/log"]));
    let (code, stderr) = guest.finish();
    assert!(code == Some(0) && stderr.contains("loss 2.5000"), "{stderr}");
    let log = String::from_utf8(work.read("saves/log/trainer_log.jsonl")).unwrap();
    let last: Value = serde_json::from_str(log.lines().nth(1).unwrap()).unwrap();
    assert_eq!(json!([last["current_steps"], last["loss"]]), json!([9, 1.5]));
    assert!(
        ["training_loss.png", "training____reward.png"]
            .iter()
            .all(|name| work.read(&format!("saves/log/{name}")).starts_with(b"\x89PNG"))
    );
}

#[test]
fn a_trainer_that_does_not_train_reserves_no_gradients() {
    let work = Workdir::new();
    let large = |trains: bool| fresh(json!({ "do_train": trains, "cutoff_len": 4096, "lora_rank": 256 }));
    let mut judge = Guest::with_trainer(&work, large(false));
    let mut student = Guest::with_trainer(&work, large(true));
    assert!(judge.held() + (8 << 20) < student.held(), "{} and {}", judge.held(), student.held());
    for call in
        [json!(["log_probs", batch(&work)]), json!(["sample", [[1, 2]], { "max_new_tokens": 5, "temperature": 0 }])]
    {
        assert_eq!(judge.call(call.clone()), student.call(call));
    }
    assert_refused(&judge.attempt(json!(["forward_backward", batch(&work)])), "invalid", "do_train");
}

#[test]
fn a_trainer_opened_used_and_dropped_100_times_leaves_nothing_behind() {
    let work = Workdir::new();
    let batch = batch(&work);
    let mut guest = Guest::start(&work, "");
    let mut first = None;
    let mut warm = None;
    for round in 0..100 {
        guest.ask(json!(["open", fresh(json!({ "dataset": "tiny", "template": "chatml", "plot_loss": false })), "t"]));
        let found = trace(&mut guest, &batch);
        assert!(found == *first.get_or_insert_with(|| found.clone()));
        guest.call(json!(["log", { "round": round }]));
        guest.call(json!(["save", "saves/out"]));
        guest.ask(json!(["drop", "t"]));
        assert_eq!((guest.held(), children(guest.host())), (0, vec![]));
        if round == 10 {
            warm = memory(guest.host(), "VmRSS:").zip(Some(descriptors(guest.host())));
        }
    }
    let (resident, open) = warm.unwrap();
    assert!(memory(guest.host(), "VmRSS:").unwrap() < resident + (2 << 20) && descriptors(guest.host()) == open);
    assert!(work.listing("../tmp").is_empty() && work.listing("saves/out").keys().all(|name| !name.starts_with('.')));
}

#[test]
fn leaked_trainers_meet_the_limit_and_end_with_the_guest() {
    let work = Workdir::new();
    let mut guest = Guest::start(&work, "--threads 1");
    let answers: Vec<_> =
        (0..33).map(|name| guest.ask(json!(["open", adapter_config(json!({})), name.to_string()]))).collect();
    assert!(
        answers[..32].iter().all(|opened| *opened == true) && answers[32]["error"]["reason"] == "too-many-trainers"
    );
    let workers = children(guest.host());
    guest.tell(json!(["exit", 7]));
    assert_eq!((workers.len(), guest.ended().0), (32, Some(7)));
    assert!(!workers.into_iter().any(crate::processes::is_alive));
}

#[test]
fn a_dead_workers_calls_fail_and_its_memory_returns() {
    let work = Workdir::new();
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({})));
    signal(guest.worker(), Signal::KILL);
    crate::processes::eventually("the memory returns", || guest.held() == 0);
    for call in [json!(["log_probs", batch(&work)]), json!(["encode", "a"]), json!(["save", "saves/out"])] {
        assert_refused(&guest.attempt(call), "failed", "SIGKILL");
    }
    guest.call(json!(["discard_gradient"]));
    assert_eq!(guest.ask(json!(["open", adapter_config(json!({})), "next"])), true);
}

#[test]
fn the_key_device_places_runs_and_trainers_under_each_devices_budget() {
    let work = Workdir::new().with_gpus("8.0:2048,8.9:2048");
    let mut guest = Guest::start(&work, "--device cuda:1,cpu");
    for (asked, given) in [(json!(null), "cuda:1,cpu"), (json!("cpu"), "cpu"), (json!("cuda"), "cuda:1")] {
        assert_eq!(guest.ask(json!(["run_exp", config(json!({ "device": asked, "max_steps": 1 }))]))["device"], given);
    }
    assert_refused(
        &guest.ask(json!(["open", adapter_config(json!({ "device": "cuda:0" })), "t"])),
        "denied",
        "--device",
    );
    assert_refused(&guest.ask(json!(["open", adapter_config(json!({ "device": "tpu" })), "t"])), "invalid", "device");

    let work = Workdir::new();
    let each = Guest::start(&work, "").ask(json!(["plan", endless("saves/a")]))["leanest_bytes"].as_u64().unwrap();
    let mut guest = Guest::start(&work, &format!("--device cpu,cpu --memory {}", each * 3 / 2));
    guest.ask(json!(["start", merged(endless("saves/a"), json!({ "device": "cpu:0" })), "a"]));
    assert_eq!(guest.ask(json!(["open", adapter_config(json!({})), "t"]))["error"]["code"], "over-budget");
    assert_eq!(guest.ask(json!(["budget"]))["details"]["devices"][1]["held_bytes"], 0, "both devices, or neither");
    guest.ask(json!(["open", adapter_config(json!({ "device": "cpu" })), "t"]));
    let info = guest.call(json!(["info"]));
    let usage = guest.ask(json!(["budget"]));
    assert_eq!(
        json!([info["device"], info["planned_bytes"]]),
        json!(["cpu:1", usage["details"]["devices"][1]["held_bytes"]])
    );
}

#[test]
fn the_initial_policy_outlasts_its_file_and_a_runs_result_outlasts_a_save() {
    let work = Workdir::new();
    let mut guest = Guest::with_trainer(&work, adapter_config(json!({})));
    let initial = json!(["log_probs", batch(&work), { "policy": "initial" }]);
    let before = guest.call(initial.clone());
    work.train("output_dir=saves/run").ok();
    work.write("adapter/adapter_model.safetensors", work.read("saves/run/adapter_model.safetensors"));
    assert!(guest.call(initial) == before);
    assert_refused(&guest.attempt(json!(["save", "saves/run"])), "invalid", "overwrite_output_dir");
}
