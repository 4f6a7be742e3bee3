//! Evaluation by generation, token accuracy, metrics for each dataset, and choosing the best checkpoint by any of them.

use std::fs;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::budget::{bytes, train_watching_peak, with_large_model};
use crate::every_family::references_with;
use crate::guest::Guest;
use crate::preference::with_preferences;
use crate::processes::{eventually, signal};
use crate::train::ADAPTER;
use crate::workdir::{Answer, Workdir, config, notices, repository};

const PREDICTIONS: &str = "output/generated_predictions.jsonl";
const PREDICT_ONLY: &str = "do_train=false do_predict=true eval_dataset=tiny overwrite_output_dir=true";
/// Under these keys the tiny model learns its rows by heart, one after another.
const LEARNS: &str = "max_steps=24 warmup_steps=0 learning_rate=0.02 lr_scheduler_type=constant eval_dataset=tiny \
                      eval_strategy=steps eval_steps=3 do_sample=false max_new_tokens=12";

/// `tests/reference/make_prediction.py` writes LLaMA-Factory's runs.
fn peer() -> Value {
    serde_json::from_slice(&fs::read(repository().join("tests/reference/prediction.json")).unwrap()).unwrap()
}

/// Returns a working folder that also has the dataset `chats`.
fn with_chats() -> Workdir {
    let work = Workdir::new();
    for (name, contents) in peer()["files"].as_object().unwrap() {
        work.write(&format!("data/{name}"), contents.to_string());
    }
    work
}

fn json_lines(work: &Workdir, path: &str) -> Vec<Value> {
    String::from_utf8(work.read(path)).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns the step and the value of `metric` in each evaluation.
fn curve(report: &Value, metric: &str) -> Vec<(u64, f64)> {
    let entries = report["eval_history"].as_array().unwrap().iter();
    entries.map(|entry| (entry["step"].as_u64().unwrap(), entry[metric].as_f64().unwrap())).collect()
}

/// Checks that `found` has each of the `expected` metrics. Only a loss may differ by the rounding of training.
#[track_caller]
fn assert_has_metrics(found: &Value, expected: &Value, label: &str) {
    assert!(!expected.as_object().unwrap().is_empty(), "{label}");
    for (name, expected) in expected.as_object().unwrap() {
        let limit = if name.ends_with("loss") { 5e-4 } else { 1e-9 };
        let is_close = found[name].as_f64().is_some_and(|found| (found - expected.as_f64().unwrap()).abs() < limit);
        assert!(is_close, "{label}: {name} is not {expected} in {found}");
    }
}

fn assert_runs_match_llamafactory(work: &Workdir, arguments: &str) {
    for (name, run) in peer()["runs"].as_object().unwrap() {
        let assign = |(key, value): (&String, &Value)| format!("{key}={}", value.to_string().trim_matches('"'));
        let keys: Vec<_> = run["keys"].as_object().unwrap().iter().map(assign).collect();
        let report = work.train(&format!("{} overwrite_output_dir=true {arguments}", keys.join(" "))).ok();
        if let Some(predictions) = run.get("predictions") {
            assert_eq!(json!(json_lines(work, PREDICTIONS)), *predictions, "{name}");
            let files = ["output/predict_results.json", "output/all_results.json"].map(|file| work.json(file));
            for found in files.iter().chain([&report["metrics"]]) {
                assert_has_metrics(found, &run["predict_results"], name);
            }
        }
        let evaluations = report["eval_history"].as_array().unwrap();
        assert_eq!(evaluations.len(), run["evaluations"].as_object().unwrap().len(), "{name}");
        for entry in evaluations {
            assert_has_metrics(entry, &run["evaluations"][entry["step"].to_string()], name);
        }
    }
}

#[test]
fn predictions_and_metrics_are_llamafactorys() {
    assert_runs_match_llamafactory(&with_chats(), "");
}

#[test]
fn predictions_and_metrics_are_llamafactorys_on_a_gpu() {
    assert_runs_match_llamafactory(&with_chats().with_gpus("8.0:2048"), "--device cuda");
}

#[test]
fn predictions_and_metrics_are_llamafactorys_on_two_workers() {
    assert_runs_match_llamafactory(&with_chats(), "--device cpu,cpu per_device_train_batch_size=1");
}

#[test]
fn sampled_predictions_follow_the_seed_and_not_the_devices_or_the_plan() {
    let work = Workdir::new();
    // These rows take several batches in the leanest plan.
    let rows: Vec<_> =
        (0..150).map(|n| json!({ "instruction": format!("Count to {}.", n / 2), "output": "1" })).collect();
    work.write("rows.json", json!(rows).to_string());
    // The stop token comes soon enough by chance, since the tiny model has so few tokens.
    let keys =
        format!("{PREDICT_ONLY} eval_dataset=rows.json cutoff_len=32 max_new_tokens=500 top_k=0 top_p=1 temperature=5");
    let predict = |more: &str| {
        work.train(&format!("{keys} {more}")).ok();
        json_lines(&work, PREDICTIONS)
    };
    let same_rows = |a: &[Value], b: &[Value]| a.iter().zip(b).filter(|(a, b)| a == b).count();
    let wide = predict("");
    assert!(wide.len() == 150 && wide[0]["prompt"] == wide[1]["prompt"] && wide[0]["predict"] != wide[1]["predict"]);
    // Rounding may move a draw across the edge between two tokens, in one of some 30,000 draws.
    for more in ["sampling_width=1", "--device cpu,cpu,cpu"] {
        let found = predict(more);
        assert!(found.len() == 150 && same_rows(&found, &wide) >= 147, "{more}");
    }
    assert!(same_rows(&predict("seed=1"), &wide) <= 3);
}

#[test]
fn every_family_generates_past_cutoff_len_what_transformers_does() {
    for name in references_with("greedy") {
        let work = Workdir::of(&name);
        let greedy = &work.json("expected.json")["greedy"];
        let [prompt, reply] = ["prompt_ids", "new_ids"].map(|key| greedy[key].as_array().unwrap().clone());
        let row = |prompt: &[Value], label: &[Value]| {
            let ignored = vec![json!(-100); prompt.len()];
            let input_ids = [prompt, label].concat();
            let labels = [&ignored, label].concat();
            json!({ "input_ids": input_ids, "labels": labels })
        };
        // The first row fills `cutoff_len`. The second only shows the text of the expected reply, as its label.
        work.write("rows.json", json!([row(&prompt, &reply[..1]), row(&prompt[..1], &reply)]).to_string());
        let keys = format!("eval_dataset=rows.json cutoff_len={} do_sample=false max_new_tokens=12", prompt.len() + 1);
        work.train(&format!("{PREDICT_ONLY} {keys}")).ok();
        let lines = json_lines(&work, PREDICTIONS);
        assert!(lines[0]["predict"] == lines[1]["label"] && lines[1]["label"] != "", "{name}: {lines:?}");
    }
}

#[test]
fn a_reply_ends_at_any_additional_special_token_which_the_file_shows_on_request() {
    let work = Workdir::new();
    let keys = format!("{PREDICT_ONLY} top_k=0 top_p=1 temperature=5 skip_special_tokens=false");
    let replies = || {
        work.train(&keys).ok();
        let lines = json_lines(&work, PREDICTIONS);
        assert_eq!(lines[0]["label"], "Green.<|im_end|>\n");
        lines.iter().map(|line| line["predict"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let whole = replies();
    work.edit_json("model/tokenizer_config.json", json!({ "additional_special_tokens": ["<|endoftext|>"] }));
    let cut: Vec<_> = whole.iter().map(|reply| reply.split_inclusive("<|endoftext|>").next().unwrap()).collect();
    assert_ne!(whole, cut);
    assert_eq!(replies(), cut);
}

#[test]
fn exact_match_chooses_the_best_adapter_which_then_predicts_on_every_worker() {
    let work = Workdir::new();
    let keys = format!("{LEARNS} predict_with_generate=true --device cpu,cpu per_device_train_batch_size=1");
    let all = work.train(&format!("{keys} save_steps=3 output_dir=all")).ok();
    let matches = curve(&all, "eval_exact_match");
    let highest = matches.iter().map(|(_, value)| *value).fold(0.0, f64::max);
    let (best, _) = *matches.iter().find(|(_, value)| *value == highest).unwrap();
    assert!(highest > 0.0 && matches[0].1 == 0.0, "{matches:?}");

    // The lowest exact match is the first, so the adapter that predicts is far from the last one.
    for (direction, step, value) in [("", best, highest), ("greater_is_better=false", 3, 0.0)] {
        let more = "metric_for_best_model=exact_match load_best_model_at_end=true do_predict=true plot_loss=true";
        let report = work.train(&format!("{keys} {more} {direction} overwrite_output_dir=true")).ok();
        let metrics = &report["metrics"];
        assert_eq!(
            json!([report["best_step"], metrics["eval_exact_match"], metrics["predict_exact_match"]]),
            json!([step, value, value])
        );
        assert_eq!(metrics["predict_bleu-4"], metrics["eval_bleu-4"]);
        assert!(work.read(ADAPTER) == work.read(&format!("all/checkpoint-{step}/adapter_model.safetensors")));
        assert_eq!(work.json("output/trainer_state.json")["best_metric"], value);
        assert!(work.path("output/training_eval_exact_match.png").exists() && report["predictions"] == PREDICTIONS);
    }

    // A new result takes the predictions of the earlier one away.
    work.train("overwrite_output_dir=true").ok();
    assert!(work.listing("output").keys().all(|name| !name.contains("predict") && !name.ends_with(".png")));
}

#[test]
fn one_datasets_accuracy_stops_a_run_early_and_survives_a_resume() {
    let work = with_chats();
    let keys = format!(
        "{LEARNS} eval_dataset=tiny,chats eval_steps=1 compute_accuracy=true eval_on_each_dataset=true plot_loss=true \
         metric_for_best_model=eval_chats_accuracy greater_is_better=false early_stopping_steps=5 save_strategy=best"
    );
    let whole = work.train(&format!("{keys} output_dir=whole")).ok();
    let accuracies = curve(&whole, "eval_chats_accuracy");
    let (best, _) = accuracies.iter().copied().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert_eq!(json!([whole["steps"], whole["stopped_early"]]), json!([best + 5, true]));
    assert_eq!(work.checkpoints("whole").last(), Some(&best));
    assert!(work.path("whole/training_eval_chats_accuracy.png").exists());

    // The accuracy of all rows is the mean over the six of one dataset and the three of the other.
    let metric = |name: &str| whole["metrics"][name].as_f64().unwrap();
    let mean = (6.0 * metric("eval_tiny_accuracy") + 3.0 * metric("eval_chats_accuracy")) / 9.0;
    assert!((metric("eval_accuracy") - mean).abs() < 1e-12);

    work.train(&format!("{keys} stop_at_step=3")).ok();
    let resumed = work.train(&keys).ok();
    assert_eq!((&resumed["metrics"], curve(&resumed, "eval_chats_accuracy")), (&whole["metrics"], accuracies));
    assert!(resumed["resumed_from_step"] == 3 && work.read(ADAPTER) == work.read("whole/adapter_model.safetensors"));
}

#[test]
fn a_resumed_run_follows_changed_keys_for_metrics() {
    let work = Workdir::new();
    let keys = "eval_dataset=tiny eval_strategy=steps eval_steps=1";
    work.train(&format!("{keys} stop_at_step=3")).ok();
    let by_accuracy = format!("{keys} compute_accuracy=true metric_for_best_model=accuracy");
    let report = work.train(&by_accuracy).ok();
    assert!(notices(&report).contains("chose the lowest eval_loss and choose the highest eval_accuracy"), "{report}");

    let again = work.train(&by_accuracy).ok();
    assert!(notices(&again).contains("stay as they are") && again["metrics"] == report["metrics"], "{again}");
    work.train(keys).fails(2, "invalid", &["has no step left", "the highest eval_accuracy"]);
    let predicted = work.train(&format!("{by_accuracy} do_predict=true max_new_tokens=4")).ok();
    assert!(predicted["metrics"]["predict_bleu-4"].is_f64() && json_lines(&work, PREDICTIONS).len() == 6);
}

#[test]
fn a_metric_that_the_run_lacks_is_refused_with_those_that_it_has_and_advice_that_works() {
    let work = Workdir::new();
    let keys = "eval_dataset=tiny eval_strategy=epoch max_steps=1 max_new_tokens=2 overwrite_output_dir=true";
    for (metric, advice) in [
        ("accuracy", "compute_accuracy=true"),
        ("eval_rouge-l", "predict_with_generate=true"),
        ("predict_exact_match", "metric_for_best_model=exact_match predict_with_generate=true"),
        ("tiny_bleu-4", "predict_with_generate=true eval_on_each_dataset=true"),
    ] {
        let keys = format!("{keys} metric_for_best_model={metric}");
        let advised: Vec<_> = advice.split(' ').map(|key| format!("`{}`", key.replace('=', ": "))).collect();
        let remedy = format!("only eval_loss; choose one of those, or set {}", advised.join(" and "));
        work.ask(&format!("plan train.yaml {keys}")).fails(2, "invalid", &["metric_for_best_model", &remedy]);
        work.train(&format!("{keys} {advice}")).ok();
    }
    work.train(&format!("{keys} stage=pt packing=false metric_for_best_model=f1")).fails(
        2,
        "invalid",
        &["no eval_f1, only eval_loss, eval_perplexity; choose one of those"],
    );

    let unevaluated = "max_steps=1 overwrite_output_dir=true compute_accuracy=true metric_for_best_model=accuracy";
    work.train(unevaluated).fails(2, "invalid", &["the run does not evaluate", "set eval_strategy"]);
    for (strategy, is_ignored) in [("no", true), ("epoch", false)] {
        let report = work.train(&format!("{unevaluated} val_size=1 eval_strategy={strategy}")).ok();
        assert_eq!(notices(&report).contains("metric_for_best_model ignored"), is_ignored, "{report}");
    }
}

#[test]
fn what_cannot_be_predicted_is_refused_and_a_key_without_effect_gets_a_notice() {
    let work = Workdir::new();
    work.train("do_predict=true").fails(2, "invalid", &["do_predict needs rows"]);
    work.train(&format!("{PREDICT_ONLY} stage=pt")).fails(2, "invalid", &["do_predict", "stage: pt"]);
    work.train(&format!("{PREDICT_ONLY} num_beams=4")).fails(2, "invalid", &["num_beams"]);
    work.train(&format!("{PREDICT_ONLY} max_new_tokens=9999999999")).fails(2, "invalid", &["max_new_tokens"]);

    let report = work.train("predict_with_generate=true compute_accuracy=true eval_on_each_dataset=true").ok();
    for key in ["predict_with_generate", "compute_accuracy", "eval_on_each_dataset"] {
        assert!(notices(&report).contains(&format!("{key} ignored")), "{report}");
    }
    let keys = format!("{PREDICT_ONLY} overwrite_output_dir=false max_new_tokens=2");
    work.train(&keys).fails(2, "invalid", &["`adapter_name_or_path: output`"]);
    work.train(&format!("{keys} adapter_name_or_path=output")).ok();
    let results = work.json("output/all_results.json");
    assert!(results["train_loss"] == report["train_loss"] && results["predict_rouge-1"].is_f64(), "{results}");
}

#[test]
fn the_leanest_plan_holds_generation_and_the_dictionary_however_many_rows_there_are() {
    let work = with_large_model();
    work.write("few.json", json!(vec![json!({ "instruction": "Count.", "output": "水獭睡在水里。" }); 2]).to_string());
    let keys = "do_train=false do_predict=true eval_dataset=few.json cutoff_len=48 max_new_tokens=40";
    let leanest = |keys: &str| bytes(&work.ask(&format!("plan train.yaml {keys}")).ok(), "leanest_bytes");
    let planned = leanest(keys);
    let (report, seen) = train_watching_peak(&work, &format!("{keys} --memory {planned}"));
    assert!(
        planned * 2 / 3 < seen && seen <= planned && bytes(&report, "peak_bytes") <= planned,
        "{seen} of {planned}"
    );
    // Each new token has keys and values in six layers.
    assert!(leanest(&format!("{keys} max_new_tokens=50000")) > planned + (50 << 20));
    let refused = work.ask(&format!("plan train.yaml {keys} max_new_tokens=50000 --memory {planned}")).ok();
    assert!(refused["advice"].to_string().contains("max_new_tokens="), "{refused}");

    let work = Workdir::new();
    let peak_of = |rows: usize| {
        work.write(
            "rows.jsonl",
            format!("{}\n", json!({ "instruction": "Hi", "output": "so ".repeat(70) })).repeat(rows),
        );
        let keys = format!("{PREDICT_ONLY} eval_dataset=rows.jsonl max_new_tokens=1 sampling_width=1");
        bytes(&work.train(&keys).ok(), "peak_bytes")
    };
    // The ids of these rows alone would take 7 MiB.
    assert!(peak_of(10_000) < peak_of(1000) + (3 << 20));
}

#[test]
fn a_guest_hears_every_metric_and_can_stop_a_prediction_without_losing_the_adapter() {
    let work = Workdir::new();
    let mut guest = Guest::start(&work, "");
    let keys = json!({
        "eval_dataset": "tiny", "compute_accuracy": true, "predict_with_generate": true, "do_predict": true,
        "max_new_tokens": 4,
    });
    guest.ask(json!(["start", config(keys), "a"]));
    let entries = std::iter::repeat_with(|| guest.ask(json!(["next_log", "a"]))).take_while(|entry| !entry.is_null());
    let last = entries.last().unwrap();
    let metrics = guest.ask(json!(["wait", "a"]))["metrics"].clone();
    for name in ["eval_loss", "eval_accuracy", "eval_rouge-l", "eval_exact_match"] {
        assert!(last[name].is_f64() && last[name] == metrics[name], "{name}: {last} and {metrics}");
    }
    assert!(metrics["train_loss"].is_f64() && metrics["predict_bleu-4"] == metrics["eval_bleu-4"], "{metrics}");

    work.write("data/many.jsonl", "{\"instruction\": \"Count.\", \"output\": \"1\"}\n".repeat(20_000));
    let keys = json!({
        "eval_dataset": "many.jsonl", "do_eval": false, "do_predict": true, "output_dir": "saves/b",
        "save_strategy": "no",
    });
    guest.ask(json!(["start", config(keys), "b"]));
    eventually("the result is saved", || work.path("saves/b/all_results.json").exists());
    guest.ask(json!(["stop", "b"]));
    let report = guest.ask(json!(["wait", "b"]));
    assert!(report["stopped"] == true && notices(&report).contains("the prediction was stopped"), "{report}");
    assert_eq!(work.checkpoints("saves/b"), [3]);
    assert!(work.path("saves/b/adapter_model.safetensors").exists() && report["predictions"].is_null());
}

#[test]
fn a_row_may_have_an_empty_reply_and_a_prompt_that_is_cut_gets_a_notice() {
    let work = with_chats();
    work.write("open.jsonl", "{\"instruction\": \"Name a colour.\", \"output\": \"\"}");
    let report =
        work.train(&format!("{PREDICT_ONLY} eval_dataset=open.jsonl,chats cutoff_len=48 max_new_tokens=2")).ok();
    let lines = json_lines(&work, PREDICTIONS);
    assert!(lines.len() == 4 && lines[0]["label"] == "\n", "{lines:?}");
    assert!(notices(&report).contains("as prompts for generation, data/chats.json: cutoff_len 48 cut"), "{report}");
}

#[test]
fn dpo_generates_against_the_chosen_replies() {
    let work = with_preferences("llama");
    let report = work.train("max_steps=1 do_predict=true predict_with_generate=true max_new_tokens=3").ok();
    assert!(["eval_rewards/accuracies", "eval_bleu-4"].iter().all(|name| report["metrics"][name].is_f64()), "{report}");
    let labels: Vec<_> = json_lines(&work, PREDICTIONS).iter().map(|line| line["label"].clone()).collect();
    let pairs = work.json("data/held_out_pairs.json");
    let chosen = pairs.as_array().unwrap().iter().map(|pair| json!(format!("{}\n", pair["chosen"].as_str().unwrap())));
    assert_eq!(labels, chosen.collect::<Vec<_>>());
}

#[test]
fn a_stages_metrics_are_averaged_over_the_logging_interval_and_reach_every_log() {
    let work = with_preferences("llama");
    let each_step = work.train("max_steps=3 output_dir=each").ok()["log_history"].clone();
    let answer = work.train("max_steps=3 logging_steps=3 report_to=tensorboard");
    assert!(answer.stderr.contains("  rewards/accuracies "), "{answer:?}");
    let entry = answer.ok()["log_history"][0].clone();
    let margin = entry["rewards/margins"].as_f64().unwrap();
    let sum: f64 = each_step.as_array().unwrap().iter().map(|entry| entry["rewards/margins"].as_f64().unwrap()).sum();
    assert!(margin != 0.0 && (margin - sum / 3.0).abs() < 1e-12, "{margin} and {each_step}");

    assert_eq!(work.json("output/trainer_state.json")["log_history"][0], entry);
    assert_eq!(json_lines(&work, "output/trainer_log.jsonl")[0]["accuracy"], entry["rewards/accuracies"]);
    let run = work.listing("output/runs").pop_first().unwrap().0;
    let (_, events) = work.listing(&format!("output/runs/{run}")).pop_first().unwrap();
    let field = [b"train/rewards/margins\x15", &(margin as f32).to_le_bytes()[..]].concat();
    assert!(events.windows(field.len()).any(|found| found == field));
}

#[test]
fn a_run_that_only_predicts_does_not_load_ref_model() {
    let work = with_preferences("llama");
    let report = work.train("do_train=false do_eval=false do_predict=true max_new_tokens=2 ref_model=./absent").ok();
    assert!(notices(&report).contains("ref_model ignored") && json_lines(&work, PREDICTIONS).len() == 3, "{report}");
}

#[test]
fn offloading_changes_no_reply_of_a_quantized_model_and_generating_no_bit_of_its_adapter() {
    let work = Workdir::new();
    let keys = "bf16=true quantization_bit=4 eval_dataset=tiny eval_strategy=steps eval_steps=2 max_new_tokens=8";
    let adapter = |more: &str| {
        work.train(&format!("{keys} overwrite_output_dir=true {more}")).ok();
        work.read(ADAPTER)
    };
    let without_generating = adapter("");
    let replies = |offload: &str| {
        assert!(adapter(&format!("predict_with_generate=true do_predict=true {offload}")) == without_generating);
        json_lines(&work, PREDICTIONS)
    };
    assert_eq!(replies("offload=all"), replies(""));
}

#[test]
fn ctrl_c_during_generation_pauses_two_workers_and_the_resumed_run_owes_that_evaluation() {
    let work = Workdir::new();
    work.write("many.jsonl", "{\"instruction\": \"Count.\", \"output\": \"1\"}\n".repeat(1000));
    let keys = "--device cpu,cpu eval_dataset=many.jsonl predict_with_generate=true eval_strategy=steps eval_steps=3";
    let mut command = work.fthost(&format!("train train.yaml {keys} --json"));
    let stderr = fs::File::create(work.path("../stderr")).unwrap();
    let host = command.stdout(Stdio::piped()).stderr(stderr).spawn().unwrap();
    eventually("the generation starts", || String::from_utf8_lossy(&work.read("../stderr")).contains("generated "));
    signal(host.id(), Signal::INT);
    Answer::from(host.wait_with_output().unwrap()).fails(1, "cancelled", &["output/checkpoint-3"]);

    let result = |dir: &str| {
        let report = work.train(&format!("{keys} max_new_tokens=1 output_dir={dir}")).ok();
        (curve(&report, "eval_loss"), work.read(&format!("{dir}/adapter_model.safetensors")))
    };
    assert!(result("output") == result("whole"));
}

#[test]
fn the_rows_that_num_samples_draws_for_evaluation_are_those_that_are_predicted() {
    let work = Workdir::new();
    let row = |number: usize| json!({ "instruction": "Count.", "input": "", "output": number.to_string() });
    work.write("data/numbers.json", json!((0..40).map(row).collect::<Vec<_>>()).to_string());
    let drawn = |count: u64| json!({ "file_name": "numbers.json", "num_samples": count });
    work.edit_json("data/dataset_info.json", json!({ "ten": drawn(10), "three": drawn(3) }));
    let keys = "dataset=ten max_steps=1 overwrite_output_dir=true";
    let report = work.train(&format!("{keys} eval_dataset=three do_predict=true max_new_tokens=1")).ok();

    let row_of = |line: &Value| row(line["label"].as_str().unwrap().trim().parse().unwrap());
    work.write("predicted.json", Value::from_iter(json_lines(&work, PREDICTIONS).iter().map(row_of)).to_string());
    assert_eq!(work.train(&format!("{keys} eval_dataset=predicted.json")).ok()["eval_loss"], report["eval_loss"]);
}

#[test]
fn an_added_special_token_is_scored_and_shown_and_a_label_of_other_special_tokens_gets_a_notice() {
    let work = Workdir::new();
    let write_row = |path: &str, label: &str| {
        work.write(path, json!([{ "instruction": "Sort it.", "output": label }]).to_string());
    };
    write_row("right.json", "<|a|>x");
    write_row("wrong.json", "<|b|>x");
    let keys = "adapter_name_or_path=null add_special_tokens=<|a|>,<|b|> dataset=right.json max_steps=40 \
                eval_dataset=right.json,wrong.json eval_on_each_dataset=true do_predict=true do_sample=false \
                max_new_tokens=6";
    let report = work.train(keys).ok();
    let matches = ["right", "wrong"].map(|name| &report["metrics"][format!("predict_{name}.json_exact_match")]);
    assert_eq!(json!(matches), json!([100.0, 0.0]), "{report}");
    let line = &json_lines(&work, PREDICTIONS)[1];
    assert_eq!(json!([line["predict"], line["label"]]), json!(["<|a|>x", "<|b|>x\n"]));
    assert!(!notices(&report).contains("replies before their end"), "{report}");

    write_row("marker.json", "<|endoftext|>");
    write_row("empty.json", "");
    let keys = format!("{PREDICT_ONLY} eval_dataset=marker.json,empty.json do_sample=false max_new_tokens=1");
    let told = notices(&work.train(&keys).ok());
    assert!(told.contains("1 of 2 labels have only special tokens"), "{told}");
    assert!(told.contains("max_new_tokens 1 cut 2 of 2 replies"), "{told}");
    // The advice works.
    let report = work.train(&format!("{keys} adapter_name_or_path=null add_special_tokens=<|endoftext|>")).ok();
    assert_eq!(json_lines(&work, PREDICTIONS)[0]["label"], "<|endoftext|>\n", "{report}");
}
