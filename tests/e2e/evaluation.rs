//! Evaluation, early stopping, and the plots and TensorBoard events of a run.

use serde_json::{Value, json};

use crate::budget::bytes;
use crate::guest::Guest;
use crate::train::{ADAPTER, losses};
use crate::workdir::{Workdir, config};

/// Keys under which the evaluation loss falls, and then rises.
pub const OVERFITS: &str = "adapter_name_or_path=null val_size=2 eval_strategy=steps eval_steps=2 max_steps=30 warmup_steps=0 lr_scheduler_type=constant";

fn evaluations(report: &Value) -> Vec<(u64, f64)> {
    let entries = report["eval_history"].as_array().unwrap().iter();
    entries.map(|entry| (entry["step"].as_u64().unwrap(), entry["eval_loss"].as_f64().unwrap())).collect()
}

#[test]
fn held_out_rows_packing_and_stage_pt_give_llamafactorys_losses() {
    // LLaMA-Factory 0.9.5 logged these for the same keys: the steps, and then any evaluations.
    for (keys, expected) in [
        ("val_size=0.3 eval_strategy=steps eval_steps=2", &[6.76137, 6.79307, 5.70959, 6.62316, 6.62539][..]),
        ("packing=true cutoff_len=104", &[6.71104, 6.58607, 5.37199]),
        ("neat_packing=true cutoff_len=104", &[6.84746, 6.64434, 5.49909]),
        ("stage=pt cutoff_len=16", &[6.40334, 6.38499, 6.16211]),
        ("stage=pt packing=false", &[6.24201, 6.42041, 6.23064]),
    ] {
        for work in [Workdir::new(), Workdir::new().with_gpus("8.0:2048")] {
            let report = work.train(&format!("max_steps=3 warmup_steps=0 gradient_accumulation_steps=1 {keys}")).ok();
            let found = [losses(&report), evaluations(&report).into_iter().map(|(_, loss)| loss).collect()].concat();
            let close = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
            assert!(close, "{keys} on {}: {found:?}", report["device"]);
        }
    }
}

#[test]
fn evaluation_changes_neither_the_plan_nor_the_training_whatever_its_batch_size() {
    let work = Workdir::new();
    let run = |keys: &str| {
        let report =
            work.train(&format!("adapter_name_or_path=null lora_dropout=0.3 overwrite_output_dir=true {keys}")).ok();
        ((bytes(&report, "planned_bytes"), work.read(ADAPTER)), evaluations(&report))
    };
    let (plain, none) = run("");
    let [one, many] = [1, 4096].map(|size| {
        run(&format!(
            "eval_dataset=tiny eval_strategy=epoch eval_delay=5 eval_on_start=true per_device_eval_batch_size={size}"
        ))
    });
    assert!(one == many && one.0 == plain && none.is_empty());
    assert_eq!(one.1.iter().map(|(step, _)| *step).collect::<Vec<_>>(), [0, 5, 6]);
}

#[test]
fn do_eval_alone_needs_less_memory_and_leaves_the_result_beside_it() {
    let work = Workdir::new();
    let trained = work.train("eval_dataset=tiny stage=pt packing=false").ok();
    let before = work.read(ADAPTER);
    let keys = "do_train=false do_eval=true dataset=absent eval_dataset=tiny stage=pt packing=false";
    let again = work.train(&format!("{keys} adapter_name_or_path=output")).ok();
    let [first, second] = [&trained, &again].map(|report| report["eval_loss"].as_f64().unwrap());
    assert!((first - second).abs() < 1e-6 && again["steps"] == 0 && work.read(ADAPTER) == before);
    let results = work.json("output/all_results.json");
    assert_eq!(
        json!([results["train_loss"], results["eval_perplexity"]]),
        json!([trained["train_loss"], second.exp()])
    );

    // A new adapter adds nothing, so its first loss is the base model's.
    let base =
        work.train("do_train=false do_eval=true eval_dataset=tiny adapter_name_or_path=null output_dir=base").ok();
    let new = losses(&work.train("adapter_name_or_path=null output_dir=new").ok());
    assert!((base["eval_loss"].as_f64().unwrap() - new[0]).abs() < 1e-5);
    assert!(work.listing("base").into_keys().eq(["all_results.json", "eval_results.json"]));

    let leanest = |keys| bytes(&work.ask(&format!("plan train.yaml cutoff_len=4096 {keys}")).ok(), "leanest_bytes");
    assert!(leanest(keys) < leanest(""));
}

#[test]
fn the_best_adapter_is_kept_and_loaded_and_early_stopping_ends_the_run() {
    let work = Workdir::new();
    let all = evaluations(&work.train(&format!("{OVERFITS} save_steps=2 output_dir=all")).ok());
    let (best, loss) = all.iter().copied().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert!(best <= 20, "{all:?}");

    let report = work
        .train(&format!(
            "{OVERFITS} load_best_model_at_end=true early_stopping_steps=4 save_steps=7 save_total_limit=1"
        ))
        .ok();
    let last = best + 4 * 2;
    assert_eq!(
        json!([report["steps"], report["stopped_early"], report["best_step"], report["eval_loss"]]),
        json!([last, true, best, loss])
    );
    assert!(work.read(ADAPTER) == work.read(&format!("all/checkpoint-{best}/adapter_model.safetensors")));
    assert_eq!(work.checkpoints("output"), [best, last]);
    let state = work.json("output/trainer_state.json");
    assert_eq!(
        json!([state["best_model_checkpoint"], state["best_metric"]]),
        json!([format!("output/checkpoint-{best}"), loss])
    );
    assert_eq!(work.json("output/eval_results.json")["eval_loss"], loss);

    work.train(&format!("{OVERFITS} save_strategy=best save_total_limit=1 output_dir=best")).ok();
    assert_eq!(work.checkpoints("best"), [best]);
}

#[test]
fn a_guest_receives_each_evaluation_after_its_step() {
    let work = Workdir::new();
    let mut guest = Guest::start(&work, "");
    guest.ask(json!(["start", config(json!({ "val_size": 1, "eval_strategy": "steps", "eval_steps": 2 })), "a"]));
    let entries = std::iter::repeat_with(|| guest.ask(json!(["next_log", "a"]))).take_while(|entry| !entry.is_null());
    let heard: Vec<_> = entries.map(|entry| json!([entry["step"], entry["eval_loss"].is_f64()])).collect();
    assert_eq!(json!(heard), json!([[1, false], [2, false], [2, true], [3, false], [3, true]]));
}

#[test]
fn plots_and_tensorboard_events_are_written() {
    let work = Workdir::new();
    let answer = work.train("plot_loss=true report_to=tensorboard,wandb val_size=1 eval_strategy=epoch");
    assert!(answer.stderr.contains("report_to: wandb ignored"), "{answer:?}");
    let report = answer.ok();
    for name in ["training_loss.png", "training_eval_loss.png"] {
        let mut image =
            png::Decoder::new(std::io::Cursor::new(work.read(&format!("output/{name}")))).read_info().unwrap();
        let mut pixels = vec![0; image.output_buffer_size().unwrap()];
        image.next_frame(&mut pixels).unwrap();
        assert!(pixels.chunks(3).filter(|pixel| *pixel == [0x1f, 0x77, 0xb4]).count() > 400, "{name}");
    }

    let run = work.listing("output/runs").pop_first().unwrap().0;
    let (name, events) = work.listing(&format!("output/runs/{run}")).pop_first().unwrap();
    // The length of the first event and its checksum, as TensorFlow writes them.
    assert!(name.starts_with("events.out.tfevents.") && events.starts_with(b"\x18\0\0\0\0\0\0\0\xa3\x7f\x4b\x22"));
    let scalars = losses(&report).into_iter().map(|loss| ("train/loss", loss));
    for (tag, value) in scalars.chain(evaluations(&report).into_iter().map(|(_, loss)| ("eval/loss", loss))) {
        let field = [tag.as_bytes(), b"\x15", &(value as f32).to_le_bytes()].concat();
        assert!(events.windows(field.len()).any(|found| found == field), "{tag}");
    }

    work.train("overwrite_output_dir=true").ok();
    assert!(["training_loss.png", "eval_results.json"].iter().all(|stale| !work.path("output").join(stale).exists()));
}
