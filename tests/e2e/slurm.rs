//! `--launcher slurm`. `make test-slurm` runs the ignored tests, one at a time, beside a real cluster of two nodes.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::budget::bytes;
use crate::guest::Guest;
use crate::processes::{eventually, signal};
use crate::train::assert_as_llamafactory;
use crate::trainers::check_family;
use crate::workdir::{Answer, Workdir, config, endless};

const TWO: &str = "--launcher slurm --threads 2 per_device_train_batch_size=1";
const ENDLESS: &str = "max_steps=1000000000 learning_rate=1e-6 save_total_limit=2";

fn slurm(command: &str) -> String {
    let mut words = command.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn nodes(report: &Value) -> Vec<String> {
    report["devices"].as_array().unwrap().iter().map(|device| device["node"].as_str().unwrap().to_owned()).collect()
}

fn assert_no_job_is_left() {
    assert_eq!(slurm("squeue --noheader --states=PENDING,RUNNING"), "");
    eventually("the nodes are idle", || slurm("squeue --noheader").is_empty());
    let is_ours = |entry: std::fs::DirEntry| {
        std::fs::read_to_string(entry.path().join("cmdline")).is_ok_and(|words| words.contains("\0--job-name=fthost\0"))
    };
    eventually("srun and salloc end", || !std::fs::read_dir("/proc").unwrap().flatten().any(is_ours));
}

fn start(work: &Workdir, arguments: &str) -> Child {
    let mut command = work.fthost(&format!("train train.yaml {TWO} {ENDLESS} {arguments} --json"));
    command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
}

fn ended(host: Child) -> Answer {
    host.wait_with_output().unwrap().into()
}

fn in_allocation(work: &Workdir, size: &str, arguments: &str) -> Answer {
    let mut command = work.command("salloc");
    command.args(size.split(' ')).args([
        env!("CARGO_BIN_EXE_fthost"),
        "train",
        "train.yaml",
        "--launcher=slurm",
        "--json",
    ]);
    Answer::of(command.args(arguments.split(' ')))
}

#[test]
fn a_missing_srun_and_stray_flags_are_named() {
    let work = Workdir::new();
    Answer::of(work.fthost("train train.yaml --launcher slurm --json").env("PATH", "/absent")).fails(
        2,
        "invalid",
        &["srun", "PATH"],
    );
    work.train("--partition gpu").fails(2, "invalid", &["--launcher slurm"]);
    work.train("--launcher slurm --device cpu,cuda").fails(2, "invalid", &["one kind"]);
    work.train("--launcher slurm --memory 1MiB").fails(3, "over-budget", &[]);
    work.ask("serve --state s --launcher slurm").fails(2, "invalid", &["--launcher"]);
}

#[test]
#[ignore = "it needs a cluster"]
fn a_run_on_two_nodes_matches_the_reference() {
    for (work, devices) in [(Workdir::new(), "cpu,cpu"), (Workdir::new().with_gpus("8.0:2048,8.0:2048"), "cuda,cuda")] {
        let report = work.train(&format!("{TWO} --device {devices}")).ok();
        assert_as_llamafactory(&work, &report, devices);
        assert_eq!(BTreeSet::from_iter(nodes(&report)).len(), 2);
        assert!((1..=bytes(&report, "planned_bytes")).contains(&bytes(&report, "peak_bytes")), "{report}");
        assert_no_job_is_left();
    }
    let work = Workdir::new();
    let report = in_allocation(&work, "--nodes=2", "--device cpu,cpu per_device_train_batch_size=1").ok();
    assert_as_llamafactory(&work, &report, "in an allocation");
    assert_eq!(BTreeSet::from_iter(nodes(&report)).len(), 2);
    check_family(&work, "llama", "--launcher slurm --threads 2 --device cpu,cpu", json!({}));
    assert_no_job_is_left();
}

#[test]
#[ignore = "it needs a cluster"]
fn the_usual_requests_of_a_job_do_not_get_in_its_workers_way() {
    for request in ["--nodes=2 --gpus=2 --ntasks=2", "--nodes=1 --gres=gpu:1 --ntasks=2", "--nodes=1 --cpus-per-task=2"]
    {
        assert_eq!(nodes(&in_allocation(&Workdir::new(), request, "--device cpu,cpu --timeout 60").ok()).len(), 2);
    }
}

#[test]
#[ignore = "it needs a cluster"]
fn a_workers_own_output_is_shown_and_its_job_is_recorded_as_a_success() {
    let work = Workdir::new();
    work.write("loud", format!("#!/bin/sh\nseq 30000 >&2; exec {} \"$@\"", env!("CARGO_BIN_EXE_fthost")));
    std::fs::set_permissions(work.path("loud"), PermissionsExt::from_mode(0o755)).unwrap();
    for devices in ["cpu", "cpu,cpu"] {
        let answer = work.train(&format!("{TWO} --device {devices} --node-binary ./loud output_dir={devices}"));
        assert!(answer.code == 0 && answer.stderr.contains("notice: 30000"));
        assert_no_job_is_left();
        assert_eq!(slurm("squeue --noheader --states=all --sort=i --format=%T").lines().last(), Some("COMPLETED"));
    }
}

#[test]
#[ignore = "it needs a cluster"]
fn a_sweep_uses_both_nodes_and_queues_the_rest() {
    let work = Workdir::new();
    let mut guest = Guest::start(&work, "--launcher slurm --threads 2 --memory 100MiB --partition main --time 30");
    let planned = bytes(&guest.ask(json!(["plan", endless("saves/a")])), "leanest_bytes");
    for name in ["a", "b", "c"] {
        assert_eq!(guest.ask(json!(["start", endless(&format!("saves/{name}")), name])), true);
    }
    guest.ask(json!(["start", config(json!({})), "d"]));
    let asked = format!("main,30:00,{}M,2", planned >> 20);
    assert_eq!(slurm("squeue --noheader --format=%P,%l,%m,%C"), [&asked[..]; 4].join("\n"));
    assert_eq!(guest.held(), planned);

    guest.ask(json!(["drop", "c"]));
    let used = ["a", "b"].map(|name| {
        guest.ask(json!(["next_log", name]));
        guest.ask(json!(["stop", name]));
        nodes(&guest.ask(json!(["wait", name])))
    });
    assert_eq!(BTreeSet::from_iter(used.concat()).len(), 2);
    assert_eq!((guest.ask(json!(["wait", "d"]))["steps"].clone(), guest.held()), (json!(3), 0));
    assert_no_job_is_left();
}

#[test]
#[ignore = "it needs a cluster"]
fn scancel_of_one_worker_ends_its_run_cleanly() {
    let work = Workdir::new();
    let host = start(&work, "--device cpu,cpu save_steps=2");
    // The steps between two checkpoints pass through the host, so by the second checkpoint it knows of the first.
    eventually("a second checkpoint", || work.checkpoints("output").last() > Some(&2));
    let steps = slurm("squeue --steps --noheader --format=%i,%N");
    let (step, node) = steps.lines().last().unwrap().split_once(',').unwrap();
    slurm(&format!("scancel {step}"));
    ended(host).fails(1, "failed", &[&format!(" on {node}: the worker process died"), "last checkpoint"]);
    assert_no_job_is_left();

    let last = *work.checkpoints("output").last().unwrap();
    assert_eq!(work.train(&format!("max_steps={}", last + 1)).ok()["resumed_from_step"], last);
}

#[test]
#[ignore = "it needs a cluster"]
fn slurms_own_warning_makes_a_run_save_and_stop() {
    let work = Workdir::new();
    let host = start(&work, "--device cpu,cpu --time 3 save_strategy=no logging_steps=1000");
    ended(host).fails(1, "cancelled", &["warning signal", "last checkpoint"]);
    assert_eq!(work.checkpoints("output").len(), 1);
    assert_no_job_is_left();
}

#[test]
#[ignore = "it needs a cluster"]
fn a_run_that_is_cancelled_or_killed_leaves_no_job_whether_it_runs_or_waits() {
    for (devices, harm) in
        [("cpu", Signal::TERM), ("cpu", Signal::KILL), ("cpu,cpu", Signal::INT), ("cpu,cpu", Signal::KILL)]
    {
        for (state, option) in [("RUNNING", ""), ("PENDING", "--slurm-option=--begin=now+600")] {
            let work = Workdir::new();
            let host = start(&work, &format!("--device {devices} {option}"));
            eventually(state, || slurm("squeue --noheader --format=%T") == state);
            eventually("a step", || state == "PENDING" || work.path("output/trainer_log.jsonl").exists());
            signal(host.id(), harm);
            let answer = ended(host);
            if harm == Signal::KILL {
                eventually("the job ends", || slurm("squeue --noheader").is_empty());
            } else {
                answer.fails(1, "cancelled", &[]);
            }
            assert_no_job_is_left();
        }
    }
}

#[test]
#[ignore = "it needs a cluster"]
fn each_thing_that_keeps_a_worker_from_starting_is_named() {
    let work = Workdir::new();
    let unshared = std::env::var("UNSHARED_FOLDER").unwrap();
    for devices in ["cpu", "cpu,cpu"] {
        work.train(&format!("{TWO} --device {devices} --partition absent")).fails(1, "failed", &["nvalid partition"]);
    }
    in_allocation(&work, "--nodes=2", "--device cpu,cpu,cpu").fails(1, "failed", &["More processors"]);

    work.write("later", "#!/bin/sh\necho Welcome; echo fthost-node 99.0.0 node9 anything; exec cat");
    std::fs::set_permissions(work.path("later"), PermissionsExt::from_mode(0o755)).unwrap();
    work.train(&format!("{TWO} --node-binary ./later")).fails(1, "failed", &["node9: has fthost 99.0.0"]);
    work.train(&format!("{TWO} --node-binary /absent")).fails(1, "failed", &["/absent", "No such file"]);

    slurm(&format!("cp -r {} {unshared}/work", work.path("").display()));
    work.train(&format!("{TWO} output_dir={unshared}/out")).fails(2, "invalid", &["on node", "cannot see", &unshared]);
    work.train(&format!("{TWO} dataset_dir={unshared}/work/data")).fails(2, "invalid", &["on node", &unshared]);
    let mut elsewhere = work.fthost(&format!("train train.yaml {TWO} --json"));
    Answer::of(elsewhere.current_dir(format!("{unshared}/work"))).fails(2, "invalid", &["node", "cannot see"]);
    assert_no_job_is_left();
}
