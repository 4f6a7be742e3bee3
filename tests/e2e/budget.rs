//! A run stays within its memory plan, and a run that cannot fit is refused with advice that works.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::models::write_model;
use crate::processes::{children, memory};
use crate::train::losses;
use crate::workdir::{Answer, Workdir, merged};

const MIB: u64 = 1 << 20;

/// Returns a working folder whose model is large enough that the arena is most of its plan.
pub fn with_large_model() -> Workdir {
    let work = Workdir::new();
    let sizes = json!({ "hidden_size": 256, "intermediate_size": 2048, "vocab_size": 32_000, "num_hidden_layers": 6 });
    write_model(&work, &merged(work.json("model/config.json"), sizes), "F32");
    work.write(
        "rows.json",
        json!(vec![json!({ "instruction": "Count.", "output": "one 2 three ".repeat(200) }); 2]).to_string(),
    );
    let config = "{model_name_or_path: model, do_train: true, dataset: rows.json, template: chatml, cutoff_len: 300, \
                  per_device_train_batch_size: 2, max_steps: 2, logging_steps: 1, overwrite_output_dir: true}";
    work.write("train.yaml", config);
    work
}

/// Trains, and returns the report with the highest VmHWM that the worker was seen to have.
pub fn train_watching_peak(work: &Workdir, arguments: &str) -> (Value, u64) {
    let mut command = work.fthost(&format!("train train.yaml --json {arguments}"));
    let mut host = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut seen = 0;
    while host.try_wait().unwrap().is_none() {
        seen = children(host.id()).into_iter().filter_map(|worker| memory(worker, "VmHWM:")).fold(seen, u64::max);
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    (Answer::from(host.wait_with_output().unwrap()).ok(), seen)
}

pub fn bytes(object: &Value, key: &str) -> u64 {
    object[key].as_u64().unwrap()
}

#[test]
fn a_run_trains_in_exactly_its_leanest_plan_with_the_same_losses() {
    let work = with_large_model();
    let leanest = bytes(&work.ask("plan train.yaml").ok(), "leanest_bytes");
    let (lean, seen) = train_watching_peak(&work, &format!("--memory {leanest}"));
    assert_eq!(bytes(&lean, "planned_bytes"), leanest);
    assert!(
        leanest * 2 / 3 < seen && seen <= leanest && bytes(&lean, "peak_bytes") <= leanest,
        "{seen} against {lean}"
    );

    let (fast, seen) = train_watching_peak(&work, "");
    assert!(leanest < bytes(&fast, "planned_bytes") && seen <= bytes(&fast, "planned_bytes"), "{seen} against {fast}");
    assert!(losses(&lean).iter().zip(losses(&fast)).all(|(a, b)| (a - b).abs() < 1e-5));
}

#[test]
fn one_mib_less_is_refused_and_every_piece_of_advice_works() {
    let work = with_large_model();
    let leanest = bytes(&work.ask("plan train.yaml").ok(), "leanest_bytes");
    let short = format!("--memory {}", leanest - MIB);
    assert_eq!(work.ask(&format!("plan train.yaml {short}")).ok()["fits"], false);
    let error = work.train(&short).fails(
        3,
        "over-budget",
        &["--memory", "cutoff_len=", "lora_rank=", "bf16=true", "quantization_bit=8", "quantization_bit=4"],
    );
    assert_eq!([bytes(&error, "needed_bytes"), bytes(&error, "available_bytes")], [leanest, leanest - MIB]);
    assert!(!work.path("trainer_output").exists());

    for advice in error["plan"]["advice"].as_array().unwrap() {
        let change = advice["change"].as_str().unwrap();
        let report =
            work.train(&format!("max_steps=1 {change} {}", if change.starts_with("--") { "" } else { &short })).ok();
        assert!((bytes(advice, "leanest_bytes")..=leanest).contains(&bytes(&report, "planned_bytes")), "{change}");
    }
    work.train(&format!("memory_budget={}", leanest - MIB)).fails(
        3,
        "over-budget",
        &[&format!("memory_budget={}MiB", leanest / MIB)],
    );
}

#[test]
fn the_longest_rows_stay_in_the_plan() {
    let work = Workdir::new();
    let text = "Where do otters sleep? 你好, 12345. ".repeat(100_000);
    let rows =
        [json!({ "instruction": "Go.", "output": text }), json!({ "instruction": text, "input": "\n", "output": "a" })];
    work.write("rows.json", json!(rows).to_string());
    let (report, seen) = train_watching_peak(&work, "dataset=rows.json max_steps=1");
    assert!(
        report["tokens"] == 512 && seen.max(bytes(&report, "peak_bytes")) <= bytes(&report, "planned_bytes"),
        "{report}"
    );
    let (report, seen) = train_watching_peak(&work, "dataset=rows.json max_steps=1 stage=pt output_dir=pt");
    assert!(seen.max(bytes(&report, "peak_bytes")) <= bytes(&report, "planned_bytes"), "{report}");
}

#[test]
fn the_longest_rows_stay_in_the_plan_under_a_template_that_rewrites_them() {
    let work = Workdir::new();
    let template = "{% for m in messages if m.role != 'system' %}\
                    {% set system = messages[0].content if loop.last and m.role == 'user' else '' %}\
                    {{ '<' + m.role + '>' + system + m.content.split('</think>')[-1].strip() + eos_token }}{% endfor %}\
                    {{ '<assistant><think>' if add_generation_prompt }}";
    work.write("model/chat_template.jinja", template);
    let long = "Where do otters sleep? ".repeat(170_000);
    let chat = |long_one: usize| {
        let roles = ["system", "user", "assistant", "user", "assistant"].into_iter().enumerate();
        let message = |(index, role)| {
            let text = if index == long_one { &long } else { "Hi." };
            json!({ "role": role, "content": if role == "assistant" { format!("<think>{text}</think>No.") } else { text.to_owned() } })
        };
        json!({ "messages": Vec::from_iter(roles.map(message)) })
    };
    work.write("rows.json", json!([0, 1, 3, 4].map(chat)).to_string());
    let (report, seen) = train_watching_peak(&work, "dataset=rows.json max_steps=1 template=null");
    assert!(seen.max(bytes(&report, "peak_bytes")) <= bytes(&report, "planned_bytes"), "{report}");
}

#[test]
fn many_distinct_long_words_stay_in_the_plan() {
    let work = Workdir::new();
    let word =
        |row: u32| (0..80).map(|at| char::from_u32(0x4e00 + (row * 7 + at * at) % 20_000).unwrap()).collect::<String>();
    let rows: Vec<_> = (0..12_000).map(|row| json!({ "instruction": "Go.", "output": word(row) })).collect();
    work.write("rows.json", json!(rows).to_string());
    let report = work.train("dataset=rows.json max_steps=1").ok();
    assert!(bytes(&report, "peak_bytes") <= bytes(&report, "planned_bytes"), "{report}");
}

#[test]
fn a_dataset_larger_than_memory_trains_in_the_same_plan() {
    let work = Workdir::new();
    let leanest = bytes(&work.ask("plan train.yaml").ok(), "leanest_bytes");
    let row = json!({ "instruction": "Go.", "output": "Gone.", "notes": "unread ".repeat(1000) }).to_string();
    let count = leanest as usize / row.len() + 1;
    work.write("rows.json", format!("[{}]", vec![&row[..]; count].join(",")));
    let (report, seen) = train_watching_peak(&work, &format!("dataset=rows.json max_steps=1 --memory {leanest}"));
    assert!(seen.max(bytes(&report, "peak_bytes")) <= leanest, "{seen} against {report}");
    let shown = Answer::of(&mut work.fthost("data train.yaml dataset=rows.json --rows 0")).stderr;
    assert!(shown.contains(&format!("{count} rows have")), "{shown}");
}

#[test]
fn planning_needs_neither_weights_nor_data() {
    let work = Workdir::new();
    let llama2 = json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32,
        "num_hidden_layers": 32, "vocab_size": 32000, "torch_dtype": "float16",
    });
    work.write("7b/config.json", llama2.to_string());
    work.write("train.yaml", "{model_name_or_path: 7b, do_train: true, dataset: absent, bf16: true}");
    let plan = work.ask("plan train.yaml --memory 15GiB").ok();
    assert_eq!((&plan["fits"], bytes(&plan, "parameters")), (&json!(true), 6_738_415_616));
    assert_eq!(
        plan["parts"].as_array().unwrap().iter().map(|part| bytes(part, "bytes")).sum::<u64>(),
        bytes(&plan, "planned_bytes")
    );
    work.train("--memory 1GiB").fails(3, "over-budget", &["the leanest plan needs 13."]);

    let table = String::from_utf8(work.fthost("plan train.yaml --memory 15GiB").output().unwrap().stdout).unwrap();
    assert!(
        ["6,738,415,616 parameters", "frozen weights", "12.55 GiB", "It fits"].iter().all(|text| table.contains(text)),
        "{table}"
    );
}
