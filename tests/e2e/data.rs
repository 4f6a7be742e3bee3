//! Datasets of pairs, of feedback and of token ids.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::budget::{bytes, train_watching_peak};
use crate::export::lines;
use crate::workdir::{Workdir, notices};

fn shown_ids(work: &Workdir, keys: &str) -> Vec<Value> {
    let rows = lines(work, &format!("data train.yaml --json {keys}"), "");
    rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect()
}

#[test]
fn fthost_data_shows_pairs_and_feedback_with_the_ids_of_their_chats() {
    let work = Workdir::new();
    work.write("rows.csv", "ask,good,bad,liked\nSky?,Blue.,Green.,TRUE\nSnow?,White.,Red.,FALSE\n");
    let chosen = shown_ids(&work, "dataset=rows.csv dataset_columns=ask,good");
    let rejected = shown_ids(&work, "dataset=rows.csv dataset_columns=ask,bad");

    let pairs = "dataset=rows.csv stage=dpo dataset_columns=ask,good,bad";
    let expected = json!({
        "input_ids": chosen[1]["input_ids"], "labels": chosen[1]["labels"],
        "rejected_input_ids": rejected[1]["input_ids"], "rejected_labels": rejected[1]["labels"],
    });
    assert_eq!(shown_ids(&work, pairs)[1], expected);
    let text = lines(&work, &format!("data train.yaml {pairs}"), "").concat();
    for part in ["── chosen: ", "⟦Blue.", "── rejected: ", "⟦Green."] {
        assert!(text.contains(part), "{text}");
    }

    let feedback = "dataset=rows.csv stage=kto dataset_columns=ask,good,liked";
    let rows = shown_ids(&work, feedback);
    assert_eq!([&rows[0]["label"], &rows[1]["label"]], [true, false]);
    assert_eq!(rows[1]["input_ids"], chosen[1]["input_ids"]);
    let trained = |labels: &Value| -> Vec<Value> {
        labels.as_array().unwrap().iter().filter(|label| **label != -100).cloned().collect()
    };
    assert_eq!(trained(&rows[1]["kl_labels"]), trained(&chosen[0]["labels"]));
    assert!(lines(&work, &format!("data train.yaml {feedback}"), "").concat().contains("── undesirable: "));
}

#[test]
fn a_mismatched_sequence_has_no_token_that_the_model_lacks() {
    let work = Workdir::new();
    // This token gets the id 320, past the embedding. Its own row is cut before it, but the other prompt is shorter.
    work.edit_json("model/tokenizer_config.json", json!({ "additional_special_tokens": ["<|extra|>"] }));
    let long = "x".repeat(200);
    work.write("rows.csv", format!("prompt,completion,label\n{long},{}<|extra|>,1\na,b,0\n", &long[..40]));
    let rows = shown_ids(&work, "dataset=rows.csv stage=kto cutoff_len=64");
    assert_eq!(rows[1]["kl_input_ids"], rows[1]["input_ids"]);
}

#[test]
fn another_stage_says_that_it_leaves_out_a_reward_models_head() {
    let work = Workdir::new();
    work.write("pairs.csv", "prompt,chosen,rejected\nSky?,Blue.,Green.\n");
    work.train("stage=rm dataset=pairs.csv max_steps=1 output_dir=reward").ok();
    for (stage, is_told) in [("dpo", true), ("rm", false)] {
        let keys = format!("stage={stage} dataset=pairs.csv adapter_name_or_path=reward output_dir={stage}");
        let told = notices(&work.train(&keys).ok());
        assert_eq!(told.contains("value_head.safetensors is left out"), is_told, "{told}");
    }
    let chat = work.fthost("chat reward max_new_tokens=1").stdin(Stdio::null()).output().unwrap();
    assert!(String::from_utf8_lossy(&chat.stderr).contains("is a reward model"), "{chat:?}");
}

#[test]
fn stage_rm_says_that_training_the_models_own_head_is_useless() {
    let work = Workdir::new();
    work.write("pairs.csv", "prompt,chosen,rejected\nSky?,Blue.,Green.\n");
    let keys = "stage=rm dataset=pairs.csv max_steps=1 adapter_name_or_path=null add_tokens=otter";
    assert!(notices(&work.train(keys).ok()).contains("never uses lm_head"));
    let advised = work.train(&format!("{keys} trainable_tokens=new output_dir=lean")).ok();
    assert!(!notices(&advised).contains("never uses"), "{advised}");
}

#[test]
fn the_ids_that_fthost_data_prints_train_as_their_text_does() {
    let work = Workdir::new();
    work.write("ids.jsonl", lines(&work, "data train.yaml --json", "").join("\n"));
    work.train("output_dir=text").ok();
    work.train("output_dir=ids dataset=ids.jsonl").ok();
    assert_eq!(work.read("ids/adapter_model.safetensors"), work.read("text/adapter_model.safetensors"));
}

#[test]
fn the_longest_pairs_feedback_and_ids_stay_in_the_plan() {
    let work = Workdir::new();
    let template = "{% for m in messages %}{{ '<' + m.role + '>' + m.content.strip() + eos_token }}{% endfor %}\
                    {{ '<assistant>' if add_generation_prompt }}";
    work.write("model/chat_template.jinja", template);
    let long = "Where do otters sleep? ".repeat(170_000);
    let pair = |prompt: &str, chosen: &str| json!({ "prompt": prompt, "chosen": chosen, "rejected": "No." });
    let feedback = |prompt: &str, reply: &str| json!({ "prompt": prompt, "completion": reply, "label": true });
    for (keys, rows) in [
        ("stage=dpo template=null", json!([pair(&long, "Yes."), pair("Hi.", &long), pair("Hi.", "Yes.")])),
        ("stage=kto template=null", json!([feedback("Hi.", &long), feedback(&long, "Yes."), feedback("Hi.", "No.")])),
        ("stage=sft", json!([{ "input_ids": vec![7; 1_000_000], "labels": vec![7; 1_000_000] }])),
        ("stage=pt", json!([{ "input_ids": vec![7; 2_000_000] }])),
    ] {
        work.write("rows.json", rows.to_string());
        let arguments = format!("dataset=rows.json max_steps=1 overwrite_output_dir=true {keys}");
        let (report, seen) = train_watching_peak(&work, &arguments);
        assert!(seen.max(bytes(&report, "peak_bytes")) <= bytes(&report, "planned_bytes"), "{keys}: {report}");
    }
}

#[test]
fn an_adapter_needs_the_very_adapters_that_it_was_trained_on() {
    let work = Workdir::new();
    work.write("pairs.csv", "prompt,chosen,rejected\nSky?,Blue.,Green.\n");
    let dpo = "stage=dpo dataset=pairs.csv max_steps=2 create_new_adapter=true overwrite_output_dir=true";
    work.train("max_steps=2 output_dir=first").ok();
    work.train(&format!("{dpo} adapter_name_or_path=first output_dir=second")).ok();
    work.ask("export second export_dir=merged").ok();
    let with_reference = |adapters: &str| work.train(&format!("{dpo} ref_model=model ref_model_adapters={adapters}"));
    assert!(!notices(&with_reference("first,second").ok()).contains("on top of"));
    assert!(notices(&with_reference("second").ok()).contains("name them before it in ref_model_adapters"));

    work.train("max_steps=3 output_dir=first overwrite_output_dir=true").ok();
    let cause = "first has other tensors";
    work.ask("export second export_dir=merged").fails(2, "invalid", &[cause]);
    work.train("adapter_name_or_path=first,second output_dir=third").fails(2, "invalid", &[cause]);
    with_reference("first,second").fails(2, "invalid", &["ref_model_adapters", cause]);
}

#[test]
fn rows_that_are_only_predicted_need_no_reply() {
    let work = Workdir::new();
    let predict = "do_train=false do_predict=true max_new_tokens=2 overwrite_output_dir=true";
    let messages = |text: &str| json!({ "messages": [{ "role": "user", "content": text }] });
    for (file, rows, keys, labels) in [
        ("a.csv", "ticket,label\nLate,\nTwice,billing\n".to_owned(), "dataset_columns=ticket,label", ["", "billing"]),
        ("b.csv", "ticket\nLate\nTwice\n".to_owned(), "dataset_columns=ticket,label", ["", ""]),
        ("c.csv", "ticket\nLate\nTwice\n".to_owned(), "dataset_columns=ticket", ["", ""]),
        ("d.csv", "question\nLate\nTwice\n".to_owned(), "", ["", ""]),
        ("e.jsonl", format!("{}\n{}", messages("Late"), messages("Twice")), "", ["", ""]),
    ] {
        work.write(file, rows);
        let report = work.train(&format!("{predict} eval_dataset={file} {keys}")).ok();
        assert!(notices(&report).contains("of 2 rows have no reply"), "{report}");
        let written = String::from_utf8(work.read("output/generated_predictions.jsonl")).unwrap();
        let written: Vec<Value> = written.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(Vec::from_iter(written.iter().map(|row| row["label"].as_str().unwrap().trim())), labels, "{file}");
        assert!(written[0]["prompt"].as_str().unwrap().contains("Late"), "{file}");
    }

    let evaluate = format!("{predict} do_eval=true eval_dataset=b.csv");
    work.train(&format!("{evaluate} dataset_columns=ticket,label")).fails(2, "invalid", &["`do_eval: false`"]);
    work.train(&format!("{evaluate} dataset_columns=ticket")).fails(2, "invalid", &["the column of replies"]);
}
