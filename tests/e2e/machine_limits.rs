//! The limits that a machine puts on memory.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::budget::{bytes, with_large_model};
use crate::guest::Guest;
use crate::processes::{eventually, memory, signal};
use crate::workdir::{Answer, Workdir, config, leave_out};

const MIB: u64 = 1 << 20;

/// The `ulimit` command that a refusal advises.
fn advised_ulimit(refusal: &Value) -> String {
    let change = refusal["plan"]["advice"][0]["change"].as_str().unwrap();
    change.split('`').nth(1).unwrap_or_else(|| panic!("{refusal}")).to_owned()
}

#[test]
fn a_plan_fits_under_each_ulimit_and_a_refusal_names_the_limit_that_would_do() {
    let mut work = with_large_model();
    let unlimited = work.ask("plan train.yaml --threads 2").ok();
    let leanest = bytes(&unlimited, "leanest_bytes");
    assert!(bytes(&unlimited, "planned_bytes") > leanest);
    let code = fs::metadata(env!("CARGO_BIN_EXE_fthost")).unwrap().len();
    let [data, address_space] = [leanest, leanest + code.min(128 * MIB)].map(|bytes| bytes / 1024);

    for too_low in [
        format!("ulimit -d {data}"),
        format!("ulimit -v {address_space}"),
        format!("ulimit -d {data}; ulimit -v {address_space}"),
    ] {
        work.set_preamble(&too_low);
        assert_eq!(work.ask("plan train.yaml --threads 2").ok()["fits"], false, "{too_low}");
        // A plan for a given budget may be for another machine.
        assert_eq!(work.ask("plan train.yaml --threads 2 --memory 8GiB").ok()["fits"], true, "{too_low}");
        let refusal = work.train("--threads 2 --memory 8GiB").fails(3, "over-budget", &["ulimit"]);

        work.set_preamble(&advised_ulimit(&refusal));
        assert_eq!(bytes(&work.train("--threads 2 max_steps=1").ok(), "planned_bytes"), leanest, "{too_low}");
    }
}

#[test]
fn each_worker_has_the_whole_ulimit_however_many_threads_it_starts() {
    let mut work = Workdir::new();
    let arguments = "--device cpu,cpu --threads 24 max_steps=1 overwrite_output_dir=true";
    for too_low in ["ulimit -d 150000", "ulimit -v 300000"] {
        work.set_preamble(too_low);
        let refusal = work.train(arguments).fails(3, "over-budget", &["ulimit"]);
        work.set_preamble(&advised_ulimit(&refusal));
        assert_eq!(work.train(arguments).ok()["steps"], 1);
    }
}

#[test]
fn a_guest_trains_under_a_limit_on_address_space() {
    let mut work = Workdir::new();
    work.set_preamble("ulimit -v 4000000");
    let mut guest = Guest::start(&work, "");
    assert_eq!(guest.ask(json!(["run_exp", config(json!({}))]))["steps"], 3);
    guest.tell(json!(["hoard"]));
    let (code, stderr) = guest.ended();
    assert!(code == Some(3) && stderr.contains("past --guest-memory 1024 MiB"), "{stderr}");
}

#[test]
fn a_guest_grows_under_a_tight_ulimit_until_it_is_stopped_with_the_cause() {
    let mut work = Workdir::new();
    // The guest grows by 1 MiB at a time, and traps if it is refused or if it loses what it has stored.
    let growing = |mib: u32| {
        format!(
            r#"(module (memory (export "memory") 1) (func (export "_start") (local $grown i32)
                (i32.store (i32.const 8) (i32.const 77))
                (loop $more
                  (if (i32.lt_s (memory.grow (i32.const 16)) (i32.const 0)) (then unreachable))
                  (local.set $grown (i32.add (local.get $grown) (i32.const 1)))
                  (br_if $more (i32.lt_u (local.get $grown) (i32.const {mib}))))
                (if (i32.ne (i32.load (i32.const 8)) (i32.const 77)) (then unreachable))))"#
        )
    };
    work.write("small.wasm", wat::parse_str(growing(100)).unwrap());
    work.write("large.wasm", wat::parse_str(growing(1000)).unwrap());
    for ulimit in ["ulimit -d 300000", "ulimit -v 800000"] {
        work.set_preamble(ulimit);
        work.ask("run small.wasm").ok();
        work.ask("run large.wasm").fails(3, "over-budget", &["the guest was stopped", ulimit]);
    }
}

/// The broker's own tests read cgroup files from any folder. This test puts them where `fthost` looks.
#[test]
fn a_plan_minds_memory_high_and_an_inherited_v1_limit() {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
    let v2 = [("memory.max", "max"), ("memory.high", "209715200"), ("memory.current", "52428800")];
    let v1 = [
        ("memory/memory.limit_in_bytes", "9223372036854771712"),
        ("memory/memory.stat", "hierarchical_memory_limit 209715200"),
        ("memory/memory.usage_in_bytes", "52428800"),
    ];
    for (membership, files) in [("0::/", v2), (":memory:/", v1)] {
        if !memberships.contains(membership) {
            leave_out(&format!("/proc/self/cgroup has no line with {membership}"));
            continue;
        }
        let work = Workdir::new();
        files.iter().for_each(|(name, text)| work.write(&format!("../cgroup/{name}"), text));
        let Some(work) = work.with_mounts("mount --bind ../cgroup /sys/fs/cgroup") else { return };
        assert_eq!(bytes(&work.ask("plan train.yaml").ok(), "available_bytes"), 150 * MIB, "{membership}");
        work.train("lora_rank=4096 adapter_name_or_path=null").fails(3, "over-budget", &["150 MiB is available"]);
    }
}

/// This test locks a copy of `/proc/meminfo`, so that no other test waits. The broker's own test of the lock runs on
/// any machine.
#[test]
fn a_run_names_the_stopped_process_that_holds_the_memory_lock() {
    let work = Workdir::new();
    work.write("../meminfo", fs::read("/proc/meminfo").unwrap());
    let Some(work) = work.with_mounts("mount --bind ../meminfo /proc/meminfo") else { return };
    let mut holding = work.command("flock");
    let mut holder = holding.args(["--no-fork", "/proc/meminfo", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
    eventually("the lock is taken", || {
        fs::read_to_string(format!("/proc/{}/comm", holder.id())).unwrap().trim() == "cat"
    });
    signal(holder.id(), Signal::STOP);

    let mut run =
        work.fthost("train train.yaml --device cpu").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    let notice = lines.find(|line| line.contains("memory lock"));
    let started_early = work.path("output").exists();
    holder.kill().unwrap();
    holder.wait().unwrap();

    let notice = notice.unwrap();
    assert!(
        notice.starts_with("notice: waiting") && notice.contains(&format!("kill -CONT {}", holder.id())),
        "{notice}"
    );
    assert!(lines.all(|line| !line.contains("memory lock")));
    assert!(!started_early && run.wait().unwrap().success());
}

/// Resumes a checkpoint whose history has been lengthened to `entries` of each kind, which is far quicker than
/// logging them. Returns the host's peak memory, less its code, of which the kernel maps a varying amount.
fn host_peak_with_history(entries: usize) -> u64 {
    let work = Workdir::new();
    let keys = "max_steps=2 save_steps=1 val_size=2 eval_strategy=steps eval_steps=1";
    work.train(&format!("{keys} stop_at_step=1")).ok();
    let history = "output/checkpoint-1/history.jsonl";
    work.write(history, work.read(history).repeat(entries));

    let mut command = work.fthost(&format!("train train.yaml {keys} --json"));
    let mut host =
        command.stdout(Stdio::piped()).stderr(File::create(work.path("../stderr")).unwrap()).spawn().unwrap();
    let mut stdout = host.stdout.take().unwrap();
    let mut text = Vec::new();
    let mut peak = 0;
    // The host cannot exit while more of its report is left than the pipe holds.
    while stdout.by_ref().take(1 << 14).read_to_end(&mut text).unwrap() > 0 {
        if let (Some(resident), Some(code)) = (memory(host.id(), "VmHWM:"), memory(host.id(), "RssFile:")) {
            peak = peak.max(resident.saturating_sub(code));
        }
    }
    let output = std::process::Output { status: host.wait().unwrap(), stdout: text, stderr: work.read("../stderr") };
    let report = Answer::from(output).ok();
    for key in ["log_history", "eval_history"] {
        assert_eq!(report[key].as_array().unwrap().len(), entries + 1, "{key}");
    }
    peak
}

#[test]
fn the_hosts_memory_stays_flat_however_many_steps_a_report_holds() {
    let [short, long] = [2_000, 150_000].map(host_peak_with_history);
    assert!(short > 0 && long < short + 4 * MIB, "{long} against {short}");
}
