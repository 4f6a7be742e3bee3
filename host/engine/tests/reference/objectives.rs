//! An objective that the engine does not ship, to show that the trait alone decides training and evaluation.

use fthost_backend::DType;
use fthost_engine::{BatchSize, LabelPosition, Objective, TrainPass};

use crate::case::{Case, RowList, adamw, cpu};

/// The mean over the rows of each row's mean cross-entropy.
struct MeanOfRowMeans;

impl Objective for MeanOfRowMeans {
    fn weight(&self, label: LabelPosition) -> f32 {
        1.0 / label.row_labels as f32
    }

    fn denominator(&self, batch: BatchSize) -> u64 {
        batch.rows
    }
}

#[test]
fn training_and_evaluation_both_compute_the_objectives_loss() {
    let case = Case::new("llama", DType::F32);
    let plan = &case.plans()[0];
    let row_count = case.rows.0.len() as f64;
    case.with_engine(&mut cpu(plan), plan, |engine| {
        let batches = [Ok(RowList(case.rows.0.clone()))].into_iter();
        let evaluated = engine.evaluate(batches, &MeanOfRowMeans, || false).unwrap().unwrap().loss_sum / row_count;
        let pass = TrainPass { seed: 0, step: 0, temperature: 1.0, returns_log_probs: true };
        let by_row = engine.forward_backward(&case.rows, &MeanOfRowMeans, pass).unwrap();
        let trained = engine.optim_step(adamw(0.0)).unwrap().loss;

        let row_mean = |log_probs: &Vec<f32>| f64::from(log_probs.iter().sum::<f32>()) / log_probs.len() as f64;
        let expected = -by_row.iter().flatten().map(row_mean).sum::<f64>() / row_count;
        assert!((trained - expected).abs() < 1e-5, "{trained} against {expected}");
        assert!((evaluated - expected).abs() < 1e-5, "{evaluated} against {expected}");
    });
}
