//! A server whose disk is full.

use std::process::Stdio;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};
use serde_json::{Value, json};

use super::{HALF, SMALL, Server, User, job_processes};
use crate::processes::{eventually, signal};
use crate::workdir::{Answer, Workdir};

const ENDLESS: &str = "max_steps=1000000000 learning_rate=1e-6 save_strategy=no --memory 80MiB";

fn health(server: &Server) -> (u16, String) {
    server.user("").http("GET /health", "", b"")
}

/// The state of each of the user's jobs, the oldest first.
fn states(user: &User) -> Value {
    user.get("/v1/jobs")["jobs"].as_array().unwrap().iter().rev().map(|job| job["state"].clone()).collect()
}

/// Takes every block and every inode that is left.
fn fill_disk(work: &Workdir) {
    let script = "cd ../state; cat /dev/zero >> filler; while mktemp filler.XXXXXX; do :; done";
    work.command("/bin/sh").args(["-c", script]).output().unwrap();
}

#[test]
fn on_a_full_disk_jobs_end_truthfully_and_the_server_starts_cancels_and_removes() {
    let mount = "mkdir ../state && mount -t tmpfs -o size=16m,nr_inodes=200 tmpfs ../state";
    let Some(work) = Workdir::new().with_mounts(mount) else { return };
    let mut server = Server::start(&work, SMALL);
    let mut user = server.tenant("nlp", "--memory 320MiB --running 2");
    user.ask("push train.yaml spare/").ok();
    let mut waiting = user.fthost(&format!("submit train.yaml {ENDLESS} --wait --json"));
    let waiting = waiting.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually("the first job is accepted", || states(&user) == json!(["running"]));
    user.wait_until(1, |job| job["activity"]["step"].as_u64() > Some(1));
    let idler = user.submit_idle_guest("--memory 1MiB");
    let queued = [(); 3].map(|()| user.submit_config("--memory 80MiB"));
    assert_eq!(health(&server).0, 200);

    // No queued job may start in the room that the dying one frees.
    work.ask("tenant set nlp --state ../state --running 0").ok();
    fill_disk(&work);
    Answer::from(waiting.wait_with_output().unwrap()).fails(1, "failed", &["no room on the disk"]);
    assert_eq!(user.job(1)["error"]["reason"], "disk-full");
    fill_disk(&work);
    work.ask("tenant set nlp --state ../state --running 2").ok();
    user.wait_until(queued[0], |job| job["waiting"].as_str().unwrap().contains("no room on the disk"));
    let (status, text) = health(&server);
    assert!(status == 503 && text.contains("disk-full"), "{text}");
    user.ask("push train.yaml").fails(1, "failed", &["no room on the disk"]);
    user.ask(&format!("cancel {idler}")).ok();

    for (stop_with, id) in [Signal::KILL, Signal::TERM].into_iter().zip(queued) {
        fill_disk(&work);
        server.stop(stop_with);
        fill_disk(&work);
        server = Server::start(&work, SMALL);
        user = server.user(&user.token);
        assert_eq!(health(&server).0, 503);
        assert_eq!(user.ask(&format!("cancel {id}")).ok()["jobs"][0]["state"], "cancelled");
    }
    assert_eq!(states(&user), json!(["failed", "cancelled", "cancelled", "cancelled", "queued"]));

    for path in ["spare/train.yaml", "spare", "jobs/1/output", "jobs/1"] {
        fill_disk(&work);
        user.ask(&format!("rm {path}")).ok();
        user.ask(&format!("ls {path}")).fails(2, "invalid", &["no such file"]);
    }
    assert!(work.command("/bin/sh").args(["-c", "rm ../state/filler*"]).status().unwrap().success());
    assert_eq!(health(&server).0, 200);
    assert_eq!(user.ended(queued[2])["state"], "succeeded");
}

/// With a limit of zero, the server cannot even overwrite a file, as on a full copy-on-write file system.
fn limit_file_size(server: &Server, bytes: Option<u64>) {
    let limit = Rlimit { current: bytes, ..getrlimit(Resource::Fsize) };
    prlimit(Pid::from_raw(server.process.id() as i32), Resource::Fsize, limit).unwrap();
}

#[test]
fn changes_that_the_database_cannot_write_show_at_once_and_are_stored_later() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.tenant("nlp", &format!("{HALF} --running 2"));
    let [dying, running] = [(); 2].map(|()| user.submit_config(ENDLESS));
    let [dropped, kept] = [(); 2].map(|()| user.submit_config("--memory 80MiB"));
    user.wait_until(dying, |job| job["activity"]["step"].is_u64());

    limit_file_size(&server, Some(0));
    assert_eq!(health(&server).0, 503);
    let job_process = |(pid, job): &(u32, u64)| *job == dying && !super::is_worker(*pid);
    signal(job_processes(&work).into_iter().find(job_process).unwrap().0, Signal::KILL);
    assert_eq!(user.ended(dying)["error"]["reason"], "job-lost");
    user.ask(&format!("cancel {running} {dropped}")).ok();
    user.ask(&format!("rm adapter/adapter_config.json jobs/{dropped}")).ok();
    user.wait_until(kept, |job| job["waiting"].as_str().unwrap().contains("no room on the disk"));
    assert_eq!(states(&user), json!(["failed", "cancelled", "queued"]));
    assert_eq!(server.metric("fthost_reserved_bytes"), 0);
    user.ask(&format!("cancel {kept}")).ok();

    limit_file_size(&server, getrlimit(Resource::Fsize).current);
    assert_eq!(health(&server).0, 200);
    server.stop(Signal::KILL);
    let server = Server::start(&work, SMALL);
    assert_eq!(states(&server.user(&user.token)), json!(["failed", "cancelled", "cancelled"]));
}

#[test]
fn a_server_starts_cancels_and_removes_with_no_space_set_aside_for_its_database() {
    let mut work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.tenant("nlp", &format!("{HALF} --running 0"));
    let id = user.submit_config("");
    let token = user.token;
    assert_eq!(server.stop(Signal::TERM), Some(0));
    // Opening and closing the database moves all that its log holds into it.
    work.ask("tenant list --state ../state").ok();
    for name in ["fthost.sqlite-wal", "fthost.sqlite-shm"] {
        std::fs::remove_file(work.path("../state").join(name)).unwrap();
    }

    work.set_preamble("ulimit -S -f 0");
    let server = Server::start(&work, SMALL);
    let user = server.user(&token);
    assert_eq!(health(&server).0, 503);
    assert_eq!(user.ask(&format!("cancel {id}")).ok()["jobs"][0]["state"], "cancelled");
    user.ask(&format!("rm data jobs/{id}")).ok();
    limit_file_size(&server, getrlimit(Resource::Fsize).current);
    assert!(health(&server).0 == 200 && states(&user) == json!([]));
}
