//! Training on GPUs, under the emulated CUDA driver.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::every_family::references_with;
use crate::guest::Guest;
use crate::models::{model_config, write_model};
use crate::processes::{children, eventually, signal};
use crate::train::{losses, matches_llamafactory};
use crate::workdir::{Answer, Workdir, config, endless};

const MIB: u64 = 1 << 20;
/// The GPU memory that the emulated driver charges for a CUDA context.
const CONTEXT: u64 = 400 * MIB;

fn with_a_gpu() -> Workdir {
    Workdir::new().with_gpus("8.0:2048")
}

/// Returns the process id and the remaining text of each event of this kind that the emulated driver has logged.
pub fn events(work: &Workdir, kind: &str) -> Vec<(u32, String)> {
    let text = std::fs::read_to_string(work.path("../cuda/events")).unwrap_or_default();
    let parse = |line: &str| {
        let (pid, event) = line.split_once(' ')?;
        Some((pid.parse().ok()?, event.strip_prefix(kind)?.trim().to_owned()))
    };
    text.lines().filter_map(parse).collect()
}

/// Returns the GPU's free memory, as another process finds it through NVML.
fn free_gpu_bytes(work: &Workdir) -> u64 {
    work.ask("plan train.yaml --device cuda").ok()["available_bytes"].as_u64().unwrap()
}

#[test]
fn every_family_takes_llamafactorys_steps_in_f32() {
    references_with("llamafactory").iter().for_each(|family| matches_llamafactory(family, "--device cuda"));
}

#[test]
fn every_family_takes_llamafactorys_steps_in_bf16() {
    references_with("llamafactory").iter().for_each(|family| matches_llamafactory(family, "--device cuda bf16=true"));
}

#[test]
fn a_gpu_has_the_same_initial_adapter_and_dropout_masks_as_the_cpu() {
    let work = with_a_gpu();
    let keys = "adapter_name_or_path=null lora_dropout=0.2 max_steps=3 warmup_steps=0 overwrite_output_dir=true";
    let [gpu, cpu] = ["cuda", "cpu"].map(|device| losses(&work.train(&format!("{keys} --device {device}")).ok()));
    assert!(gpu.len() == 3 && gpu.iter().zip(&cpu).all(|(a, b)| (a - b).abs() < 1e-4), "{gpu:?} against {cpu:?}");
}

#[test]
fn training_in_f32_on_a_gpu_gets_a_notice_whose_advice_ends_it() {
    let work = with_a_gpu();
    let notices = |keys| work.train(&format!("max_steps=1 overwrite_output_dir=true {keys}")).ok()["notices"].clone();
    let in_f32 = notices("--device cuda").to_string();
    assert!(in_f32.contains("the GPU computes in f32") && in_f32.contains("set bf16=true"), "{in_f32}");
    assert_eq!([notices("--device cuda bf16=true"), notices("--device cpu")], [json!([]), json!([])]);
}

#[test]
fn a_chat_on_a_gpu_computes_in_bf16_if_the_weights_are_stored_so_and_no_key_says_otherwise() {
    let work = with_a_gpu();
    // The size of the arena shows the precision.
    let chat = |arguments: &str| {
        let answer = Answer::of(&mut work.fthost(&format!("chat {arguments} --device cuda")));
        assert_eq!(answer.code, 0, "{answer:?}");
        (events(&work, "allocate").pop().unwrap().1, answer.stderr.contains("the GPU computes in f32"))
    };
    let base = "model_name_or_path=model template=chatml cutoff_len=64";
    write_model(&work, &model_config(&work), "F32");
    assert!(chat(base).1);

    write_model(&work, &model_config(&work), "BF16");
    let in_bf16 = chat(&format!("{base} infer_dtype=bfloat16"));
    let in_f32 = chat(&format!("{base} infer_dtype=float32"));
    assert!(in_bf16.0 != in_f32.0 && !in_bf16.1 && in_f32.1);
    assert_eq!(chat(base), in_bf16);
    assert_eq!(chat(&format!("{base} bf16=false")), in_f32);
    assert_eq!(chat(&format!("{base} bf16=true infer_dtype=float32")), in_f32);

    work.train("adapter_name_or_path=null max_steps=1 --device cpu").ok();
    assert!(!chat("output").1, "an adapter that was trained in f32 is no reason to chat in it");
}

#[test]
fn a_run_makes_one_allocation_and_synchronizes_once_a_step() {
    let work = with_a_gpu();
    // The leanest plan takes several micro-batches for each step.
    let common = "--device cuda cutoff_len=64 overwrite_output_dir=true";
    let leanest = work.ask(&format!("plan train.yaml {common}")).ok()["leanest_bytes"].clone();
    let waits_after = |steps| {
        let report = work.train(&format!("{common} --memory {leanest} max_steps={steps}")).ok();
        (events(&work, "wait").len(), report)
    };
    let (one_step, _) = waits_after(1);
    let (both_runs, report) = waits_after(4);
    assert_eq!(both_runs - one_step, one_step + 3);

    let allocations = events(&work, "allocate");
    let contexts = events(&work, "context");
    assert_eq!(allocations.len(), 2);
    assert!(
        contexts.iter().map(|(pid, _)| pid).eq(allocations.iter().map(|(pid, _)| pid)),
        "only workers open a context"
    );
    let charged = CONTEXT + allocations[1].1.parse::<u64>().unwrap().next_multiple_of(2 * MIB);
    assert_eq!(
        json!([report["device"], report["peak_bytes"], report["planned_bytes"]]),
        json!(["cuda:0", charged, leanest])
    );
    assert!(events(&work, "compile").iter().all(|(pid, _)| *pid == allocations[0].0), "the second run uses the cache");

    let mut in_a_container = work.fthost(&format!("train train.yaml {common} --memory {leanest} max_steps=1 --json"));
    assert_eq!(Answer::of(in_a_container.env("EMULATED_CUDA_CONTAINER", "1")).ok()["peak_bytes"], charged);
}

#[test]
fn nothing_is_left_on_the_gpu_after_success_error_cancel_and_kill() {
    let work = with_a_gpu();
    let mut guest = Guest::start(&work, "--device cuda");
    let all_is_back = |guest: &mut Guest| {
        assert_eq!((guest.held(), free_gpu_bytes(&work), children(guest.host())), (0, 2048 * MIB, vec![]));
    };
    assert_eq!(guest.ask(json!(["run_exp", config(json!({}))]))["steps"], 3);
    all_is_back(&mut guest);
    assert_eq!(guest.ask(json!(["run_exp", config(json!({ "learning_rate": 1e30 }))]))["error"]["reason"], "diverged");
    all_is_back(&mut guest);

    guest.ask(json!(["start", endless("saves/a"), "a"]));
    assert!(free_gpu_bytes(&work) < 2048 * MIB - CONTEXT && guest.held() > CONTEXT);
    assert_eq!(guest.ask(json!(["budget"]))["details"]["devices"][0]["name"], "cuda:0");
    guest.ask(json!(["drop", "a"]));
    all_is_back(&mut guest);

    guest.ask(json!(["start", endless("saves/a"), "a"]));
    signal(guest.worker(), Signal::KILL);
    assert_eq!(guest.ask(json!(["wait", "a"]))["error"]["reason"], "worker-lost");
    all_is_back(&mut guest);

    guest.ask(json!(["start", endless("saves/a"), "b"]));
    signal(guest.host(), Signal::KILL);
    eventually("the GPU is free", || free_gpu_bytes(&work) == 2048 * MIB);
    assert_eq!(events(&work, "allocate").len(), 5);
}

#[test]
fn a_fault_fails_one_run_and_no_more() {
    let work = with_a_gpu();
    let mut guest = Guest::start(&work, "--device cuda");
    let mut run = || -> Value { guest.ask(json!(["run_exp", config(json!({ "max_steps": 2 }))])) };
    let clean = run()["train_loss"].as_f64().unwrap();
    for (fault, reason, cause) in [
        ("cuLaunchKernel 100 700", "device", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("cublasGemmEx 50 13", "device", "CUBLAS_STATUS_EXECUTION_FAILED"),
        ("cuMemAlloc_v2 1 2", "out-of-memory", "refused"),
        ("cuDevicePrimaryCtxRetain 1 999", "device", "cuDevicePrimaryCtxRetain"),
    ] {
        work.write("../cuda/fault", fault);
        let error = &run()["error"];
        assert!(error["reason"] == reason && error["message"].as_str().unwrap().contains(cause), "{fault}: {error}");
        assert_eq!(run()["train_loss"], clean, "after {fault}");
    }
}

#[test]
fn memory_that_another_program_holds_is_refused_before_a_context_is_opened() {
    let work = Workdir::new().with_gpus("8.0:2048:1500");
    for budget in ["", "--memory 2GiB"] {
        assert_eq!(
            work.train(&format!("--device cuda {budget}")).fails(3, "over-budget", &[])["available_bytes"],
            548 * MIB
        );
    }
    assert_eq!(events(&work, "context"), []);

    let work = Workdir::new().with_gpus("8.0:1200");
    let mut neighbour = Guest::start(&work, "--device cuda");
    neighbour.ask(json!(["start", endless("saves/a"), "a"]));
    work.train("--device cuda --memory 1200MiB").fails(3, "over-budget", &[]);
}

#[test]
fn auto_takes_the_freest_usable_gpu_and_says_what_it_passed_over() {
    let work = Workdir::new().with_gpus("7.5:9000,8.0:4096:2000,9.0:4096");
    let short = "train train.yaml max_steps=1 overwrite_output_dir=true --json";
    let auto = Answer::of(&mut work.fthost(short));
    let said = "device: cuda:2 (Emulated sm_90); cuda:0 (Emulated sm_75) has compute capability 7.5";
    assert!(auto.stderr.contains(said), "{}", auto.stderr);
    assert_eq!(auto.ok()["device"], "cuda:2");

    let mut reordered = work.fthost(&format!("{short} --device cuda:1"));
    assert_eq!(Answer::of(reordered.env("CUDA_VISIBLE_DEVICES", "2,GPU-e0000001")).ok()["device"], "cuda:1");
    let only_the_old_one = Answer::of(work.fthost(short).env("CUDA_VISIBLE_DEVICES", "0"));
    assert!(only_the_old_one.stderr.contains("device: cpu; cuda:0 (Emulated sm_75)"), "{only_the_old_one:?}");
    assert_eq!(events(&work, "context").into_iter().map(|(_, gpu)| gpu).collect::<Vec<_>>(), ["2", "1"]);

    let old_driver = Answer::of(work.fthost(short).env("EMULATED_CUDA_VERSION", "11080"));
    assert!(old_driver.stderr.contains("device: cpu") && old_driver.stderr.contains("525 or later"), "{old_driver:?}");
    work.train("--device cuda:0").fails(2, "invalid", &["Emulated sm_75", "8.0 or later"]);
    work.train("--device cuda:3").fails(2, "invalid", &["there is no cuda:3"]);
    work.train("--device cuda --engine candle").fails(2, "invalid", &["CPU only"]);
}

#[test]
fn with_no_driver_cuda_is_an_error_auto_is_the_cpu_and_planning_works() {
    let work = Workdir::new();
    // An unloadable library hides any real one.
    work.write("../libraries/libnvidia-ml.so.1", "");
    let ask = |arguments: &str| {
        let mut command = work.fthost(&format!("{arguments} --json"));
        Answer::of(command.env_remove("CUDA_VISIBLE_DEVICES").env("LD_LIBRARY_PATH", work.path("../libraries")))
    };
    ask("train train.yaml --device cuda").fails(2, "invalid", &["no NVIDIA driver"]);
    let auto = ask("train train.yaml");
    assert!(auto.stderr.contains("device: cpu; no NVIDIA driver"), "{}", auto.stderr);
    assert_eq!(auto.ok()["device"], "cpu");

    ask("plan train.yaml --device cuda").fails(2, "invalid", &["--memory"]);
    let plan = ask("plan train.yaml --device cuda --memory 1GiB").ok();
    assert!(
        plan["fits"] == true && plan["parts"].to_string().contains("CUDA context") && plan["host_bytes"] != 0,
        "{plan}"
    );
    assert_eq!(ask("plan train.yaml --device cuda --memory 512MiB").ok()["fits"], false);
}
