//! What each earlier release built and stored still runs and opens. `tests/released/make` saves those files.

use std::fs;

use serde_json::{Value, json};

use crate::train::assert_as_llamafactory;
use crate::workdir::{Workdir, config, repository};

/// Returns, for each release, the path of its guest and a working folder with the files that it stored.
pub fn releases() -> Vec<(String, Workdir)> {
    let unpack = |folder: std::path::PathBuf| {
        let work = Workdir::new();
        let mut tar = work.command("tar");
        tar.env("PATH", std::env::var_os("PATH").unwrap()).arg("-xzf").arg(folder.join("stored.tar.gz"));
        assert!(tar.args(["-C", ".."]).status().unwrap().success());
        (folder.join("guest.wasm").display().to_string(), work)
    };
    let entries = fs::read_dir(repository().join("tests/released")).unwrap().map(|entry| entry.unwrap().path());
    let found: Vec<_> = entries.filter(|path| path.is_dir()).map(unpack).collect();
    assert!(!found.is_empty());
    found
}

#[test]
fn each_releases_checkpoint_resumes_to_the_reference() {
    for (guest, work) in releases() {
        let report = work.train("").ok();
        assert_eq!(report["resumed_from_step"], 3);
        assert_as_llamafactory(&work, &report, &guest);
    }
}

#[test]
fn each_releases_guest_trains_and_loads_what_a_trainer_saved() {
    let trainer = json!({ "model_name_or_path": "model", "template": "chatml", "cutoff_len": 64, "do_train": true,
        "adapter_name_or_path": "adapter" });
    let score = json!(["call", "t", "log_probs", [{ "tokens": [5, 6, 7], "weights": [0, 1, 1] }]]);
    let load = |folder| json!(["call", "t", "load", folder]);
    let [from_trainer, from_run] = ["saves/trainer", "output/checkpoint-3"].map(load);
    let requests =
        json!([["run_exp", config(json!({}))], ["open", trainer, "t"], score, from_trainer, score, from_run, score]);
    for (guest, work) in releases() {
        let mut command = work.fthost("run");
        let output = command.args([&guest, "--"]).args(requests.as_array().unwrap().iter().map(Value::to_string));
        let output = output.output().unwrap();
        let answers = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        let answers: Vec<Value> = answers.map(Result::unwrap).collect();
        let [report, _, untrained, _, saved, _, checkpoint] = &answers[..] else { panic!("{output:?}") };
        work.write("same.json", config(json!({})).to_string());
        assert_eq!(report["train_loss"].as_f64().unwrap(), work.ask("train same.json").ok()["train_loss"]);
        assert!(saved.is_array() && saved == checkpoint && saved != untrained, "{answers:?}");
    }
}
