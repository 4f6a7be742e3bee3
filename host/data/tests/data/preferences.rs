//! Pairs and feedback give LLaMA-Factory's ids and labels, in whichever layout and kind of file they come.

use std::fs;
use std::ops::Range;

use fthost_data::{Datasets, TokenFile};
use serde_json::{Value, json};

use crate::fixtures::{Project, datasets, fixture_cases, fixtures_dir, model_with_own_template};

/// Returns the rows as `make_preferences.py` summarises them.
fn summaries(file: &TokenFile, rows: Range<u64>) -> Value {
    let summarise = |index| {
        let row = file.row(index).unwrap();
        let mut group = vec![json!(format!("{:?}", row.group_kind().unwrap()))];
        for sequence in row.sequences() {
            let example = file.read(sequence).unwrap();
            let masked = example.ids.len() - sequence.labels;
            assert!(example.ids.iter().zip(&example.labels).skip(masked).all(|(id, label)| *label == Some(*id)));
            let mut crc = flate2::Crc::new();
            crc.update(bytemuck::cast_slice(&example.ids));
            group.push(json!([sequence.tokens, masked, crc.sum()]));
        }
        Value::from(group)
    };
    rows.map(summarise).collect()
}

fn splits(Datasets { train, eval, eval_sets, .. }: &Datasets) -> Value {
    let mut splits = vec![summaries(train, 0..train.rows())];
    splits.extend(eval_sets.iter().map(|set| summaries(eval, set.rows.clone())));
    if eval_sets.is_empty() {
        splits.push(summaries(eval, 0..eval.rows()));
    }
    splits.into()
}

fn read_fixture(tokenizer: &std::path::Path, mut config: Value) -> Datasets {
    config["dataset_dir"] = json!(fixtures_dir().join("templates/preferences"));
    datasets(tokenizer, "llama", config).unwrap().0
}

#[test]
fn pairs_and_feedback_are_llamafactorys_under_every_template_mix_and_split() {
    let mut cases = fixture_cases("preferences.jsonl");
    cases.retain(|case| case["splits"].is_array());
    assert_eq!(cases.len(), 68);
    let mut differing = Vec::new();
    for mut case in cases {
        // LLaMA-Factory keeps a pair whose sides are equal after truncation.
        for split in case["splits"].as_array_mut().unwrap() {
            split.as_array_mut().unwrap().retain(|row| row[0] != "Pair" || row[1] != row[2]);
        }
        let tokenizer = fixtures_dir().join("templates").join(case["tokenizer"].as_str().unwrap());
        let found = splits(&read_fixture(&tokenizer, case["settings"].clone()));
        if found != case["splits"] {
            differing.push(format!("{}\nfound {found}\nexpected {}", case["settings"], case["splits"]));
        }
    }
    assert!(differing.is_empty(), "{}", differing.join("\n"));
}

#[test]
fn each_side_has_the_ids_of_the_models_own_template() {
    let mut cases = fixture_cases("preferences.jsonl");
    cases.retain(|case| case["pairs"].is_array());
    assert_eq!(cases.len(), 2);
    for case in cases {
        let model = model_with_own_template(case["chat_template"].as_str().unwrap());
        let found =
            read_fixture(model.path(), json!({ "stage": "rm", "dataset": "trl_pairs.jsonl", "max_samples": 4 }));
        let length_and_crc = |side: &Value| json!([side[0], side[2]]);
        let pairs = summaries(&found.train, 0..found.train.rows());
        let pairs = pairs.as_array().unwrap().iter();
        let pairs: Value = pairs.map(|pair| json!([length_and_crc(&pair[1]), length_and_crc(&pair[2])])).collect();
        assert_eq!(pairs, case["pairs"]);
    }
}

#[test]
fn trls_layouts_need_no_entry_in_any_kind_of_file() {
    let tokenizer = fixtures_dir().join("templates/bytelevel");
    for (stage, kind) in [("dpo", "pairs"), ("kto", "feedback")] {
        let read = |dataset: String| {
            read_fixture(&tokenizer, json!({ "stage": stage, "template": "qwen3", "dataset": dataset })).train.totals
        };
        for extension in ["jsonl", "parquet", "arrow"] {
            assert_eq!(read(format!("trl_{kind}.{extension}")), read(format!("alpaca_{kind}")), "{extension}");
        }
    }
}

fn user(text: &str) -> Value {
    json!({ "role": "user", "content": text })
}

fn assistant(text: &str) -> Value {
    json!({ "role": "assistant", "content": text })
}

const DPO: &str = "stage: dpo";
const KTO: &str = "stage: kto";

#[test]
fn every_spelling_of_a_pair_gives_the_same_tokens() {
    let asked = [user("Hi"), assistant("Hello"), user("2+2?")];
    let whole = |reply: &str| json!([&asked[..], &[assistant(reply)]].concat());
    let transcript = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: 2+2?\n\nAssistant:";
    let said = |reply: &str| format!("{transcript} {reply}");
    let expected = ["<u>Hi<a>Hello<e><u>2+2?<a>⟦4<e>⟧ | <u>Hi<a>Hello<e><u>2+2?<a>⟦5<e>⟧"];
    for row in [
        json!({ "prompt": asked, "chosen": [assistant("4")], "rejected": [assistant("5")] }),
        json!({ "prompt": asked, "chosen": "4", "rejected": 5 }),
        json!({ "prompt": asked, "chosen": whole("4"), "rejected": whole("5") }),
        json!({ "chosen": whole("4"), "rejected": whole("5"), "score_chosen": 8 }),
        json!({ "prompt": "Hi", "chosen": whole("4"), "rejected": whole("5"), "messages": whole("4") }),
        json!({ "conversations": asked, "chosen": assistant("4"), "rejected": assistant("5") }),
        json!({ "input": asked, "chosen_response": "4", "rejected_response": "5" }),
        json!({ "question": "2+2?", "history": [["Hi", "Hello"]], "Chosen": "4", "Rejected": "5" }),
        json!({ "chosen": said("4"), "rejected": said("5") }),
        json!({ "chosen": said("4").replace('\n', "\r\n"), "rejected": said("5").trim() }),
        json!({ "prompt": transcript, "chosen": " 4", "rejected": " 5" }),
        json!({ "chosen": whole("4").to_string(), "rejected": whole("5").to_string() }),
    ] {
        let project = Project::with_rows(std::slice::from_ref(&row));
        assert_eq!(project.run(DPO).unwrap(), (expected.map(String::from).to_vec(), String::new()), "{row}");
        assert_eq!(project.guest(DPO).unwrap(), expected, "{row}");
    }
}

#[test]
fn a_completion_of_several_messages_trains_each_of_its_replies() {
    let long = json!([assistant("Which?"), user("Red"), assistant("Yes")]);
    let project =
        Project::with_rows(&[json!({ "prompt": [user("Ok?")], "chosen": long, "rejected": [assistant("No")] })]);
    assert_eq!(project.run(DPO).unwrap().0, ["<u>Ok?<a>⟦Which?<e>⟧<u>Red<a>⟦Yes<e>⟧ | <u>Ok?<a>⟦No<e>⟧"]);
}

#[test]
fn texts_without_a_prompt_skip_the_template_and_say_so() {
    let project =
        Project::with_rows(&[json!({ "chosen": "The sky is blue.", "rejected": "The sky is black.", "id": "a" })]);
    let (rows, notices) = project.run(DPO).unwrap();
    assert_eq!(rows, ["The sky is⟦ blue.<|im_end|>⟧ | The sky is⟦ black.<|im_end|>⟧"]);
    assert!(notices.contains("no chat template is applied"), "{notices}");

    let unfamiliar = Project::with_rows(&[json!({ "frage": "Sky?", "chosen": "Blue.", "rejected": "Black." })]);
    let error = unfamiliar.run(DPO).unwrap_err().message;
    assert!(error.ends_with("`dataset_columns: frage,chosen,rejected`"), "{error}");
}

#[test]
fn a_prompt_that_whole_conversations_lack_gets_a_notice() {
    let side = |reply| json!([user("Hi"), assistant(reply)]);
    let project = Project::with_rows(&[json!({ "prompt": "Bye", "chosen": side("a"), "rejected": side("b") })]);
    assert!(project.run(DPO).unwrap().1.contains("the prompt's column is left out"));
}

#[test]
fn pairs_that_teach_nothing_are_dropped_and_counted() {
    let long = "the boat is in the bay ".repeat(30);
    let project = Project::with_rows(&[
        json!({ "prompt": "a", "chosen": "b" }),
        json!({ "prompt": "a", "chosen": "b", "rejected": "" }),
        json!({ "prompt": "a", "chosen": "b", "rejected": "c" }),
        json!({ "prompt": "a", "chosen": "b", "rejected": "b" }),
        json!({ "prompt": "a", "chosen": format!("{long}b"), "rejected": format!("{long}c") }),
        json!({ "chosen": "b", "rejected": "c" }),
        json!({ "chosen": [user("a"), assistant("b")], "rejected": [user("x"), assistant("c")] }),
        json!({ "chosen": [user("a"), assistant("b")], "rejected": [user("a")] }),
    ]);
    let keys = "stage: dpo\ncutoff_len: 32";
    let (rows, notices) = project.run(keys).unwrap();
    assert_eq!(rows, ["<u>a<a>⟦b<e>⟧ | <u>a<a>⟦c<e>⟧"]);
    assert_eq!(project.guest(keys).unwrap(), rows);
    for part in [
        "dropped 7 of 8 rows: 2 because \"rejected\" is missing or empty",
        "1 because their two sides are equal (the first is row 4",
        "1 because their two sides are equal once cut to cutoff_len 32 (the first is row 5",
        "1 because \"prompt\" is missing",
        "1 because the two sides do not have the same prompt",
        "1 because the messages do not end with a reply",
    ] {
        assert!(notices.contains(part), "{part} is not in {notices}");
    }
}

#[test]
fn feedback_from_a_spreadsheet_takes_the_previous_kept_rows_reply() {
    let project =
        Project::with_file("rows.csv", "Prompt;Completion;Label\r\na;x;TRUE\r\nb;y;\r\nc;z;FALSCH\r\nd;w;1\r\n");
    let (rows, notices) = project.run(KTO).unwrap();
    let expected = [
        "true <u>a<a>⟦x<e>⟧ | <u>a<a>⟦w<e>⟧",
        "false <u>c<a>⟦z<e>⟧ | <u>c<a>⟦x<e>⟧",
        "true <u>d<a>⟦w<e>⟧ | <u>d<a>⟦z<e>⟧",
    ];
    assert_eq!(rows, expected);
    assert!(notices.contains("dropped 1 of 4 rows: 1 because \"label\" is missing"), "{notices}");
    assert_eq!(project.guest(KTO).unwrap(), expected.map(|row| row.split_once(" | ").unwrap().0));
    assert!(project.run("").unwrap().1.contains("1 of 4 rows are labelled false"));
    assert!(project.run("stage: kto\nmax_samples: 1").unwrap().1.contains("every reply is desirable"));

    let rated = Project::with_file("rows.csv", "prompt,completion,label\na,x,1\nb,y,3\n");
    let error = rated.run(KTO).unwrap_err().message;
    assert!(error.contains("row 3: \"label\" is \"3\"; expected true or 1"), "{error}");
}

#[test]
fn the_hash_of_feedback_covers_its_labels() {
    let hash = |label: bool| {
        let project = Project::with_rows(&[json!({ "prompt": "a", "completion": "b", "label": label })]);
        project.datasets(KTO).unwrap().0.train.totals.hash
    };
    assert_ne!(hash(true), hash(false));
}

#[test]
fn rows_of_another_kind_are_told_the_stage_that_fits() {
    let kinds = [
        (json!({ "prompt": "a", "chosen": "b", "rejected": "c" }), "dpo", &["sft", "pt", "kto"][..]),
        (json!({ "prompt": "a", "completion": "b", "label": false }), "kto", &["dpo", "rm"]),
        (json!({ "messages": [user("a"), assistant("b")] }), "sft", &["dpo", "kto", "pt"]),
        (json!({ "input_ids": [30, 31] }), "sft", &["dpo", "kto"]),
        (json!({ "text": "Rain fell.", "url": "x" }), "pt", &["sft", "dpo", "kto"]),
    ];
    for (row, fitting, others) in kinds {
        let project = Project::with_rows(&[row]);
        project.run(&format!("stage: {fitting}\npacking: false")).unwrap();
        for stage in others {
            let error = project.run(&format!("stage: {stage}")).unwrap_err().message;
            assert!(error.contains(&format!("these rows suit `stage: {fitting}`")), "{stage}: {error}");
        }
    }

    let project = Project::with_rows(&[]);
    fs::copy(fixtures_dir().join("templates/preferences/dataset_info.json"), project.path("dataset_info.json"))
        .unwrap();
    for (dataset, stage, fitting) in [("alpaca_pairs", "kto", "dpo"), ("sharegpt_feedback", "dpo", "kto")] {
        let error = project.run(&format!("stage: {stage}\ndataset: {dataset}")).unwrap_err().message;
        assert!(error.contains(&format!("`stage: {fitting}`")), "{error}");
    }
}

#[test]
fn a_trainer_gets_pairs_without_naming_a_stage() {
    let project = Project::with_rows(&[json!({ "prompt": "a", "chosen": "b", "rejected": "c" })]);
    assert_eq!(project.guest("").unwrap(), project.run(DPO).unwrap().0);
}

/// Released guests compute DPO in stage sft, and count on the rows' indices.
#[test]
fn a_trainer_that_names_no_stage_also_gets_the_pairs_that_teach_nothing() {
    let project = Project::with_rows(&[
        json!({ "prompt": "a", "chosen": "b", "rejected": "b" }),
        json!({ "prompt": "a", "chosen": "b", "rejected": "" }),
        json!({ "prompt": "a", "chosen": "b" }),
    ]);
    let expected = ["<u>a<a>⟦b<e>⟧ | <u>a<a>⟦b<e>⟧", "<u>a<a>⟦b<e>⟧ | <u>a<a>⟦<e>⟧"];
    assert_eq!(project.guest("").unwrap(), expected);
}

#[test]
fn keys_of_chats_are_refused_or_get_a_notice() {
    let project = Project::with_rows(&[json!({ "prompt": "a", "chosen": "b", "rejected": "c" })]);
    for key in ["packing", "neat_packing", "train_on_prompt"] {
        let error = project.run(&format!("stage: rm\n{key}: true")).unwrap_err().message;
        assert!(error.starts_with(&format!("{key}: stage rm")), "{error}");
    }
    assert!(project.run("stage: dpo\nmask_history: true").unwrap().1.contains("mask_history ignored"));
}
