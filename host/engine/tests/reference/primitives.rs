//! The calls for research in every family: the likeliest ids, soft targets and snapshots. Each runs in exactly its
//! plan's arena.

use fthost_backend::{DType, MAX_IDS_PER_TOKEN};
use fthost_engine::{Engine, Row, RowPredictions, TrainPass};
use fthost_model::Targets;
use fthost_types::{Policy, SoftTargets};

use crate::case::{Case, adamw, cpu, families, read_grads, relative_error};

const PASS: TrainPass = TrainPass { seed: 42, step: 0, temperature: 1.0, returns_log_probs: true };

fn predictions(case: &Case, engine: &mut Engine, policy: Policy, k: usize) -> Vec<RowPredictions> {
    engine.predictions(&case.rows, policy, 1.0, k).unwrap().into_iter().flatten().collect()
}

/// Returns targets that give each label a weight of one over the number of labels, shared among three copies of it.
fn repeated_labels(case: &Case) -> Vec<SoftTargets> {
    let labels_of = |row: &Row| -> Vec<u32> { row.labels.iter().skip(1).flatten().copied().collect() };
    let count: usize = case.rows.0.iter().map(|row| labels_of(row).len()).sum();
    let targets = |row| SoftTargets {
        ids: labels_of(row).into_iter().flat_map(|label| [label; 3]).collect(),
        weights: [0.75, -0.25, 0.5].map(|share| share / count as f32).repeat(labels_of(row).len()),
    };
    case.rows.0.iter().map(targets).collect()
}

#[test]
fn every_family_trains_on_targets_as_on_labels_and_scores_its_own_top_k_alike() {
    for family in families() {
        let mut case = Case::new(&family, DType::F32);
        case.samples = true;
        let plan = &case.plans()[0];
        case.with_engine(&mut cpu(plan), plan, |engine| {
            let log_probs = case.forward_backward(engine);
            let grads = read_grads(engine);
            engine.zero_grad().unwrap();
            engine.forward_backward_targets(&case.rows, &repeated_labels(&case), PASS).unwrap();
            assert!(relative_error(&read_grads(engine), &grads) < 1e-5, "{family}");

            let found = predictions(&case, engine, Policy::Current, 5);
            let of_labels: Vec<_> = found.iter().flat_map(|row| row.log_probs.clone()).collect();
            assert!(relative_error(&of_labels, &log_probs) < 1e-6, "{family}");
            let top =
                |row: &RowPredictions| SoftTargets { ids: row.top_ids.clone(), weights: vec![0.0; row.top_ids.len()] };
            let targets: Vec<_> = found.iter().map(top).collect();
            let scored = engine.target_log_probs(&case.rows, &targets, Policy::Current, 1.0).unwrap();
            for (row, scored) in found.iter().zip(scored) {
                assert_eq!(scored.as_ref(), Some(&row.top_log_probs), "{family}");
                for (top, of_label) in row.top_log_probs.chunks(5).zip(&row.log_probs) {
                    assert!(top.is_sorted_by(|a, b| a >= b) && top[0] >= *of_label, "{family}");
                }
            }
        });
    }
}

/// Makes the rows fill a micro-batch of `tokens`, with every token a label.
fn fill(case: &mut Case, tokens: usize) {
    let len = case.cutoff_len;
    case.rows.0 = vec![Row { ids: vec![5; len], labels: vec![Some(5); len], ..Row::default() }; tokens / len];
}

#[test]
fn the_most_ids_under_a_snapshot_fit_every_plan_of_a_workload_that_samples() {
    for (trains, cutoff_len) in [(true, 2), (true, 150), (false, 2), (false, 150)] {
        let mut case = Case::new("qwen3", DType::Bf16).with_new_adapter(Targets::All, 0.1);
        case.samples = true;
        case.trains = trains;
        case.cutoff_len = cutoff_len;
        for plan in case.plans().iter().take(3) {
            fill(&mut case, plan.strategy.micro_batch_tokens);
            let entries = (cutoff_len - 1) * MAX_IDS_PER_TOKEN;
            let targets = vec![SoftTargets { ids: vec![7; entries], weights: vec![0.1; entries] }; case.rows.0.len()];
            case.with_engine(&mut cpu(plan), plan, |engine| {
                let file = tempfile::tempfile().unwrap();
                engine.write_snapshot(&file).unwrap().unwrap();
                engine.snapshots().push(file);
                let before = predictions(&case, engine, Policy::Current, MAX_IDS_PER_TOKEN);
                if trains {
                    engine.forward_backward_targets(&case.rows, &targets, PASS).unwrap();
                    engine.optim_step(adamw(0.01)).unwrap();
                }
                engine.target_log_probs(&case.rows, &targets, Policy::Snapshot(0), 1.0).unwrap();
                let frozen = predictions(&case, engine, Policy::Snapshot(0), MAX_IDS_PER_TOKEN);
                let current = predictions(&case, engine, Policy::Current, MAX_IDS_PER_TOKEN);
                assert_eq!(frozen[0].top_log_probs, before[0].top_log_probs);
                assert_eq!(current[0].top_log_probs == before[0].top_log_probs, !trains);
            });
        }
    }
}

#[test]
fn the_likeliest_id_takes_no_memory_of_its_own() {
    let mut case = Case::new("qwen3", DType::Bf16);
    case.trains = false;
    case.cutoff_len = 100;
    fill(&mut case, 100);
    let plan = &case.plans()[0];
    case.with_engine(&mut cpu(plan), plan, |engine| {
        engine.log_probs(&case.rows, Policy::Current, 1.0).unwrap();
        let peak = engine.device().take_peak();
        predictions(&case, engine, Policy::Current, 1);
        assert_eq!(engine.device().take_peak().stack, peak.stack);
    });
}
