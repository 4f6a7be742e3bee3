//! Data parallel training: one run on several devices.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::budget::{bytes, with_large_model};
use crate::cuda::events;
use crate::guest::Guest;
use crate::processes::{children, eventually, signal};
use crate::train::{ADAPTER, assert_same_metrics, losses, matches_llamafactory};
use crate::trainers::{adapter_config, batch, check_family};
use crate::workdir::{Answer, Workdir, config, endless, merged};

const GPUS: &str = "8.0:2048,8.0:2048,8.0:2048";

#[test]
fn two_and_three_workers_take_llamafactorys_steps() {
    for (devices, accumulation) in
        [("cpu,cpu", 3), ("cpu,cpu,cpu", 2), ("cuda,cuda", 3), ("cuda:2,cuda:0,cuda:1", 2), ("cpu,cuda", 3)]
    {
        let keys =
            format!("--device {devices} per_device_train_batch_size=1 gradient_accumulation_steps={accumulation}");
        ["llama", "mamba2"].into_iter().for_each(|family| matches_llamafactory(family, &keys));
        matches_llamafactory("head64", &format!("{keys} bf16=true"));
    }
}

#[test]
fn data_parallel_matches_one_worker_with_dropout_shuffling_evaluation_and_steps_of_fewer_rows_than_workers() {
    let work = Workdir::new().with_gpus(GPUS);
    // Four rows are trained on, so every second step has only one row.
    let keys = "adapter_name_or_path=null lora_dropout=0.2 val_size=2 eval_strategy=epoch gradient_accumulation_steps=1 \
                max_steps=-1 num_train_epochs=2 learning_rate=1e-3 overwrite_output_dir=true";
    let alone = work.train(&format!("{keys} per_device_train_batch_size=3 --device cpu")).ok();
    for devices in ["cpu,cpu,cpu", "cuda,cuda,cuda"] {
        let train = || {
            (work.train(&format!("{keys} per_device_train_batch_size=1 --device {devices}")).ok(), work.read(ADAPTER))
        };
        let (report, adapter) = train();
        assert_same_metrics(&report, &alone);
        assert!(train().1 == adapter, "the same bits every time");
    }
}

#[test]
fn gpus_all_reduce_through_nccl_within_their_plan_and_through_the_host_without_it() {
    let work = Workdir::new().with_gpus("8.0:2048,8.0:2048:100");
    let train = |variable: &str| {
        let mut command = work.fthost("train train.yaml --device cuda:0,cuda:1 overwrite_output_dir=true --json");
        (Answer::of(command.env(variable, "1")).ok(), events(&work, "sum").len())
    };
    let (direct, sums) = train("UNUSED");
    let (relayed, later_sums) = train("EMULATED_CUDA_NO_NCCL");
    assert_eq!([sums, later_sums], [2 * (1 + 6); 2]);
    assert_same_metrics(&relayed, &direct);
    let [direct_notices, relayed_notices] = [&direct, &relayed].map(|report| report["notices"].as_array().unwrap());
    assert!(matches!(&direct_notices[..], [only] if only.to_string().contains("computes in f32")), "{direct}");
    assert!(relayed_notices[1].as_str().unwrap().contains("through the host"), "{relayed}");
    assert_eq!(bytes(&direct, "peak_bytes") - bytes(&relayed, "peak_bytes"), 200 << 20);
    assert_eq!(direct["devices"][0]["planned_bytes"], direct["devices"][1]["planned_bytes"]);
    work.train("--device cuda,cuda,cuda").fails(2, "invalid", &["no GPU is left"]);
    work.train("--device cuda:0,cuda:0").fails(2, "invalid", &["no GPU is left"]);
}

#[test]
fn a_gpu_without_room_refuses_the_run_before_any_is_opened() {
    let work = Workdir::new().with_gpus("8.0:2048,8.0:2048:1500");
    assert_eq!(work.train("--device cuda:0,cuda:1").fails(3, "over-budget", &[])["available_bytes"], 548 << 20);
    assert_eq!(events(&work, "context"), []);
}

#[test]
fn very_uneven_rows_leave_the_workers_peaks_within_two_percent() {
    let work = with_large_model();
    let row = |words: usize| json!({ "instruction": "Count.", "output": "one 2 three ".repeat(words) });
    work.write("rows.json", json!([200, 1, 1, 2, 1, 1, 1, 30].map(row)).to_string());
    let report = work.train("--device cpu,cpu disable_shuffling=true val_size=1").ok();
    let [first, second] = [0, 1].map(|rank| bytes(&report["devices"][rank], "peak_bytes"));
    assert!(first.abs_diff(second) < first / 50 && first.max(second) <= bytes(&report, "planned_bytes"), "{report}");
}

#[test]
fn a_checkpoint_resumes_on_another_number_of_devices() {
    let work = Workdir::new();
    let keys =
        "adapter_name_or_path=null lora_dropout=0.1 gradient_accumulation_steps=1 max_steps=-1 num_train_epochs=3";
    let train = |dir: &str, rows: u64, devices: &str, more: &str| {
        work.train(&format!("{keys} output_dir={dir} per_device_train_batch_size={rows} --device {devices} {more}"))
            .ok()
    };
    let whole = train("whole", 1, "cpu,cpu", "");
    train("same", 1, "cpu,cpu", "stop_at_step=4");
    train("same", 1, "cpu,cpu", "");
    assert!(work.read("same/adapter_model.safetensors") == work.read("whole/adapter_model.safetensors"));

    train("moved", 2, "cpu", "stop_at_step=2");
    train("moved", 1, "cpu,cpu", "stop_at_step=5");
    assert_same_metrics(&train("moved", 2, "cpu", ""), &whole);

    // With the same config the steps change size, and every row is still seen three times.
    train("wider", 1, "cpu,cpu", "stop_at_step=4");
    let wider = train("wider", 1, "cpu,cpu,cpu", "");
    assert_eq!(
        json!([wider["steps"], wider["tokens"], wider["log_history"][7]["epoch"]]),
        json!([8, whole["tokens"], 3.0])
    );
    assert!(
        losses(&wider)[..4] == losses(&whole)[..4] && wider["notices"].to_string().contains("rows in a step was 2")
    );
}

#[test]
fn a_trainer_on_several_devices_scores_trains_and_samples_as_one_does() {
    check_family(&Workdir::new(), "llama", "--device cpu,cpu,cpu", json!({}));
    check_family(&Workdir::of("mamba2").with_gpus(GPUS), "mamba2", "--device cuda,cuda", json!({}));

    let work = Workdir::new();
    let [one, three] = ["cpu", "cpu,cpu,cpu"].map(|devices| {
        let mut guest = Guest::start(&work, &format!("--device {devices}"));
        let row = json!([batch(&work)[0]]);
        guest.ask(json!(["open", adapter_config(json!({})), "t"]));
        let step = |guest: &mut Guest| {
            [json!(["forward_backward", row]), json!(["optim_step", 0.01])].map(|call| guest.call(call))
        };
        let first = step(&mut guest);
        guest.call(json!(["save", format!("saves/{devices}")]));
        guest.call(json!(["reset", adapter_config(json!({}))]));
        assert_eq!(guest.attempt(json!(["load", "saves/absent"]))["error"]["code"], "invalid");
        guest.call(json!(["load", format!("saves/{devices}")]));
        let drawn = guest.call(json!(["sample", [[5], [6, 7], [5], [9]], { "max_new_tokens": 4, "seed": 1 }]));
        let texts: Value = drawn.as_array().unwrap().iter().map(|completion| completion["tokens"].clone()).collect();
        json!([first, step(&mut guest), texts])
    });
    assert_eq!(one, three);
}

/// Sends `sent_signal` to rank 1 of two once there is a checkpoint, and returns the error's message.
fn error_after_signal(work: &Workdir, devices: &str, keys: Value, sent_signal: Signal) -> String {
    let mut guest = Guest::start(work, &format!("--device {devices}"));
    let saving = merged(json!({ "save_steps": 2, "save_total_limit": 2, "learning_rate": 1e-5 }), keys);
    guest.ask(json!(["start", merged(endless("saves/a"), saving), "a"]));
    // By the time of the second checkpoint, the host has been told of the first.
    eventually("a second checkpoint", || work.checkpoints("saves/a").last() > Some(&2));
    let is_follower = |pid: &u32| {
        let mut files = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        !files.any(|file| file.path().read_link().is_ok_and(|target| target.ends_with("saves/a")))
    };
    signal(children(guest.host()).into_iter().find(is_follower).unwrap(), sent_signal);
    let error = guest.ask(json!(["wait", "a"]))["error"].clone();
    assert_eq!((guest.held(), children(guest.host())), (0, vec![]));

    let last = *work.checkpoints("saves/a").last().unwrap();
    let rest = json!({ "output_dir": "saves/a", "resume_from_checkpoint": true, "max_steps": last + 1 });
    assert_eq!(guest.ask(json!(["run_exp", config(rest)]))["resumed_from_step"], last);
    error["message"].as_str().unwrap().to_owned()
}

#[test]
fn a_worker_that_dies_ends_the_run_and_is_named() {
    for (work, devices) in [(Workdir::new(), "cpu:0,cpu:1"), (Workdir::new().with_gpus(GPUS), "cuda:0,cuda:1")] {
        let message = error_after_signal(&work, &devices.replace("cpu:0,cpu:1", "cpu,cpu"), json!({}), Signal::KILL);
        let named = format!("{}: the worker process died (signal: 9", devices.split_once(',').unwrap().1);
        assert!(message.starts_with(&named) && message.contains("last checkpoint"), "{message}");
    }
}

#[test]
fn a_worker_that_hangs_ends_the_run_and_is_named() {
    let message = error_after_signal(&Workdir::new(), "cpu,cpu", json!({}), Signal::STOP);
    assert!(message.starts_with("cpu:1: the worker gave no sign of life for 30 s"), "{message}");
    let message = error_after_signal(&Workdir::new(), "cpu,cpu", json!({ "ddp_timeout": 10 }), Signal::STOP);
    assert!(message.starts_with("cpu:1: the worker kept the others waiting for 10 s"), "{message}");
}

#[test]
fn a_warning_signal_to_any_worker_or_to_the_host_saves_and_stops() {
    for target in 0..3 {
        let work = Workdir::new();
        let mut command =
            work.fthost("train train.yaml --device cpu,cpu max_steps=1000000000 learning_rate=1e-6 --json");
        let host = command.arg("save_strategy=no").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        eventually("a step", || work.path("output/trainer_log.jsonl").metadata().is_ok_and(|log| log.len() > 500));
        signal(children(host.id()).get(target).copied().unwrap_or(host.id()), Signal::USR1);
        let error = Answer::from(host.wait_with_output().unwrap()).fails(1, "cancelled", &["warning", "checkpoint-"]);
        assert!(error["reason"] == "time-limit" && work.checkpoints("output").len() == 1, "{error}");
    }
}
