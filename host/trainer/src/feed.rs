//! Feeds rows to a model, in micro-batches that stay inside the plan.

use std::time::Instant;

use fthost_backend::Device;
use fthost_config::Settings;
use fthost_data::{Row, TokenFile, pack};
use fthost_model::{Batch, Inputs, device_error};
use fthost_protocol::{Error, EvalEntry, Result, Strategy};

use crate::Learner;

/// The rows that are dealt into micro-batches together during evaluation.
const EVALUATED_TOGETHER: u64 = 1024;

pub struct Feed<'a> {
    pub settings: &'a Settings,
    pub strategy: &'a Strategy,
}

impl Feed<'_> {
    /// Runs `pass` on each micro-batch of `rows`, for as long as it returns true.
    fn each_batch(
        &self,
        device: &mut Device,
        (dataset, rows): (&TokenFile, &[Row]),
        step: u64,
        mut pass: impl FnMut(&mut Device, &Inputs) -> fthost_backend::Result<bool>,
    ) -> Result<bool> {
        let weight = 1.0 / rows.iter().map(|row| row.labels).sum::<usize>() as f32;
        let apart = self.settings.data.packing.is_some_and(|packing| packing.neat);
        for members in pack(rows.iter().map(|row| row.tokens), self.strategy.micro_batch_tokens) {
            let mut batch = Batch::default();
            for index in members {
                let example = dataset.read(rows[index])?;
                batch.push_row(&example.ids, &example.labels, weight, [self.settings.train.seed, step, index as u64]);
                batch.divide_last_row(&example.parts, apart);
            }
            if !device
                .scope(|device| batch.upload(device).and_then(|inputs| pass(device, &inputs)))
                .map_err(device_error)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Adds the gradient of the mean loss over all the labels in `rows`, however they are split.
    pub fn accumulate(
        &self,
        device: &mut Device,
        learner: &Learner,
        rows: (&TokenFile, &[Row]),
        step: u64,
    ) -> Result<()> {
        let pass =
            |device: &mut Device, inputs: &Inputs| learner.accumulate(device, inputs, self.strategy).map(|()| true);
        self.each_batch(device, rows, step, pass).map(drop)
    }

    /// The entry for `step` and `epoch`, or none if `give_up` came true first.
    pub fn evaluate(
        &self,
        device: &mut Device,
        learner: &Learner,
        dataset: &TokenFile,
        (step, epoch): (u64, f64),
        give_up: impl Fn() -> bool,
    ) -> Result<Option<EvalEntry>> {
        let (started, mut total, mut batches) = (Instant::now(), 0.0, 0);
        for first in (0..dataset.rows()).step_by(EVALUATED_TOGETHER as usize) {
            let indices = first..dataset.rows().min(first + EVALUATED_TOGETHER);
            let rows = indices.map(|index| dataset.row(index)).collect::<Result<Vec<_>>>()?;
            let pass = |device: &mut Device, inputs: &Inputs| {
                if give_up() {
                    return Ok(false);
                }
                learner.decoder.forward(device, inputs, self.strategy)?;
                total -= device.read(inputs.log_probs)?.into_iter().map(f64::from).sum::<f64>();
                batches += 1;
                Ok(true)
            };
            if !self.each_batch(device, (dataset, &rows), step, pass)? {
                return Ok(None);
            }
        }
        let (eval_loss, seconds) = (total / dataset.totals.trained as f64, started.elapsed().as_secs_f64());
        if !eval_loss.is_finite() {
            return Err(diverged(step, &format!("the evaluation loss is {eval_loss}")));
        }
        Ok(Some(EvalEntry {
            step,
            epoch,
            eval_loss,
            eval_runtime: seconds,
            eval_samples_per_second: dataset.rows() as f64 / seconds,
            eval_steps_per_second: f64::from(batches) / seconds,
        }))
    }
}

pub fn diverged(step: u64, found: &str) -> Error {
    let remedy = if step <= 1 { "check the weights and learning_rate" } else { "lower learning_rate" };
    Error::failed(
        "diverged",
        format!("step {step}: the run is no longer finite: {found}. This state was not saved; {remedy}"),
    )
}
