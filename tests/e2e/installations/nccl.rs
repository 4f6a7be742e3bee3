//! Starting NCCL: its copies, ranks that fail or hang, and Slurm's steps.

use std::fs;

use serde_json::{Value, json};

use super::{Machine, WHEELS, assert_trained};
use crate::cuda::events;

const GPUS: &str = "8.0:2048,8.0:2048";
const BOTH: &str = "--device cuda:0,cuda:1";

fn with_nccl() -> Machine {
    let machine = Machine::complete(GPUS);
    machine.install_nccl("../toolkit", 13);
    machine
}

#[test]
fn a_copy_that_is_too_new_for_the_driver_does_not_hide_one_that_suits() {
    let machine = Machine::new(GPUS, "12040");
    machine.install_toolkit(1204);
    machine.install_nccl("../toolkit", 13);
    machine.install_nccl(&format!("{WHEELS}/nccl/lib"), 12);
    assert_trained(machine.train(BOTH, &[]), "cuda:0,cuda:1", &["+cuda12.0 makes the id"]);
    assert!(!events(&machine.work, "sum").is_empty());
}

#[test]
fn a_start_that_fails_on_one_rank_falls_back_to_the_host() {
    let machine = with_nccl();
    let answer = machine.train(BOTH, &[("EMULATED_CUDA_NCCL_FAULT", "start-fails")]);
    assert_trained(answer, "cuda:0,cuda:1", &["gradients go through the host", "ncclCommInitRank: an emulated error"]);
    assert_eq!(events(&machine.work, "sum"), []);
}

/// A run holds the memory lock while NCCL starts, so one that hangs gets a lock of its own, which no other test awaits.
fn with_nccl_and_own_lock() -> Option<Machine> {
    with_nccl().with_available_memory(8192)
}

#[test]
fn a_start_that_hangs_on_one_rank_falls_back_to_the_host() {
    let Some(machine) = with_nccl_and_own_lock() else { return };
    let answer = machine.train(&format!("{BOTH} ddp_timeout=10"), &[("EMULATED_CUDA_NCCL_FAULT", "start-hangs")]);
    assert_trained(answer, "cuda:0,cuda:1", &["gradients go through the host", "NCCL did not start in 10 s"]);
}

#[test]
fn a_first_all_reduce_that_hangs_ends_the_run_with_advice_that_works() {
    let Some(machine) = with_nccl_and_own_lock() else { return };
    let fault = ("EMULATED_CUDA_NCCL_FAULT", "p2p-hangs");
    let advice = ["NCCL did not answer in 10 s", "NCCL_P2P_DISABLE=1"];
    machine.train(&format!("{BOTH} ddp_timeout=10"), &[fault]).fails(1, "failed", &advice);
    assert_eq!(machine.train(BOTH, &[fault, ("NCCL_P2P_DISABLE", "1")]).ok()["notices"], json!([]));
}

/// Trains in a Slurm job with two GPUs on one node. Its `srun` runs each step here, with one of the GPUs.
fn train_in_slurm_job(machine: &Machine, variables: &[(&str, &str)]) -> Value {
    let srun = r#"
        while [ "${1#--}" != "$1" ]; do shift; done
        if [ "$2" = node ]; then
            mkdir ../first-gpu-taken 2>/dev/null && gpu=0 || gpu=1
            export CUDA_VISIBLE_DEVICES=GPU-e000000$gpu-0000-0000-0000-000000000000
        fi
        exec "$@""#;
    machine.install_program("srun", srun);
    let _ = fs::remove_dir(machine.work.path("../first-gpu-taken"));
    machine.train("--launcher slurm --device cuda,cuda", &[variables, &[("SLURM_JOB_ID", "1")]].concat()).ok()
}

#[test]
fn slurm_steps_that_are_confined_to_their_own_gpus_use_nccl_without_peer_access() {
    let machine = with_nccl();
    let transports = |variables: &[(&str, &str)]| {
        let _ = fs::remove_file(machine.work.path("../cuda/events"));
        let notices = train_in_slurm_job(&machine, variables)["notices"].to_string();
        let used: Vec<_> = events(&machine.work, "transport").into_iter().map(|(_, name)| name).collect();
        (used.join(","), notices.contains("through the host"))
    };
    let confined = ("EMULATED_CUDA_CONFINED", "1");
    assert_eq!(transports(&[]), ("p2p,p2p".to_owned(), false));
    assert_eq!(transports(&[confined]), ("shm,shm".to_owned(), false));
    assert_eq!(transports(&[confined, ("NCCL_P2P_DISABLE", "0")]), (String::new(), true), "the user's value wins");
}

#[test]
fn a_slurm_worker_has_room_for_nvml_and_measures_a_gpu_that_lists_no_process() {
    let machine = with_nccl();
    let usual = train_in_slurm_job(&machine, &[]);
    let variables = [("EMULATED_CUDA_NVML_MIB", "64"), ("EMULATED_CUDA_CONTAINER", "unlisted")];
    assert_eq!(train_in_slurm_job(&machine, &variables)["peak_bytes"], usual["peak_bytes"]);
}
