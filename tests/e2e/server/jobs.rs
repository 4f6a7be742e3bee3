//! Submitting, waiting and the queue.

use serde_json::json;

use super::{HALF, SMALL, Server, add_tenant, job_processes};
use crate::train::ADAPTER;
use crate::workdir::{Answer, Workdir, config};

#[test]
fn a_config_gives_its_local_result_from_uploaded_folders() {
    let work = Workdir::new();
    let solo = work.train("lora_dropout=0.1 --threads 1").ok();
    let server = Server::start(&work, SMALL);
    let user = server.user(&add_tenant(&work, "nlp", HALF));
    std::fs::rename(work.path("model"), work.path("../model")).unwrap();
    let keys = "lora_dropout=0.1 model_name_or_path=../model --dir ../model --dir ./data/ --dir adapter";
    let report = user.ask(&format!("submit train.yaml {keys} --wait")).ok();
    assert!(
        report["log_history"] == solo["log_history"] && user.pulled(&format!("jobs/1/{ADAPTER}")) == work.read(ADAPTER)
    );

    let job = user.job(1);
    assert_eq!(
        json!([job["state"], job["devices"], job["activity"]["planned_bytes"]]),
        json!(["succeeded", ["cpu"], report["planned_bytes"]])
    );
    assert!((1..=report["planned_bytes"].as_u64().unwrap()).contains(&job["activity"]["peak_bytes"].as_u64().unwrap()));
    assert_eq!(user.http("GET /v1/jobs/1/logs/curves", "", b"").1.matches("\"loss\"").count(), 6);
    // A later job reads an earlier one's results, and its own upload may be the whole current folder.
    user.ask("push ../model").ok();
    work.write("target/junk", "");
    let next = user.ask("submit train.yaml adapter_name_or_path=jobs/1/output output_dir=/far/away --dir . --wait");
    assert!(next.stderr.contains("not uploaded unless it is named itself: target"), "{next:?}");
    assert!(next.ok()["train_loss"].as_f64() < report["train_loss"].as_f64());
    user.pulled("jobs/2/far/away/adapter_config.json");
}

#[test]
fn wait_relays_a_guests_streams_and_exit_code_and_logs_stay_text() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.tenant("nlp", HALF);
    let text = "é\t\u{1b}[2J<b>";
    let requests = json!([["print", text], ["run_exp", config(json!({}))], ["exit", 9]]);
    let output = user.guest("--wait --name a\u{1b}[2Jb", requests).output().unwrap();
    assert!(output.stdout.starts_with(text.as_bytes()) && output.status.code() == Some(9), "{output:?}");
    assert!(String::from_utf8(output.stderr).unwrap().contains("run 1: step 1/3"));
    for (command, shown) in [("logs 1 --follow", "é\t\\u{1b}[2J<b>"), ("ps", "a\\u{1b}[2Jb"), ("logs 1 --raw", text)] {
        let found = String::from_utf8(user.fthost(command).output().unwrap().stdout).unwrap();
        assert!(found.contains(shown), "{found}");
    }
    let panicked = Answer::of(&mut user.guest("--wait", json!([["give up"]])));
    assert!(panicked.code == 1 && panicked.stderr.contains("told to give up"), "{panicked:?}");
}

#[test]
fn a_job_that_can_never_run_is_refused_at_once_and_leaves_nothing() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.tenant("nlp", "--memory 160MiB --queued 1 --hours 1");
    let large = server.tenant("vision", "--memory 1TiB");
    work.write("text.wasm", "not a guest");
    for (who, arguments, code, case, cause) in [
        (&user, "train.yaml --memory 161MiB", 3, "over-budget", "your cap is 160 MiB"),
        (&large, "train.yaml --memory 321MiB", 3, "over-budget", "the server has 320 MiB"),
        (&user, "train.yaml cutoff_len=500000", 3, "over-budget", "cutoff_len="),
        (&user, "train.yaml --device cuda", 2, "invalid", "devices are cpu"),
        (&user, "train.yaml lora_rnak=4", 2, "invalid", "lora_rank"),
        (&user, "train.yaml model_name_or_path=absent", 2, "invalid", "absent"),
        (&user, "train.yaml output_dir=.", 2, "invalid", "cannot be written"),
        (&user, "train.yaml --timeout 3601", 2, "invalid", "3600 seconds"),
        (&user, "train.yaml --threads 2", 2, "invalid", "--threads"),
        (&user, "train.yaml --engine candle", 2, "invalid", "--engine"),
        (&user, "train.yaml --dir absent", 2, "invalid", "absent"),
        (&user, "text.wasm", 2, "invalid", "not a Wasm file"),
    ] {
        who.ask(&format!("submit {arguments}")).fails(code, case, &[cause]);
    }
    assert!(user.ask("ps").ok()["jobs"] == json!([]) && work.listing("../state/staging").is_empty());
    (0..2).for_each(|_| _ = user.submit_idle_guest(""));
    user.ask("submit train.yaml").fails(2, "invalid", &["1 queued jobs"]);
}

#[test]
fn tenants_are_scheduled_in_turn_and_a_large_job_is_not_starved() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let [eager, large, late] =
        ["eager", "large", "late"].map(|name| server.user(&add_tenant(&work, name, "--memory 320MiB")));
    let small = [(); 5].map(|()| eager.submit_idle_guest("--memory 100MiB"));
    let whole = large.submit_idle_guest("");
    let last = late.submit_idle_guest("--memory 10MiB");
    let why = |user: &super::User, id| user.job(id)["waiting"].as_str().unwrap_or("running").to_owned();
    assert!(
        why(&eager, small[2]) == "running"
            && why(&eager, small[3]).contains("your cap")
            && why(&eager, small[4]).contains("behind")
    );
    assert_eq!(why(&large, whole), "it needs 320 MiB on cpu, where 20 MiB is free");
    assert!(why(&late, last).contains("kept for a job whose turn is earlier"));

    for id in &small[..3] {
        assert_eq!(large.job(whole)["state"], "queued");
        assert_eq!(eager.ask(&format!("cancel {id}")).ok()["jobs"][0]["state"], "cancelled");
    }
    large.wait_until(whole, |job| job["state"] == "running");
    assert_eq!(eager.ask(&format!("cancel {}", small[4])).ok()["jobs"][0]["starts"], 0);
    large.ask(&format!("cancel {whole}")).ok();
    let started =
        [late.wait_until(last, |job| job["starts"] == 1), eager.wait_until(small[3], |job| job["starts"] == 1)];
    assert!(started[0]["started_at"].as_f64() <= started[1]["started_at"].as_f64());
    assert!(job_processes(&work).iter().all(|(_, id)| [last, small[3]].contains(id)));
}

#[test]
fn a_job_past_its_time_saves_and_fails() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.tenant("nlp", "--memory 160MiB --hours 0.003");
    let error = user.ask("submit train.yaml max_steps=1000000000 learning_rate=1e-5 save_strategy=no --wait").fails(
        1,
        "cancelled",
        &["limit of 10.8 seconds"],
    );
    let listed = user.ask("ls jobs/1/output").ok().to_string();
    assert!(error["reason"] == "timeout" && listed.contains("checkpoint-"), "{listed}");
}
