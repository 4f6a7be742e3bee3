//! The `runs` and `budget` interfaces, and the promise that everything is returned.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::guest::{Guest, build};
use crate::processes::{children, descriptors, eventually, is_alive, memory, signal};
use crate::workdir::{Workdir, config, endless};

#[test]
fn two_hundred_calls_half_of_them_wrong_leave_nothing_behind() {
    let work = Workdir::new();
    work.write("rows.json", "[{\"instruction\": 1, \"output\": []}]");
    work.write("damaged/config.json", work.read("model/config.json"));
    work.write("damaged/model.safetensors", &work.read("model/model.safetensors")[..9000]);
    let wrong = [
        (json!({ "lora_rnak": 4 }), "unknown-key"),
        (json!({ "pissa_init": true }), "unsupported"),
        (json!({ "model_name_or_path": "absent" }), "not-found"),
        (json!({ "model_name_or_path": "damaged" }), "bad-model"),
        (json!({ "dataset": "rows.json" }), "bad-dataset"),
        (json!({ "template": "nonesuch", "default_system": "This must not leak." }), "bad-value"),
        (json!({ "memory_budget": "8MiB" }), "over-budget"),
        (json!({ "output_dir": "elsewhere" }), "not-granted"),
        (json!({ "overwrite_output_dir": false, "resume_from_checkpoint": false }), "output-exists"),
        (json!({ "learning_rate": 1e30 }), "diverged"),
    ];

    let mut guest = Guest::start(&work, "--memory 256MiB");
    let host = guest.host();
    let mut first = None;
    let mut warm = None;
    for (pair, (changes, reason)) in wrong.iter().cycle().take(100).enumerate() {
        let loss = guest.ask(json!(["run_exp", config(json!({}))]))["train_loss"].as_f64().unwrap();
        let result = (loss.to_bits(), work.read("saves/out/adapter_model.safetensors"));
        assert!(result == *first.get_or_insert_with(|| result.clone()), "call {} differs", 2 * pair + 1);
        assert_eq!((guest.held(), children(host)), (0, vec![]));

        let saved = work.listing("saves/out");
        assert_eq!(guest.ask(json!(["run_exp", config(changes.clone())]))["error"]["reason"], *reason);
        assert_eq!((guest.held(), children(host)), (0, vec![]));
        assert!(work.listing("saves/out") == saved);
        if pair + 1 == wrong.len() {
            warm = Some((memory(host, "VmRSS:").unwrap(), descriptors(host)));
        }
    }

    let (resident, open) = warm.unwrap();
    let grown = memory(host, "VmRSS:").unwrap().saturating_sub(resident);
    println!("the host grew by {grown} bytes from {resident}");
    assert!(grown < 2 << 20);
    assert_eq!(descriptors(host), open);
    assert!(work.listing("../tmp").is_empty() && work.listing("saves/out").keys().all(|name| !name.starts_with('.')));
    assert_eq!(guest.finish().0, Some(0));
}

#[test]
fn the_repeat_example_runs() {
    let work = Workdir::new();
    work.write("train.yaml", config(json!({})).to_string());
    let output = work.fthost("run").arg(build("repeat")).output().unwrap();
    let shown = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && shown.matches(" 0 bytes held").count() == 5, "{shown}");
    assert!(!work.listing("../home/.cache/fthost/guests/modules").is_empty());
}

#[test]
fn a_run_can_be_watched_and_stopped_with_its_adapter_saved() {
    let work = Workdir::new();
    let mut guest = Guest::start(&work, "");
    let plan = guest.ask(json!(["plan", endless("saves/a")]));
    guest.ask(json!(["start", endless("saves/a"), "a"]));
    assert_eq!(guest.held(), plan["leanest_bytes"]);
    let entry = guest.ask(json!(["next_log", "a"]));
    assert!(entry["step"].is_u64() && entry["loss"].is_f64(), "{entry}");

    guest.ask(json!(["stop", "a"]));
    let report = guest.ask(json!(["wait", "a"]));
    assert_eq!((&report["stopped"], guest.held()), (&json!(true), 0));
    assert_eq!(work.json("saves/a/trainer_state.json")["global_step"], report["steps"]);
    assert!(work.path("saves/a/adapter_model.safetensors").exists());
    assert_eq!(guest.ask(json!(["wait", "a"])), report);

    let last =
        std::iter::repeat_with(|| guest.ask(json!(["next_log", "a"]))).take_while(|entry| !entry.is_null()).last();
    assert_eq!(last.unwrap_or(entry)["step"], report["steps"]);
}

#[test]
fn concurrent_runs_share_the_budget_and_none_waits_for_it() {
    let work = Workdir::new();
    work.write("train.yaml", endless("saves/a").to_string());
    let each = work.ask("plan train.yaml").ok()["leanest_bytes"].as_u64().unwrap();
    let mut guest = Guest::start(&work, &format!("--memory {}", 3 * each - 1));
    let mut quiet = endless("saves/a");
    quiet["logging_strategy"] = json!("no");
    guest.ask(json!(["start", quiet, "a"]));
    eventually("the first run holds its folder", || work.path("saves/a/trainer_log.jsonl").exists());
    assert_eq!(guest.ask(json!(["start", endless("saves/a"), "b"]))["error"]["reason"], "output-in-use");
    guest.ask(json!(["start", endless("saves/b"), "b"]));

    let refused = guest.ask(json!(["run_exp", config(json!({}))]));
    assert_eq!(json!([refused["error"]["code"], refused["error"]["needed_bytes"]]), json!(["over-budget", each]));
    assert_eq!(guest.ask(json!(["plan", config(json!({}))]))["fits"], false);
    assert_eq!((guest.held(), guest.ask(json!(["wait_any", "a", "b"]))), (2 * each, json!(1)));
    assert_eq!(guest.ask(json!(["wait_any"])), Value::Null);

    guest.ask(json!(["drop", "b"]));
    assert_eq!((guest.held(), children(guest.host()).len()), (each, 1));
    assert!(!work.path("saves/b/adapter_model.safetensors").exists());
    assert_eq!(guest.ask(json!(["run_exp", config(json!({}))]))["steps"], 3);
    let usage = guest.ask(json!(["budget"]));
    assert!((2 * each..3 * each).contains(&usage["peak"].as_u64().unwrap()), "{usage}");
    assert_eq!(usage["details"]["devices"][0]["held_bytes"], each);
}

#[test]
fn a_killed_worker_gives_an_error_and_the_next_call_works() {
    let work = Workdir::new();
    let mut guest = Guest::start(&work, "");
    guest.tell(json!(["run_exp", endless("saves/out")]));
    eventually("training starts", || work.path("saves/out/trainer_log.jsonl").exists());
    work.write("saves/out/.fthost-staging/adapter_model.safetensors", "as if it had been saving");
    signal(guest.worker(), Signal::KILL);

    let error = &guest.answer()["error"];
    assert_eq!(json!([error["code"], error["reason"]]), json!(["failed", "worker-lost"]));
    assert!(error["message"].as_str().unwrap().contains("SIGKILL"), "{error}");
    assert!(guest.held() == 0 && !work.path("saves/out/.fthost-staging").exists());
    assert_eq!(guest.ask(json!(["run_exp", config(json!({}))]))["steps"], 3);
}

#[test]
fn killing_the_host_leaves_no_worker() {
    let work = Workdir::new();
    let mut guest = Guest::start(&work, "");
    let mut silent = endless("saves/out");
    silent["logging_strategy"] = json!("no");
    guest.ask(json!(["start", silent, "a"]));
    let worker = guest.worker();
    signal(guest.host(), Signal::KILL);
    eventually("the worker exits", || !is_alive(worker));
    assert!(work.listing("../tmp").is_empty());
}

#[test]
fn however_a_guest_ends_its_runs_end_first() {
    type Ending = fn(&mut Guest);
    let endings: [(Ending, i32, &str); 6] = [
        (|guest| guest.tell(json!(["exit", 0])), 0, ""),
        (|guest| guest.tell(json!(["exit", 1])), 1, ""),
        (|guest| guest.tell(json!(["give up"])), 1, "told to give up"),
        (|guest| guest.tell(json!(["hoard"])), 3, "--guest-memory 32 MiB"),
        (|guest| signal(guest.host(), Signal::TERM), 1, "SIGTERM"),
        (
            |guest| {
                guest.tell(json!(["wait", "a"]));
                signal(guest.host(), Signal::INT);
            },
            1,
            "Ctrl-C",
        ),
    ];
    for (end, code, message) in endings {
        let work = Workdir::new();
        let mut guest = Guest::start(&work, "--guest-memory 32MiB");
        guest.ask(json!(["start", endless("saves/out"), "a"]));
        let worker = guest.worker();
        end(&mut guest);
        let (found, stderr) = guest.ended();
        assert!(found == Some(code) && stderr.contains(message) && !is_alive(worker), "{found:?}: {stderr}");
    }
}
