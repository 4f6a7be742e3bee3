//! Text in a trainer's `log`.

use serde_json::{Value, json};

use super::{assert_within_plan, open};
use crate::released::releases;
use crate::trainer_life::assert_refused;
use crate::trainers::adapter_config;
use crate::workdir::Workdir;

#[test]
fn logged_text_stays_text_in_every_sink() {
    let work = Workdir::new();
    let mut guest = open(&work, "cpu", json!({ "report_to": "tensorboard" }));
    let reply = format!("\u{1b}[1mbold\u{9b}0m\n<b>é</b>{}", " and so on".repeat(20));
    guest.call(json!(["log", { "reward": 0.5, "reply": reply, "group": ["# one", "two"] }]));
    let (code, stderr) = guest.finish();
    let is_plain = |text: &str| text.chars().all(|character| character == '\n' || !character.is_control());

    let shown = r##"reward 0.5000  group "# one…"  reply "\u{1b}[1mbold\u{9b}0m\n<b>é</b> and so on"##;
    assert!(code == Some(0) && is_plain(&stderr) && stderr.contains(shown), "{stderr}");

    let log = String::from_utf8(work.read("saves/log/trainer_log.jsonl")).unwrap();
    let entry: Value = serde_json::from_str(&log).unwrap();
    assert!(is_plain(&log), "{log}");
    assert_eq!(json!([entry["reward"], entry["reply"], entry["group"]]), json!([0.5, reply, ["# one", "two"]]));

    let run = std::fs::read_dir(work.path("saves/log/runs")).unwrap().next().unwrap().unwrap().path();
    let events = std::fs::read(std::fs::read_dir(run).unwrap().next().unwrap().unwrap().path()).unwrap();
    let events = String::from_utf8_lossy(&events);
    assert!(events.contains("0m\n    <b>é</b>") && events.contains("    # one\n\n---\n\n    two"));
    assert!(work.path("saves/log/training_reward.png").exists() && !work.path("saves/log/training_reply.png").exists());
}

#[test]
fn a_text_that_spells_infinity_is_logged() {
    let work = Workdir::new();
    open(&work, "cpu", json!({})).call(json!(["log", { "reply": "inf" }]));
    let entry: Value = serde_json::from_slice(&work.read("saves/log/trainer_log.jsonl")).unwrap();
    assert_eq!(entry["reply"], "inf");
}

#[test]
fn a_released_guests_nan_is_refused() {
    // The first release's guest reads a null as NaN, and its SDK sends that as a text.
    let requests = [json!(["open", adapter_config(json!({})), "t"]), json!(["call", "t", "log", { "loss": null }])];
    for (guest, work) in releases() {
        let mut command = work.fthost("run");
        let output = command.args([&guest, "--"]).args(requests.iter().map(Value::to_string)).output().unwrap();
        let answer = serde_json::Deserializer::from_slice(&output.stdout).into_iter().last().unwrap().unwrap();
        assert_refused(&answer, "invalid", "expected a finite number");
    }
}

#[test]
fn the_most_texts_of_one_entry_stay_inside_the_plan() {
    let work = Workdir::new();
    let mut guest = open(&work, "cpu", json!({ "report_to": "tensorboard" }));
    let limit = guest.call(json!(["info"]))["limits"]["log_texts"].as_u64().unwrap() as usize;
    guest.call(json!(["log", { "replies": vec!["\n".repeat(30); limit] }]));
    assert_within_plan(&mut guest);
    assert_refused(&guest.attempt(json!(["log", { "replies": vec![""; limit + 1] }])), "invalid", "several entries");
}
