//! Saving checkpoints, and resuming from them after a pause, a kill, Ctrl-C or a full disk.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use rand_mt::Mt;
use rustix::process::Signal;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::evaluation::OVERFITS;
use crate::guest::Guest;
use crate::methods::{preference_stages, row_for, tuning_methods};
use crate::processes::{children, eventually, is_alive, signal};
use crate::train::ADAPTER;
use crate::workdir::{Answer, Workdir, config, endless, merged};

/// Keys that give a run much state to restore: shuffled rows, three steps to an epoch, dropout, and log entries that
/// span several steps.
const NOISY: &str = "adapter_name_or_path=null lora_dropout=0.2 gradient_accumulation_steps=1 logging_steps=4";

/// Returns all of a run's results that do not depend on the clock: its metrics, its log and its adapter.
fn reproducible_results(work: &Workdir, report: &Value, dir: &str) -> (Value, Vec<u8>) {
    let log = String::from_utf8(work.read(&format!("{dir}/trainer_log.jsonl"))).unwrap();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let lines: Vec<_> = lines.map(|line| json!([line["current_steps"], line["loss"], line["eval_loss"]])).collect();
    let metrics = ["steps", "tokens", "train_loss", "eval_loss", "best_step", "log_history"].map(|key| &report[key]);
    (json!([metrics, lines]), work.read(&format!("{dir}/adapter_model.safetensors")))
}

/// Kills the run of `train.yaml` up to `kills` times, lets it finish, and compares it with a run that was left alone.
/// Returns how many of the kills came while a checkpoint was being saved.
fn kill_and_resume(work: &Workdir, steps: u64, kills: u32) -> u32 {
    let saving = "save_steps=2 save_total_limit=2 val_size=1 eval_strategy=steps eval_steps=7";
    let keys = format!("{NOISY} max_steps={steps} learning_rate=1e-3 {saving}");
    let whole = work.train(&format!("{keys} save_strategy=no output_dir=whole")).ok();

    let mut random = Mt::new(3);
    let mut while_saving = 0;
    let is_saving =
        || [".fthost-staging", ".fthost-committed"].iter().any(|name| work.path("output").join(name).exists());
    for kill in 0..kills {
        let before = work.checkpoints("output");
        let mut host = work
            .fthost(&format!("train train.yaml {keys}"))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        if kill % 4 > 0 {
            eventually("a checkpoint is saved", || {
                work.checkpoints("output").last() > before.last() || host.try_wait().unwrap().is_some()
            });
        }
        std::thread::sleep(Duration::from_micros(u64::from(random.next_u32() % 15_000)));
        while kill % 2 == 1 && !is_saving() && host.try_wait().unwrap().is_none() {}
        if host.try_wait().unwrap().is_some() {
            break;
        }
        // The host is stopped first, so that it cannot clean up after the killed worker.
        signal(host.id(), Signal::STOP);
        for worker in children(host.id()) {
            signal(worker, Signal::KILL);
            eventually("the worker dies", || !is_alive(worker));
        }
        host.kill().and_then(|()| host.wait()).unwrap();
        while_saving += u32::from(is_saving());

        let after = work.checkpoints("output");
        assert!(after.last() >= before.last() && after.len() <= 3, "{before:?} became {after:?}");
        for step in after {
            let files = work.listing(&format!("output/checkpoint-{step}"));
            assert!(
                ["adapter_model", "optimizer"]
                    .iter()
                    .all(|name| SafeTensors::deserialize(&files[&format!("{name}.safetensors")]).is_ok())
            );
            assert_eq!(work.json(&format!("output/checkpoint-{step}/trainer_state.json"))["global_step"], step);
        }
    }
    let resumed = work.train(&keys).ok();
    let config = String::from_utf8(work.read("train.yaml")).unwrap();
    assert!(resumed["resumed_from_step"].as_u64().is_some_and(|step| step < steps) && !is_saving(), "{config}");
    assert!(reproducible_results(work, &resumed, "output") == reproducible_results(work, &whole, "whole"), "{config}");
    let value_head = |dir: &str| work.listing(dir).remove("value_head.safetensors");
    assert!(value_head("output") == value_head("whole"), "{config}");
    assert_eq!(work.checkpoints("output"), [steps - 2, steps]);
    while_saving
}

#[test]
fn a_run_killed_at_random_moments_resumes_to_the_same_bits() {
    let while_saving = kill_and_resume(&Workdir::new(), 300, 24);
    assert!(while_saving >= 3, "{while_saving}");
}

/// An epoch has four steps, and the first kills come before its end, when only some rows have reference scores.
#[test]
fn every_stage_and_tuning_method_resumes_to_the_same_bits_after_kills() {
    let methods = tuning_methods("embed_tokens,lm_head,norm");
    let stages = preference_stages().into_iter().take(5).chain(std::iter::repeat_n(json!({ "stage": "sft" }), 3));
    for (stage, method) in stages.zip(methods.into_iter().cycle()) {
        let work = Workdir::new();
        let texts =
            |index: usize| [format!("Count to {index}."), "1 2 3 ".repeat(1 + index % 4), format!("No {index}")];
        let rows = (0..17).map(|index| row_for(&stage["stage"], index, texts(index)));
        work.write("rows.json", Value::from_iter(rows).to_string());
        let data = json!({
            "dataset": "rows.json", "per_device_train_batch_size": 4,
            "output_dir": "output", "overwrite_output_dir": false,
        });
        work.write("train.yaml", config([stage, method].into_iter().fold(data, merged)).to_string());
        kill_and_resume(&work, 120, 6);
    }
}

#[test]
fn stop_at_step_pauses_without_changing_anything() {
    let gpus = [Workdir::new(), Workdir::of("mamba2"), Workdir::new().with_gpus("8.0:2048")];
    for (work, steps) in gpus.into_iter().zip([30, 30, 8]) {
        let keys = format!("{OVERFITS} {NOISY} max_steps={steps} load_best_model_at_end=true save_strategy=no");
        let whole = work.train(&format!("{keys} output_dir=whole")).ok();
        for step in [3, 3, steps - 2] {
            let paused = work.train(&format!("{keys} stop_at_step={step}")).ok();
            assert_eq!(
                json!([paused["steps"], paused["stopped"], paused["eval_loss"].is_f64()]),
                json!([step, true, true])
            );
            assert_eq!(paused["checkpoint"], format!("output/checkpoint-{step}"));
        }
        let resumed = work.train(&keys).ok();
        assert!(
            resumed["stopped"] == false
                && reproducible_results(&work, &resumed, "output") == reproducible_results(&work, &whole, "whole")
        );
    }
}

#[test]
fn a_named_checkpoint_is_resumed_in_any_folder_and_a_finished_run_is_left_alone() {
    let work = Workdir::new();
    let keys = format!("{NOISY} max_steps=7 save_strategy=epoch quantization_bit=4");
    let whole = work.train(&keys).ok();
    let expected = reproducible_results(&work, &whole, "output");
    let files = work.listing("output");
    assert_eq!(work.checkpoints("output"), [3, 6, 7]);

    let again = work.train(&keys);
    assert!(again.stderr.contains("the results stay as they are"), "{again:?}");
    assert!(reproducible_results(&work, &again.ok(), "output") == expected && work.listing("output") == files);
    work.train(&format!("{keys} learning_rate=0.5")).fails(2, "invalid", &["learning_rate was 0.01 and is 0.5"]);

    for dir in ["other", "output"] {
        let resumed = work.train(&format!("{keys} resume_from_checkpoint=output/checkpoint-3 output_dir={dir}")).ok();
        assert!(resumed["resumed_from_step"] == 3 && reproducible_results(&work, &resumed, dir) == expected);
    }
    let longer = work.train(&format!("{keys} max_steps=9"));
    assert!(longer.stderr.contains("the count of steps was 7 and is 9"), "{longer:?}");
    assert_eq!(longer.ok()["resumed_from_step"], 7);
}

#[test]
fn a_resumed_run_keeps_to_a_plan_that_gives_the_same_bits() {
    let work = Workdir::new();
    let rows: Vec<_> =
        (0..6).map(|row| json!({ "instruction": "Count.", "output": format!("{row} ").repeat(100) })).collect();
    work.write("data/tiny.json", json!(rows).to_string());
    let lean = format!("--memory {}", work.ask("plan train.yaml").ok()["leanest_bytes"]);
    let whole = work.train(&format!("{lean} output_dir=whole")).ok();
    work.train("output_dir=fast").ok();
    assert!(work.read("fast/adapter_model.safetensors") != work.read("whole/adapter_model.safetensors"));
    work.train(&format!("{lean} stop_at_step=2")).ok();
    assert!(
        reproducible_results(&work, &work.train("").ok(), "output") == reproducible_results(&work, &whole, "whole")
    );
}

#[test]
fn other_data_or_another_model_is_refused_with_the_difference() {
    let refused = |change: &dyn Fn(&Workdir), keys: &str, parts: &[&str]| {
        let work = Workdir::new();
        work.train(&format!("{NOISY} stop_at_step=2")).ok();
        let files = work.listing("output");
        change(&work);
        work.train(&format!("{NOISY} {keys}")).fails(2, "invalid", &[&["output/checkpoint-2"], parts].concat());
        assert!(work.listing("output") == files);
    };
    let reword = |work: &Workdir| {
        work.write("data/tiny.json", String::from_utf8(work.read("data/tiny.json")).unwrap().replace("42", "24"))
    };
    refused(&reword, "", &["the training data was"]);
    refused(&|_| {}, "max_samples=5", &["max_samples was null and is 5", "6 rows", "5 rows"]);
    refused(&|_| {}, "lora_rank=4", &["lora_rank was 8 and is 4"]);
    refused(&|_| {}, "quantization_bit=8", &["quantization_bit was null and is 8"]);
    refused(&|_| {}, "per_device_train_batch_size=3", &["rows in a step was 2 and is 3"]);
    refused(
        &|work| work.edit_json("model/config.json", json!({ "rope_theta": 9 })),
        "",
        &["rope_theta was 500.0 and is 9"],
    );
    let flip_a_bit = |work: &Workdir| {
        let mut weights = work.read("model/model.safetensors");
        weights[100_000] ^= 1;
        work.write("model/model.safetensors", weights);
    };
    refused(&flip_a_bit, "", &["the model's weights"]);
    refused(
        &|work| work.write("output/checkpoint-2/optimizer.safetensors", "cut"),
        "",
        &["optimizer.safetensors", "cut short"],
    );
    let foreign = |work: &Workdir| fs::remove_file(work.path("output/checkpoint-2/fthost.json")).unwrap();
    refused(&foreign, "resume_from_checkpoint=true", &["adapter_name_or_path"]);
    let later = |work: &Workdir| work.edit_json("output/checkpoint-2/fthost.json", json!({ "format_version": 2 }));
    refused(&later, "resume_from_checkpoint=true", &["format version 2"]);
}

#[test]
fn another_merged_adapter_is_refused_even_under_double_quantization() {
    let flip_a_bit = |work: &Workdir| {
        let mut weights = work.read("adapter/adapter_model.safetensors");
        let first_byte_of_last_value = weights.len() - 4;
        weights[first_byte_of_last_value] ^= 1;
        work.write("adapter/adapter_model.safetensors", weights);
    };
    let rescale = |work: &Workdir| work.edit_json("adapter/adapter_config.json", json!({ "lora_alpha": 3 }));
    for change in [&flip_a_bit as &dyn Fn(&Workdir), &rescale] {
        let work = Workdir::new();
        let keys = "create_new_adapter=true quantization_bit=4";
        work.train(&format!("{keys} stop_at_step=2")).ok();
        change(&work);
        work.train(keys).fails(2, "invalid", &["the hash of the merged adapters was"]);
    }
}

#[test]
fn an_overwritten_runs_checkpoints_are_never_taken_for_the_new_ones() {
    let work = Workdir::new();
    work.train("max_steps=9 save_steps=4").ok();
    work.train("overwrite_output_dir=true learning_rate=1e-3 save_total_limit=2 stop_at_step=2").ok();
    assert_eq!(work.checkpoints("output"), [2, 9]);
    let resumed = work.train("learning_rate=1e-3 save_total_limit=2");
    assert!(resumed.stderr.contains("checkpoint-9 is passed over"), "{resumed:?}");
    assert_eq!((&resumed.ok()["resumed_from_step"], work.checkpoints("output")), (&json!(2), vec![2, 6]));

    work.train("overwrite_output_dir=true save_strategy=no").ok();
    work.train("").fails(2, "invalid", &[ADAPTER, "earlier result"]);
}

#[test]
fn save_only_model_leaves_the_optimizer_out_and_resuming_says_so() {
    let work = Workdir::new();
    work.train("save_only_model=true save_steps=3").ok();
    let files = work.listing("output/checkpoint-3");
    assert!(files.contains_key("adapter_config.json") && !files.contains_key("optimizer.safetensors"));
    let resumed = work.train("resume_from_checkpoint=output/checkpoint-3 output_dir=other");
    assert!(resumed.stderr.contains("the optimizer starts anew") && resumed.code == 0, "{resumed:?}");
}

#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() {
    let work = Workdir::new();
    let whole = work.train("output_dir=whole").ok();
    work.train("stop_at_step=2").ok();
    let saved = work.listing("output/checkpoint-2");
    // The adapter fits under this limit, and the optimizer does not.
    let error = work.train_with_file_size_limit(48 << 10, "save_steps=1 save_total_limit=1").fails(
        1,
        "failed",
        &["checkpoint-3/optimizer"],
    );
    assert_eq!(json!([error["reason"], error["checkpoint"]]), json!(["disk-full", "output/checkpoint-2"]));
    assert!(work.checkpoints("output") == [2] && work.listing("output/checkpoint-2") == saved);
    assert!(
        reproducible_results(&work, &work.train("").ok(), "output") == reproducible_results(&work, &whole, "whole")
    );
}

/// Trains, and presses Ctrl-C once a step is shown.
fn interrupted(work: &Workdir, keys: &str) -> Answer {
    let mut command = work.fthost(&format!("train train.yaml {keys} --json"));
    let host =
        command.stdout(Stdio::piped()).stderr(fs::File::create(work.path("../stderr")).unwrap()).spawn().unwrap();
    eventually("a step is shown", || work.read("../stderr").windows(6).any(|text| text == b"step 1"));
    signal(host.id(), Signal::INT);
    Answer::from(host.wait_with_output().unwrap())
}

#[test]
fn ctrl_c_saves_a_checkpoint_and_stops() {
    let work = Workdir::new();
    let keys = "max_steps=1000000000 learning_rate=1e-4 save_strategy=no";
    let error = interrupted(&work, keys).fails(1, "cancelled", &["Ctrl-C", "output/checkpoint-"]);
    let [step] = work.checkpoints("output")[..] else { panic!("{error}") };
    assert!(
        work.read(ADAPTER)
            == work.read(&format!("{}/adapter_model.safetensors", error["checkpoint"].as_str().unwrap()))
    );
    assert_eq!(work.train(&format!("{keys} stop_at_step={}", step + 1)).ok()["resumed_from_step"], step);
}

#[test]
fn ctrl_c_saves_every_run_of_an_experiment() {
    let work = Workdir::new();
    let mut guest = Guest::start(&work, "");
    for name in ["a", "b"] {
        guest.ask(json!(["start", endless(&format!("saves/{name}")), name]));
        guest.ask(json!(["next_log", name]));
    }
    guest.tell(json!(["wait", "a"]));
    signal(guest.host(), Signal::INT);
    let (code, stderr) = guest.ended();
    for dir in ["saves/a", "saves/b"] {
        let step = &work.json(&format!("{dir}/trainer_state.json"))["global_step"];
        assert!(code == Some(1) && stderr.contains(&format!("{dir}/checkpoint-{step}")), "{stderr}");
    }
}

#[test]
fn a_paused_run_under_overwrite_output_dir_is_told_how_to_go_on() {
    let work = Workdir::new();
    let keys = "overwrite_output_dir=true stop_at_step=2";
    assert!(work.train(keys).stderr.contains("resume_from_checkpoint: true"));
    assert!(work.train(keys).stderr.contains("not from the unfinished run's checkpoint-2"));
    assert_eq!(work.train("overwrite_output_dir=true resume_from_checkpoint=true").ok()["resumed_from_step"], 2);
    assert!(!work.train("overwrite_output_dir=true").stderr.contains("unfinished"));
}

#[test]
fn resuming_replaces_no_other_runs_result() {
    let work = Workdir::new();
    work.train("output_dir=paused stop_at_step=2").ok();
    work.train("learning_rate=0.05 save_steps=4").ok();
    work.train("resume_from_checkpoint=paused/checkpoint-2").fails(2, "invalid", &[ADAPTER, "earlier result"]);
    work.train("overwrite_output_dir=true save_strategy=no").ok();
    let adapter = work.read(ADAPTER);
    work.train("resume_from_checkpoint=true").fails(2, "invalid", &["resume_from_checkpoint: output/checkpoint-6"]);
    assert!(work.read(ADAPTER) == adapter);
}

#[test]
fn the_checkpoint_that_a_run_began_from_is_not_pruned() {
    let work = Workdir::new();
    work.train("save_steps=2").ok();
    let keys = "adapter_name_or_path=output/checkpoint-4 save_total_limit=1";
    work.train(&format!("{keys} overwrite_output_dir=true stop_at_step=3")).ok();
    assert_eq!((work.checkpoints("output"), &work.train(keys).ok()["resumed_from_step"]), (vec![3, 4], &json!(3)));
}

#[test]
fn evaluating_another_adapter_keeps_a_results_metrics() {
    let work = Workdir::new();
    let trained = work.train("val_size=2").ok();
    let files = work.listing("output");
    let other = work.train("val_size=2 do_train=false do_eval=true");
    assert!(other.stderr.contains("adapter_name_or_path: output"), "{other:?}");
    assert!(other.ok()["eval_loss"] != trained["eval_loss"] && work.listing("output") == files);
}

#[test]
fn ctrl_c_in_the_last_evaluation_pauses_the_run_before_it() {
    let work = Workdir::new();
    let keys = "eval_dataset=long.jsonl save_strategy=no max_steps=1";
    let row = json!({ "instruction": "Count.", "output": "1 2 3 ".repeat(20) });
    work.write("long.jsonl", format!("{row}\n").repeat(3000));
    interrupted(&work, keys).fails(1, "cancelled", &["output/checkpoint-1"]);
    let resumed = work.train(keys).ok();
    assert!(resumed["eval_loss"].is_f64() && resumed["stopped"] == false, "{resumed}");
}
