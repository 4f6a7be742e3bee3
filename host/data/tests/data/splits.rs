//! A run and a guest's trainer read the same rows into each split.

use std::fs;

use fthost_config::Settings;
use fthost_data::{Encoder, Examples, Sources};
use fthost_files::Files;
use fthost_types::{Grants, Split};
use serde_json::{Value, json};

use crate::fixtures::{Project, fixtures_dir, load_tokenizer, no_hub};

#[test]
fn a_run_and_a_trainer_sample_drop_and_hold_out_the_same_rows() {
    let folder = tempfile::tempdir().unwrap();
    // Every fifth row has no output, and is dropped.
    let row = |n: u32| json!({ "instruction": n.to_string(), "output": (!n.is_multiple_of(5)).then_some("Yes.") });
    fs::write(folder.path().join("rows.json"), (0..30).map(row).collect::<Value>().to_string()).unwrap();
    let catalog = json!({ "rows": { "file_name": "rows.json", "num_samples": 20 } });
    fs::write(folder.path().join("dataset_info.json"), catalog.to_string()).unwrap();
    let config = json!({
        "model_name_or_path": "-", "template": "chatml", "dataset": "rows,rows", "dataset_dir": folder.path(),
        "val_size": 0.25,
    });
    let settings = Settings::for_trainer(&config.to_string()).unwrap().data;
    let tokenizer = load_tokenizer(&fixtures_dir().join("templates/bytelevel"), "llama").unwrap();
    let encoder = Encoder::new(tokenizer.into(), &settings).unwrap();
    let files = Files::new(Grants::Everything);

    let mut run_notices = Vec::new();
    let sources = Sources::open(&files, &settings, &no_hub, true).unwrap();
    let run = sources.tokenize(&encoder, 1000, |text| run_notices.push(text)).unwrap();
    let mut guest_notices = Vec::new();
    let guest = Examples::open(&files, &settings, Ok(&encoder), &no_hub, |text| guest_notices.push(text)).unwrap();
    assert_eq!(run_notices.len(), 2);
    assert_eq!(run_notices, guest_notices);

    let guest_ids = |split, rows| -> Vec<Vec<u32>> {
        (0..rows).map(|index| guest.get(split, index, &encoder).unwrap().example.tokens).collect()
    };
    let run_train: Vec<_> = run.in_file_order().map(|row| run.train.read(row.unwrap()).unwrap().ids).collect();
    assert_eq!(run_train, guest_ids(Split::Train, guest.rows().train));

    // A run keeps its held-out rows in their shuffled order.
    let read_eval = |index| run.eval.read(run.eval.row(index).unwrap()).unwrap().ids;
    let mut run_eval: Vec<_> = (0..run.eval.rows()).map(read_eval).collect();
    let mut guest_eval = guest_ids(Split::Eval, guest.rows().eval);
    run_eval.sort();
    guest_eval.sort();
    assert!(!run_eval.is_empty());
    assert_eq!(run_eval, guest_eval);
}

/// Returns a project with the rows a0 to a3 in `a.csv`, of which a1 is dropped, and the rows b0 and b1 in `b.csv`.
fn two_datasets() -> Project {
    let project = Project::with_file("a.csv", "prompt,response\na0,x\na1,\na2,x\na3,x\n");
    fs::write(project.path("b.csv"), "question,answer\nb0,x\nb1,x\n").unwrap();
    project
}

#[test]
fn a_run_and_a_trainer_mix_datasets_alike() {
    let project = two_datasets();
    for (strategy, prompts, notice) in [
        ("concat", "a0 a2 a3 b0 b1", "a.csv: dropped 1 of 4 rows"),
        ("interleave_under", "a0 b0 b1", "a.csv: mix_strategy takes only the first 2 of its 4 rows"),
        ("interleave_over", "a0 b0 b1 a2 b0 a3 b1", "b.csv: mix_strategy repeats its 2 rows to make 4"),
        ("interleave_once", "a0 b0 b1 a2 a3", "a.csv: dropped 1 of 4 rows"),
    ] {
        let keys = format!("dataset: a.csv,b.csv\nmix_strategy: {strategy}");
        let (rows, notices) = project.run(&keys).unwrap();
        assert_eq!(rows, prompts.split(' ').map(|prompt| format!("<u>{prompt}<a>⟦x<e>⟧")).collect::<Vec<_>>());
        assert!(notices.contains(notice), "{notices}");
        for keys in [keys.clone(), format!("{keys}\nval_size: 2")] {
            assert_eq!(project.guest(&keys).unwrap(), project.run(&keys).unwrap().0, "{keys}");
        }
    }
}

#[test]
fn probabilities_that_cannot_be_followed_are_refused() {
    for (strategy, probabilities, cause) in [
        ("concat", "0.5,0.5", "needs a mix_strategy"),
        ("interleave_under", "1", "one number for each of the 2 names in dataset"),
        ("interleave_under", "0.5,0.4", "add up to 1"),
        ("interleave_under", "2,-1", "numbers from 0 to 1"),
        ("interleave_over", "[1, 0]", "numbers above 0"),
    ] {
        let keys = format!("dataset: a.csv,b.csv\nmix_strategy: {strategy}\ninterleave_probs: {probabilities}");
        let error = two_datasets().run(&keys).unwrap_err().message;
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn datasets_that_are_evaluated_apart_are_packed_apart() {
    let keys = "eval_dataset: a.csv,b.csv\neval_on_each_dataset: true";
    for (packing, expected) in [(false, [("a.csv", 0..3), ("b.csv", 3..5)]), (true, [("a.csv", 0..1), ("b.csv", 1..2)])]
    {
        let (found, _) = two_datasets().datasets(&format!("{keys}\npacking: {packing}")).unwrap();
        let sets: Vec<_> = found.eval_sets.iter().map(|set| (set.name.as_str(), set.rows.clone())).collect();
        assert_eq!(sets, expected);
    }
}
