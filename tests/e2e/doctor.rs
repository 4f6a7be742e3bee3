//! `fthost doctor`, and whether it and the emulated driver catch faults that are planted in kernels.

use std::fs;

use crate::train::losses;
use crate::workdir::{Answer, Workdir, repository};

fn lines(answer: &Answer) -> Vec<String> {
    let findings = answer.json["findings"].as_array().unwrap().iter();
    findings.map(|found| ["status", "subject", "detail"].map(|key| found[key].as_str().unwrap()).join(" ")).collect()
}

/// The last statement of the kernel `glu`, where several faults are planted.
const GLU_STORE: &str = "out.store(out.index(c.row, c.col), c.count, g);";

/// Runs fthost with one change to one of the kernels' sources.
fn with_planted(work: &Workdir, arguments: &str, file: &str, sound: &str, faulty: &str) -> Answer {
    let source = fs::read_to_string(repository().join("host/backend/kernels").join(file)).unwrap();
    assert_eq!(source.matches(sound).count(), 1, "{sound}");
    work.write(&format!("kernels/{file}"), source.replace(sound, faulty));
    Answer::of(work.fthost(&format!("{arguments} --device cuda --json")).env("FTHOST_CUDA_KERNELS", "kernels"))
}

#[test]
fn every_operation_conforms_on_the_cpu_and_on_an_emulated_gpu() {
    let answer = Workdir::new().with_gpus("7.0:1024,8.6:1024").ask("doctor");
    let shown = lines(&answer);
    for start in
        ["ok cpu portable operations", "ok NVRTC", "missing cuda:0", "ok cuda:1 Emulated sm_86", "ok cuda:1 operations"]
    {
        assert!(shown.iter().any(|line| line.starts_with(start)), "{start}: {shown:#?}");
    }
    assert_eq!(answer.ok()["ok"], true);
}

#[test]
fn a_machine_without_a_gpu_is_healthy() {
    let answer = Workdir::new().ask("doctor --device cuda");
    assert!(answer.code == 0 && lines(&answer).iter().any(|line| line.starts_with("missing cards")), "{answer:?}");
}

#[test]
fn a_write_one_element_past_a_buffer_is_caught() {
    let work = Workdir::new().with_gpus("8.0:1024");
    let faulty = format!("{GLU_STORE} if (c.at == 0) out.set(shape.rows * shape.cols, 1.0f);");
    let answer = with_planted(&work, "doctor", "glu.cu", GLU_STORE, &faulty);
    let failed: Vec<_> = lines(&answer).into_iter().filter(|line| line.starts_with("failed")).collect();
    // The kernel has a case for each of its five activations.
    let all_are_caught = failed.iter().all(|line| line.contains("glu") && line.contains("wrote past"));
    assert!(answer.code == 1 && failed.len() == 5 && all_are_caught, "{failed:?}");
}

#[test]
fn accesses_outside_the_allocation_or_misaligned_are_caught() {
    let work = Workdir::new().with_gpus("8.0:1024");
    for (faulty, caught) in [
        ("out.store(c.at + (1ull << 30), c.count, g);", "a write out of bounds"),
        ("store_words(out.data + 4, Words{});", "a misaligned access"),
    ] {
        let answer = with_planted(&work, "train train.yaml", "glu.cu", GLU_STORE, faulty);
        assert!(
            answer.stderr.contains("glu, block (0, 0), thread 0") && answer.stderr.contains(caught),
            "{}",
            answer.stderr
        );
        answer.fails(1, "failed", &["CUDA failed"]);
    }
}

#[test]
fn a_missing_barrier_is_caught() {
    let work = Workdir::of("head64").with_gpus("8.0:1024");
    let answer = with_planted(
        &work,
        "train train.yaml bf16=true",
        "attention_key_stream.cuh",
        "__syncthreads();  // This stage is whole, and nobody reads the other any more.",
        "",
    );
    assert!(
        answer.stderr.contains("attention_64") && answer.stderr.contains("a barrier is missing"),
        "{}",
        answer.stderr
    );
    answer.fails(1, "failed", &["CUDA failed"]);
}

#[test]
fn a_fused_kernel_that_computes_wrongly_is_not_used() {
    let work = Workdir::of("head64").with_gpus("8.0:1024");
    let short = "train train.yaml bf16=true max_steps=2 warmup_steps=0 overwrite_output_dir=true";
    let report = with_planted(&work, short, "attention_dkv.cu", "sums_dv ? 1.0f : o.scale", "1.0f").ok();
    assert!(report["notices"].to_string().contains("fused attention for heads of 64 failed its check"), "{report}");
    let sound = work.ask(&format!("{short} --device cuda")).ok();
    assert!(
        sound["notices"] == serde_json::json!([])
            && losses(&report).iter().zip(losses(&sound)).all(|(a, b)| (a - b).abs() < 2e-2)
    );
}

#[test]
fn a_kernel_that_does_not_compile_is_named() {
    let work = Workdir::new().with_gpus("8.0:1024");
    let answer = with_planted(&work, "train train.yaml", "reductions.cu", "*total += sum;", "*totl += sum;");
    answer.fails(1, "failed", &["reductions.cu did not compile", "totl"]);
}
