//! A server whose temporary files are in memory.

use serde_json::json;

use super::{HALF, SMALL, Server, add_tenant};
use crate::budget::bytes;
use crate::workdir::Workdir;

#[test]
fn what_a_tenant_offloads_to_a_tmpfs_counts_against_its_budget() {
    let Some(work) = crate::offload::deep_and_wide().with_tmpdir_in_memory() else { return };
    let plan = work.ask("plan train.yaml offload=all --threads 1 --memory 1MiB").ok();
    let whole = bytes(&plan, "leanest_bytes");
    let offloaded = bytes(&plan, "disk_bytes");
    let server = Server::start(&work, "--device cpu --memory 512MiB");
    let user = server.tenant("nlp", "--memory 512MiB");
    user.ask("push rows.json").ok();

    let submit = |memory| user.ask(&format!("submit train.yaml offload=all max_steps=1 --memory {memory} --wait"));
    submit(whole - offloaded / 2).fails(3, "over-budget", &["the leanest plan needs"]);
    let report = submit(whole).ok();
    assert!(bytes(&report, "peak_bytes") + offloaded <= bytes(&report, "planned_bytes"), "{report}");
}

/// A guest's unlinked files stand in for tokenized rows, which would take minutes to grow as large.
#[test]
fn a_job_whose_unlinked_files_on_a_tmpfs_pass_its_reservation_is_stopped() {
    let mount = "mkdir ../state && mount -t tmpfs -o size=1200m tmpfs ../state";
    let Some(work) = Workdir::new().with_mounts(mount) else { return };
    let server = Server::start(&work, SMALL);
    let user = server.user(&add_tenant(&work, "nlp", HALF));
    // The job's process reserves 768 MiB besides.
    let error = &user.ended(user.submit_guest("--memory 1MiB --guest-memory 16MiB", json!([["fill", true]])))["error"];
    assert!(error["reason"] == "tmpfs-memory" && error["message"].as_str().unwrap().contains("785 MiB"), "{error}");
}
