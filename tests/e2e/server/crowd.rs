//! Eight tenants and 200 jobs, many of them hostile.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand_mt::Mt;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{Server, User, is_worker, job_processes};
use crate::processes::{children, eventually, memory};
use crate::workdir::{Workdir, config, endless};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Config,
    Guest,
    Spinner,
    Hoarder,
    Flooder,
    /// The job starts runs until its budget refuses one, and then ends.
    Grabber,
    /// The test kills the job's worker or the job's own process.
    Victim,
}

fn honest() -> Value {
    config(json!({ "max_steps": 1, "per_device_train_batch_size": 1, "cutoff_len": 32 }))
}

fn submit(user: &User, role: Role, memory: u64) -> u64 {
    let flags = format!("--memory {memory}MiB --workers 2");
    let start = |name: &str| json!(["start", endless(&format!("saves/{name}")), name]);
    match role {
        Role::Config => user.submit_config(&format!("--memory {memory}MiB")),
        Role::Victim => user.submit_config(&format!("max_steps=1000000000 learning_rate=1e-6 --memory {memory}MiB")),
        Role::Guest => user.submit_guest(&flags, json!([["run_exp", honest()]])),
        Role::Spinner => user.submit_guest(&format!("{flags} --timeout 1"), json!([["spin"]])),
        Role::Hoarder => user.submit_guest(&flags, json!([["hoard"]])),
        Role::Flooder => user.submit_guest(&flags, json!([["flood"]])),
        Role::Grabber => user.submit_guest(&flags, json!([start("a"), start("b"), start("c")])),
    }
}

/// Runs the whole load test. Each job's budget is `unit` MiB or twice that, and a device has `units` times `unit` MiB.
fn crowd(work: &Workdir, device: &str, unit: u64, units: u64) {
    work.write("train.yaml", honest().to_string());
    work.train(&format!("--device {device} --threads 1")).ok();
    let solo = work.read("saves/out/adapter_model.safetensors");
    let capacity = (unit * units) << 20;
    let server = Server::start(work, &format!("--device {device} --memory {capacity} --log-limit 1MiB"));
    let users: Vec<_> = (0..8)
        .map(|number| server.tenant(&format!("lab-{number}"), &format!("--memory {}MiB --devices 2", 2 * unit)))
        .collect();
    // This job compiles the guest first, because a spinner's timeout of one second would not cover compiling.
    users[0].ended(users[0].submit_guest("", json!([])));

    let jobs = Mutex::new(HashMap::new());
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let submitters: Vec<_> = (users.iter().zip(0..))
            .map(|(user, seed)| {
                let jobs = &jobs;
                scope.spawn(move || {
                    let mut random = Mt::new(seed);
                    let mut own = Vec::new();
                    for _ in 0..25 {
                        use Role::*;
                        let role = [Config, Config, Config, Guest, Guest, Spinner, Hoarder, Flooder, Grabber, Victim]
                            [random.next_u32() as usize % 10];
                        own.push(submit(user, role, if random.next_u32().is_multiple_of(6) { 2 * unit } else { unit }));
                        jobs.lock().unwrap().insert(own[own.len() - 1], (user, role));
                    }
                    own.into_iter().for_each(|id| _ = user.ended(id));
                })
            })
            .collect();
        let watcher = scope.spawn(|| {
            let mut random = Mt::new(1);
            let mut most = 0;
            while !done.load(Ordering::Relaxed) {
                let processes = job_processes(work);
                most = most.max(
                    processes
                        .iter()
                        .filter(|(pid, _)| is_worker(*pid))
                        .filter_map(|(pid, _)| memory(*pid, "VmRSS:"))
                        .sum(),
                );
                for (pid, id) in processes {
                    let is_victim = jobs.lock().unwrap().get(&id).is_some_and(|(_, role)| *role == Role::Victim);
                    if is_victim && random.next_u32().is_multiple_of(if is_worker(pid) { 6 } else { 30 }) {
                        let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
                    }
                }
                std::thread::sleep(Duration::from_millis(50));
            }
            most
        });
        let outcomes: Vec<_> = submitters.into_iter().map(|submitter| submitter.join().is_ok()).collect();
        done.store(true, Ordering::Relaxed);
        let resident = watcher.join().unwrap();
        assert!(outcomes == [true; 8] && resident > 0 && (device != "cpu" || resident <= capacity), "{resident}");
    });

    let jobs = jobs.into_inner().unwrap();
    let mut changes = HashMap::<String, Vec<(f64, i64)>>::new();
    assert_eq!(jobs.len(), 200);
    for (id, (user, role)) in jobs {
        let job = user.job(id);
        let reason = job["error"]["reason"].as_str().unwrap_or_default();
        let as_expected = match role {
            Role::Config | Role::Guest => {
                job["state"] == "succeeded"
                    && user.pulled(&format!("jobs/{id}/saves/out/adapter_model.safetensors")) == solo
            }
            Role::Spinner => reason == "timeout",
            Role::Hoarder => reason == "guest-memory",
            Role::Flooder => reason == "log-limit",
            Role::Grabber => user.http(&format!("GET /v1/jobs/{id}/logs/stdout"), "", b"").1.contains("over-budget"),
            Role::Victim => ["worker-lost", "job-lost"].contains(&reason),
        };
        assert!(as_expected, "{role:?}: {job}");
        let bytes = job["memory_bytes"].as_i64().unwrap();
        let held =
            [("started_at", bytes), ("finished_at", -bytes)].map(|(key, bytes)| (job[key].as_f64().unwrap(), bytes));
        changes.entry(job["devices"][0].to_string()).or_default().extend(held);
    }
    assert_eq!(changes.len(), if device == "cpu" { 1 } else { 2 });
    for mut changes in changes.into_values() {
        changes.sort_by(|a, b| a.0.total_cmp(&b.0));
        assert_eq!(
            changes.iter().scan(0, |held, (_, bytes)| Some(std::mem::replace(held, *held + bytes))).max(),
            Some(capacity as i64)
        );
    }
    assert!(
        server.metric("fthost_reserved_bytes") + server.metric("fthost_jobs{") == 0 && job_processes(work).is_empty()
    );
    eventually("nothing is left", || {
        children(server.process.id()).is_empty() && work.listing("../state/staging").is_empty()
    });
    assert!(work.listing("../tmp").is_empty());
}

#[test]
fn every_honest_job_gives_its_solo_result() {
    crowd(&Workdir::new(), "cpu", 80, 4);
}

#[test]
fn two_emulated_gpus_give_every_honest_job_its_solo_result() {
    crowd(&Workdir::new().with_gpus("8.0:2048,8.0:2048"), "cuda", 900, 2);
}
