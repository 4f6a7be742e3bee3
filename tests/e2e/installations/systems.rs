//! Integrated GPUs, containers, WSL2 and gVisor.

use std::process::Stdio;

use rustix::process::Signal;

use super::{Machine, TRAIN, assert_trained};
use crate::budget::bytes;
use crate::cuda::events;
use crate::processes::{eventually, is_alive, signal};
use crate::train::ADAPTER;
use crate::workdir::Answer;

const GPU: &str = "8.0:2048";

#[test]
fn an_integrated_gpu_divides_the_hosts_memory_with_its_worker() {
    let machine = Machine::complete(GPU);
    let integrated = ("EMULATED_CUDA_NVML_FAULT", "integrated");
    assert_trained(machine.train("", &[integrated]), "cuda:0", &[]);

    let Some(machine) = machine.with_available_memory(2560) else { return };
    // Either part of the plan would fit alone.
    let plan = Answer::of(machine.fthost("plan train.yaml --json").envs([integrated])).ok();
    assert!(plan["fits"] == false && bytes(&plan, "planned_bytes") < 2560 << 20, "{plan}");
    assert!(bytes(&plan, "available_bytes") + bytes(&plan, "host_bytes") <= 2560 << 20, "{plan}");
}

#[test]
fn a_gpu_whose_memory_cannot_be_read_is_passed_over_and_one_without_a_name_is_used() {
    let machine = Machine::complete(GPU);
    let train = |fault| machine.train("", &[("EMULATED_CUDA_NVML_FAULT", fault)]);
    assert_trained(train("memory"), "cpu", &["device: cpu; cuda:0 (Emulated sm_80) does not report its memory"]);
    assert_trained(train("name"), "cuda:0", &["device: cuda:0 (NVIDIA GPU)"]);
}

#[test]
fn the_peak_includes_the_kernels_that_cublas_loads_late_even_in_a_container() {
    let machine = Machine::complete(GPU);
    let peak = |variables: &[(&str, &str)]| bytes(&machine.train("", variables).ok(), "peak_bytes");
    let at_start = peak(&[]);
    for (container, mib) in [("1", 300), ("unlisted", 40)] {
        let variables = [("EMULATED_CUDA_CONTAINER", container), ("KERNEL_MIB", &mib.to_string())];
        assert_eq!(peak(&variables), at_start + (mib << 20), "{container}");
    }
    // Where NVML lists no process, so large a drop in free memory is taken for another process's.
    assert_eq!(peak(&[("EMULATED_CUDA_CONTAINER", "unlisted"), ("KERNEL_MIB", "500")]), at_start);
}

#[test]
fn an_offload_store_that_cannot_be_pinned_whole_is_pinned_in_pieces() {
    let machine = Machine::complete(GPU);
    let keys = "offload=all warmup_steps=0 cutoff_len=64";
    machine.train(keys, &[]).ok();
    let adapter = machine.work.read(ADAPTER);
    let pins_before = events(&machine.work, "pin").len();

    machine.train(keys, &[("MAX_PINNED_BYTES", "3000")]).ok();
    assert!(machine.work.read(ADAPTER) == adapter);
    let sizes: Vec<u64> = events(&machine.work, "pin").iter().map(|(_, size)| size.parse().unwrap()).collect();
    let pieces = &sizes[pins_before + 1..];
    assert!(pieces.len() > 10 && pieces.iter().sum::<u64>() == sizes[pins_before - 1], "{sizes:?}");

    machine.train(keys, &[("MAX_PINNED_BYTES", "0")]).fails(1, "failed", &["refused to pin", "in place of offload"]);
}

#[test]
fn a_worker_whose_broker_died_does_not_wait_for_cudas_exit_handlers() {
    let machine = Machine::complete(GPU);
    let mut command = machine.fthost(&format!("{TRAIN} max_steps=1000000000 save_strategy=no"));
    let mut host = command.env("HANG_AT_EXIT", "1").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the worker has its memory", || !events(&machine.work, "allocate").is_empty());
    let (worker, _) = events(&machine.work, "allocate")[0];
    signal(host.id(), Signal::KILL);
    host.wait().unwrap();
    eventually("the worker ends", || !is_alive(worker));
}

#[test]
fn a_run_on_the_cpu_is_measured_under_gvisor() {
    let machine = Machine::new(GPU, "13000");
    machine.build("../gvisor.so", "GVISOR", &[]);
    let gvisor = machine.work.path("../gvisor.so");
    let report = machine.train("--device cpu", &[("LD_PRELOAD", gvisor.to_str().unwrap())]).ok();
    assert!((4 << 20..=bytes(&report, "planned_bytes")).contains(&bytes(&report, "peak_bytes")), "{report}");
}
