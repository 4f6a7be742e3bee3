//! A server that stops or is killed.

use std::process::Stdio;
use std::time::Duration;

use rand_mt::Mt;
use rustix::process::Signal;
use serde_json::json;

use super::{HALF, SMALL, Server, job_processes};
use crate::processes::eventually;
use crate::released::releases;
use crate::train::ADAPTER;
use crate::workdir::{Answer, Workdir, endless};

const LONG: &str =
    "adapter_name_or_path=null lora_dropout=0.2 gradient_accumulation_steps=1 learning_rate=1e-3 max_steps=120";

#[test]
fn twenty_kills_lose_no_accepted_job_and_no_result() {
    let work = Workdir::new();
    let mut random = Mt::new(6);
    work.train(&format!("{LONG} --memory 80MiB --threads 1")).ok();
    let mut server = Server::start(&work, SMALL);
    let mut user = server.tenant("nlp", "--memory 320MiB");
    let mut finished = vec![user.ended(user.submit_guest("", json!([])))];
    let mut configs = Vec::new();
    let mut guests = Vec::new();
    for round in 0..20 {
        let saving = ["save_steps=5 save_total_limit=2", "save_strategy=no"][round % 2];
        let restart = ["--restart", ""][round / 2 % 2];
        configs.push(user.submit_config(&format!("{LONG} {saving} --memory 80MiB")));
        // This job may or may not be accepted before the kill.
        let mut racing =
            user.guest(&format!("--memory 80MiB {restart}"), json!([["sleep", 0.2], ["write", "saves/done"]]));
        let racing = racing.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(u64::from(random.next_u32() % [60, 600, 1500][round % 3])));
        finished.extend(
            user.get("/v1/jobs?limit=1000")["jobs"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|job| job["finished_at"].is_f64())
                .cloned(),
        );
        server.stop(Signal::KILL);
        guests.extend(Answer::from(racing.wait_with_output().unwrap()).json.as_u64().map(|id| (id, restart)));
        if round % 4 == 0 {
            eventually("no process is orphaned", || job_processes(&work).is_empty());
        }
        server = Server::start(&work, SMALL);
        user = server.user(&user.token);
    }

    let mut restarts = 0;
    for id in configs {
        let job = user.ended(id);
        assert!(
            job["state"] == "succeeded" && user.pulled(&format!("jobs/{id}/{ADAPTER}")) == work.read(ADAPTER),
            "{job}"
        );
        restarts += job["starts"].as_u64().unwrap() - 1;
    }
    for (id, restart) in &guests {
        match user.ended(*id)["state"].as_str().unwrap() {
            "succeeded" => assert_eq!(user.pulled(&format!("jobs/{id}/saves/done")), b"from the guest"),
            state => assert_eq!((state, *restart), ("interrupted", "")),
        }
    }
    for before in finished {
        let now = user.job(before["id"].as_u64().unwrap());
        assert!(
            ["state", "finished_at", "starts", "exit_code"].iter().all(|key| now[key] == before[key]),
            "{before} became {now}"
        );
    }
    assert!(restarts >= 5 && guests.len() >= 5, "too few kills met a job: {restarts} and {guests:?}");
    eventually("all is returned", || server.metric("fthost_reserved_bytes") == 0 && job_processes(&work).is_empty());
}

#[test]
fn a_stop_saves_configs_and_interrupts_guests_unless_they_asked_to_restart() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.tenant("nlp", HALF);
    let other = server.tenant("vision", HALF);
    let mut waiter = user.fthost(
        "submit train.yaml max_steps=1000000000 learning_rate=1e-5 save_strategy=no overwrite_output_dir=true --wait",
    );
    let waiter = waiter.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually("the config trains", || user.ask("ps").ok()["jobs"][0]["activity"]["loss"].is_f64());
    let plain = other.submit_idle_guest("--memory 80MiB");
    let restarting = other
        .submit_guest("--memory 80MiB --restart", json!([["run_exp", endless("saves/out")], ["write", "saves/done"]]));
    let queued = other.submit_idle_guest("--memory 80MiB");
    other.wait_until(restarting, |job| job["activity"]["loss"].is_f64());

    let address = server.url.replace("http://", "--listen ");
    assert!(server.stop(Signal::TERM) == Some(0) && job_processes(&work).is_empty());
    let [saved] = work.checkpoints("../state/tenants/1/results/1/output")[..] else { panic!("one checkpoint") };
    assert!(!work.path(&format!("../state/tenants/2/results/{restarting}/saves/done")).exists());
    let _server = Server::start(&work, &format!("{SMALL} {address}"));
    assert_eq!(other.job(plain)["state"], "interrupted");
    other.wait_until(restarting, |job| job["starts"] == 2);
    other.wait_until(queued, |job| job["starts"] == 1);
    user.wait_until(1, |job| job["activity"]["step"].as_u64() > Some(saved));
    user.ask("cancel 1").ok();
    let waited = Answer::from(waiter.wait_with_output().unwrap());
    assert!(
        waited.code == 1 && waited.stderr.contains(&format!("resuming from output/checkpoint-{saved}")),
        "{waited:?}"
    );
}

#[test]
fn a_restart_with_less_memory_resumes_no_checkpoint_that_was_only_uploaded() {
    let work = Workdir::new();
    work.train("output_dir=saves/out stop_at_step=3").ok();
    let server = Server::start(&work, SMALL);
    let user = server.tenant("nlp", "--memory 1TiB");
    let id = user.submit_config("output_dir=saves/out overwrite_output_dir=true max_steps=1000000000 learning_rate=1e-6 save_strategy=no --dir saves");
    user.wait_until(id, |job| job["activity"]["loss"].is_f64());
    server.stop(Signal::KILL);
    let server = Server::start(&work, "--device cpu --memory 200MiB");
    let user = server.user(&user.token);
    assert_eq!(
        user.wait_until(id, |job| job["starts"] == 2 && job["activity"]["loss"].is_f64())["memory_bytes"],
        200 << 20
    );
    assert!(!user.http(&format!("GET /v1/jobs/{id}/logs/stderr"), "", b"").1.contains("resuming from"));
}

#[test]
fn each_releases_tenants_results_and_queue_carry_over() {
    for (_, work) in releases() {
        let server = Server::start(&work, SMALL);
        let user = server.user(String::from_utf8(work.read("../token")).unwrap().trim());
        assert_eq!([&user.job(1)["state"], &user.job(2)["state"]], ["succeeded", "queued"]);
        let stored = user.pulled(&format!("jobs/1/{ADAPTER}"));
        work.ask("tenant set lab --state ../state --running 1").ok();
        assert_eq!(user.ended(2)["state"], "succeeded");
        assert_eq!(user.pulled(&format!("jobs/2/{ADAPTER}")).len(), stored.len());
    }
}

#[test]
fn a_database_from_a_later_release_is_refused() {
    let work = Workdir::new();
    super::add_tenant(&work, "nlp", HALF);
    let mut database = work.read("../state/fthost.sqlite");
    // SQLite's header holds `user_version` here.
    assert_eq!(std::mem::replace(&mut database[63], 2), 1);
    work.write("../state/fthost.sqlite", database);
    work.ask("serve --state ../state --listen 127.0.0.1:0").fails(2, "invalid", &["format version 2"]);
}
