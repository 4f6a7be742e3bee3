//! Feeds a worker's share of the rows to its model, in micro-batches that stay inside the plan.

use std::time::Instant;

use fthost_backend::Device;
use fthost_data::{Datasets, Row, TokenFile, deal};
use fthost_model::{Batch, Inputs, device_error};
use fthost_protocol::EvalEntry;
use fthost_types::pack;
use fthost_types::{AdamWConfig, Error, Reason, Result};

use crate::orders::Order;
use crate::run::Run;
use crate::{StepResult, TrainState};

/// The rows that are dealt into micro-batches together during evaluation.
const EVALUATED_TOGETHER: u64 = 1024;

/// Every worker of a run makes the same calls, the others on the leader's orders.
pub struct DataLoader<'a> {
    run: &'a Run<'a>,
    data: &'a Datasets,
    /// What is left of this epoch.
    order: Option<fthost_data::EpochOrder>,
}

impl<'a> DataLoader<'a> {
    pub fn new(run: &'a Run<'a>, data: &'a Datasets) -> Self {
        Self { run, data, order: None }
    }

    fn announce(&self, order: Order) -> Result<()> {
        if self.run.team.leads() { self.run.order(order) } else { Ok(()) }
    }

    /// Runs `pass` on each micro-batch of this worker's share of `rows`, for as long as it returns true.
    fn each_batch(
        &self,
        device: &mut Device,
        (dataset, rows): (&TokenFile, &[Row]),
        step: u64,
        mut pass: impl FnMut(&mut Device, &Inputs) -> fthost_backend::Result<bool>,
    ) -> Result<bool> {
        let Run { settings, team, candidate, .. } = self.run;
        let weight = 1.0 / rows.iter().map(|row| row.labels).sum::<usize>() as f32;
        let apart = settings.data.packing.is_some_and(|packing| packing.neat);
        let own = deal(rows.iter().map(|row| row.tokens), team.rank_info).into_iter().map(Option::unwrap_or_default);
        for members in pack(own, candidate.strategy.micro_batch_tokens) {
            let mut batch = Batch::default();
            for index in members {
                let example = dataset.read(rows[index])?;
                batch.push_row(&example.ids, &example.labels, weight, [settings.train.seed, step, index as u64]);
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

    fn rows_after(&mut self, done: u64) -> Result<Vec<Row>> {
        let train = &self.run.settings.train;
        let dataset = &self.data.train;
        let epoch = done / dataset.rows();
        let done = done % dataset.rows();
        let mut order = match self.order.take().filter(|_| done > 0) {
            Some(order) => order,
            None => {
                let mut order =
                    fthost_data::EpochOrder::new(dataset.rows(), train.shuffle_seed.map(|seed| seed + epoch))?;
                order.by_ref().take(done as usize).try_for_each(|index| index.map(drop))?;
                order
            }
        };
        let rows = order.by_ref().take(train.rows_per_step() as usize).map(|index| dataset.row(index?)).collect();
        self.order = Some(order);
        rows
    }

    /// Takes the step that follows so many `steps` and `rows`, down the gradient of the mean loss over all its labels.
    pub fn step(
        &mut self,
        device: &mut Device,
        learner: &mut TrainState,
        [steps, rows]: [u64; 2],
        update: AdamWConfig,
    ) -> Result<(Vec<Row>, StepResult)> {
        self.announce(Order::Step { steps, rows, update })?;
        let rows = self.rows_after(rows)?;
        let strategy = &self.run.candidate.strategy;
        let pass = |device: &mut Device, inputs: &Inputs| learner.accumulate(device, inputs, strategy).map(|()| true);
        self.each_batch(device, (&self.data.train, &rows), steps, pass)?;
        self.run.team.all_reduce_grads(device, learner)?;
        Ok((rows, learner.update(device, update).map_err(device_error)?))
    }

    /// The sum of the losses of this worker's share, and its count of micro-batches.
    fn score(&self, device: &mut Device, learner: &TrainState, step: u64) -> Result<Option<(f64, u32)>> {
        let dataset = &self.data.eval;
        let mut total = 0.0;
        let mut batches = 0;
        for first in (0..dataset.rows()).step_by(EVALUATED_TOGETHER as usize) {
            let indices = first..dataset.rows().min(first + EVALUATED_TOGETHER);
            let rows = indices.map(|index| dataset.row(index)).collect::<Result<Vec<_>>>()?;
            let pass = |device: &mut Device, inputs: &Inputs| {
                if self.run.link.stop_requested() {
                    return Ok(false);
                }
                learner.decoder.forward(device, inputs, &self.run.candidate.strategy)?;
                total -= device.read(inputs.log_probs)?.into_iter().map(f64::from).sum::<f64>();
                batches += 1;
                Ok(true)
            };
            if !self.each_batch(device, (dataset, &rows), step, pass)? {
                return Ok(None);
            }
        }
        Ok(Some((total, batches)))
    }

    /// None if the run was asked to stop meanwhile.
    pub fn evaluate(
        &self,
        device: &mut Device,
        learner: &TrainState,
        step: u64,
        epoch: f64,
    ) -> Result<Option<EvalEntry>> {
        self.announce(Order::Evaluate { step, epoch })?;
        let dataset = &self.data.eval;
        let started = Instant::now();
        let own = self.score(device, learner, step)?.map(|(total, batches)| (total.to_bits(), batches));
        let Some(shares) = self.run.team.gather(own)?.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
        let total: f64 = shares.iter().map(|(bits, _)| f64::from_bits(*bits)).sum();
        let batches: u32 = shares.iter().map(|(_, batches)| batches).sum();
        let eval_loss = total / dataset.totals.trained as f64;
        let seconds = started.elapsed().as_secs_f64();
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
        Reason::Diverged,
        format!("step {step}: the run is no longer finite: {found}. This state was not saved; {remedy}"),
    )
}
