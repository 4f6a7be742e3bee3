//! The reference's log-probabilities: each is computed once, and a checkpoint keeps them.

use std::fs;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use super::{KTO, STAGES, VALUE_HEAD, assert_same_entries, entries, with_preferences};
use crate::processes::{eventually, signal};
use crate::train::{ADAPTER, losses};
use crate::workdir::{Answer, Workdir, notices};

const HEADER_BYTES: usize = 40;
const RECORD_BYTES: usize = 16;
/// An epoch has three steps, and the log's entries span a pause.
const SHORT_STEPS: &str =
    "per_device_train_batch_size=2 max_steps=7 logging_steps=3 eval_strategy=steps eval_steps=4 bf16=true";

fn scores_file(step: u64) -> String {
    format!("output/checkpoint-{step}/reference_log_probs.bin")
}

fn scored_sequences(work: &Workdir, step: u64) -> usize {
    (work.read(&scores_file(step)).len() - HEADER_BYTES) / RECORD_BYTES
}

#[test]
fn a_paused_run_resumes_to_the_same_bits() {
    let work = with_preferences("llama");
    for stage in STAGES.into_iter().chain(["ref_model=qwen2/model", &format!("{KTO} ref_model=qwen2/model")]) {
        for devices in ["cpu", "cpu,cpu"] {
            let result = |more: &str| {
                let report = work.train(&format!("{stage} {SHORT_STEPS} --device {devices} {more}")).ok();
                let mut steps = entries(&report);
                // A pause evaluates too.
                steps.retain(|entry| entry["step"] != 1);
                (steps, work.read(ADAPTER), fs::read(work.path(VALUE_HEAD)).ok())
            };
            let whole = result("");
            result("stop_at_step=1");
            assert!(result("resume_from_checkpoint=output/checkpoint-1") == whole, "{stage} on {devices}");
        }
    }
}

#[test]
fn a_run_resumes_on_another_number_of_workers() {
    let work = with_preferences("llama");
    let keys = "ref_model=qwen2/model max_steps=4 save_steps=1";
    let whole = work.train(&format!("{keys} per_device_train_batch_size=2")).ok();
    let on_two = "per_device_train_batch_size=1 --device cpu,cpu resume_from_checkpoint=output/checkpoint-1";
    assert_same_entries(&work.train(&format!("{keys} {on_two}")).ok(), &whole, "on two workers");
}

#[test]
fn only_the_rows_that_a_run_reaches_are_scored() {
    let work = with_preferences("llama");
    work.train(&format!("{SHORT_STEPS} save_steps=1")).ok();
    // Six pairs are trained on, and three are evaluated after the fourth step.
    assert_eq!([1, 2, 3, 4, 7].map(|step| scored_sequences(&work, step)), [4, 8, 12, 18, 18]);

    for (keys, sequences) in [("max_steps=2", 8 + 6), ("max_steps=2 do_eval=false", 8), ("max_steps=7", 12 + 6)] {
        work.train(&format!("ref_model=qwen2/model per_device_train_batch_size=2 save_steps=1 {keys}")).ok();
        assert_eq!(scored_sequences(&work, 1), sequences, "{keys}");
    }
}

#[test]
fn a_resumed_run_takes_its_scores_from_the_checkpoint() {
    let work = with_preferences("llama");
    // This run's checkpoint has the scores of another reference, for the same sequences.
    work.train("ref_model=qwen2/model save_steps=1 max_steps=2 learning_rate=0").ok();
    let other_scores = work.read(&scores_file(1));
    let with_other = losses(&work.train("ref_model=qwen2/model max_steps=2 learning_rate=0").ok());
    let with_own = losses(&work.train("save_steps=1 max_steps=2 learning_rate=0").ok());
    let resume = || work.train("max_steps=2 learning_rate=0 resume_from_checkpoint=output/checkpoint-1");

    work.write(&scores_file(1), &other_scores);
    assert_eq!(losses(&resume().ok()), [with_own[0], with_other[1]]);
    work.write(&scores_file(1), &other_scores[..100]);
    resume().fails(2, "invalid", &["reference_log_probs.bin: is damaged; delete this file"]);
    fs::remove_file(work.path(&scores_file(1))).unwrap();
    let report = resume().ok();
    assert!((losses(&report)[1] - with_own[1]).abs() < 1e-5 && notices(&report).contains("scored again"));
}

#[test]
fn a_checkpoint_of_another_loss_or_reference_is_refused() {
    let work = with_preferences("llama");
    let reference = "ref_model=qwen2/model ref_model_adapters=qwen2/adapter";
    work.train(&format!("{reference} stop_at_step=1")).ok();
    for (change, named) in [
        ("pref_beta=0.2", "pref_beta was 0.1 and is 0.2"),
        ("pref_loss=ipo", "pref_loss was"),
        ("ref_model=null ref_model_adapters=null", "the use of a ref_model"),
        ("ref_model_adapters=null", "the hash of ref_model's weights"),
        ("ref_model_quantization_bit=8", "ref_model_quantization_bit was"),
    ] {
        work.train(&format!("{reference} resume_from_checkpoint=true {change}")).fails(2, "invalid", &[named]);
    }

    let in_4_bits = format!("{reference} ref_model_quantization_bit=4");
    work.train(&format!("{in_4_bits} stop_at_step=1")).ok();
    let resume = |change: &str| work.train(&format!("{in_4_bits} resume_from_checkpoint=true {change}"));
    resume("double_quantization=false").fails(2, "invalid", &["double_quantization was true"]);
    work.edit_json("qwen2/model/config.json", json!({ "rms_norm_eps": 0.5 }));
    resume("").fails(2, "invalid", &["ref_model's rms_norm_eps was"]);
}

#[test]
fn a_checkpoint_is_refused_if_a_merged_adapter_joins_or_leaves_its_reference() {
    // Under double quantization, the hash of the model's weights does not show a merged adapter.
    let keys = "quantization_bit=4 lora_rank=4";
    let [bare, merged] = ["adapter_name_or_path=null", "create_new_adapter=true"];
    for (before, after) in [(bare, merged), (merged, bare)] {
        let work = with_preferences("llama");
        work.train(&format!("{keys} {before} stop_at_step=1")).ok();
        let answer = work.train(&format!("{keys} {after} resume_from_checkpoint=true"));
        answer.fails(2, "invalid", &["the hash of the merged adapters was"]);
    }
}

#[test]
fn ctrl_c_cuts_the_scoring_short_and_keeps_what_was_scored() {
    const PAIRS: usize = 20_000;
    let work = with_preferences("llama");
    let pair = |index: usize| json!({ "instruction": index.to_string(), "input": "", "chosen": "a", "rejected": "b" });
    work.write("data/pairs.json", json!((0..PAIRS).map(pair).collect::<Vec<_>>()).to_string());
    let keys = "ref_model=qwen2/model per_device_train_batch_size=1 max_steps=1000000";
    let mut command = work.fthost(&format!("train train.yaml {keys} --json"));
    let stderr = fs::File::create(work.path("../stderr")).unwrap();
    let host = command.stdout(Stdio::piped()).stderr(stderr).spawn().unwrap();
    eventually("the scoring starts", || {
        String::from_utf8_lossy(&work.read("../stderr")).contains("ref_model has scored")
    });
    signal(host.id(), Signal::INT);
    Answer::from(host.wait_with_output().unwrap()).fails(1, "cancelled", &["output/checkpoint-1"]);
    assert!((2..2 * PAIRS).contains(&scored_sequences(&work, 1)));

    let result = |more: &str| (losses(&work.train(&format!("{keys} stop_at_step=4 {more}")).ok()), work.read(ADAPTER));
    assert!(result("resume_from_checkpoint=true") == result(""));
}

#[test]
fn a_run_never_saves_over_an_adapter_that_it_only_reads() {
    let work = with_preferences("llama");
    work.train("max_steps=1").ok();
    let before = work.listing("output");
    for keys in [
        "adapter_name_or_path=output create_new_adapter=true",
        "adapter_name_or_path=output create_new_adapter=true overwrite_output_dir=false",
        "adapter_name_or_path=./output/checkpoint-1/,adapter",
        "ref_model=model ref_model_adapters=output",
    ] {
        let error = work.train(keys).fails(2, "invalid", &["could replace it; choose another output_dir"]);
        assert!(!error.to_string().contains("overwrite_output_dir") && work.listing("output") == before, "{keys}");
    }
    work.train("adapter_name_or_path=output create_new_adapter=true max_steps=1 output_dir=output/dpo").ok();
}
