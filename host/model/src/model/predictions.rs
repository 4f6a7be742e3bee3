//! Passes that look at several ids for each scored token: the likeliest ones, or weighted targets.
//!
//! Those ids are on the device only for one chunk of tokens at a time, as the logits are. So they take next to none of
//! its memory, and the host waits for the device once for each chunk.

use std::ops::Range;

use fthost_backend::{Buf, DType, Device, MAX_IDS_PER_TOKEN, Result, SoftCrossEntropy, TopLogProbs};
use fthost_types::{SoftTargets, Strategy};

use super::Model;
use crate::batch::Inputs;
use crate::params::ParamBindings;

/// The k likeliest ids at each scored token, the likeliest first.
#[derive(Default)]
pub struct TopTokens {
    pub ids: Vec<u32>,       // [scored, k]
    pub log_probs: Vec<f32>, // [scored, k]
}

/// Waits for the device, and appends a buffer of u32 to `ids`.
fn read_ids(device: &mut Device, buf: Buf, ids: &mut Vec<u32>) -> Result {
    device.download(buf, &mut |piece| {
        ids.extend(piece.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes)));
        Ok(())
    })
}

impl Model {
    /// Works like [`Self::forward`], and also returns the `k` likeliest ids at each scored token.
    /// With a `k` of 0 or 1, it takes no more memory than that does.
    pub fn forward_top_k(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
        k: usize,
    ) -> Result<TopTokens> {
        let mut top = TopTokens::default();
        let on_logits = |device: &mut Device, logits: Buf, rows: Range<usize>| {
            if k > 0 {
                let ids = device.push([rows.len(), k], DType::U32)?;
                let log_probs = device.push([rows.len(), k], DType::F32)?;
                let temperature = inputs.temperature;
                let soft_cap = self.head.soft_cap;
                device.top_log_probs(&TopLogProbs { logits, ids, log_probs, temperature, soft_cap })?;
                read_ids(device, ids, &mut top.ids)?;
                top.log_probs.extend(device.read(log_probs)?);
            }
            self.head.score_labels(device, inputs, logits, rows)
        };
        self.forward_with_head(device, params, inputs, strategy, |device, x| {
            self.head.for_each_chunk(device, params, inputs, x, None, strategy.loss_chunk_tokens, on_logits)
        })?;
        Ok(top)
    }

    /// Returns the log-probability of each of `targets`, which has equally many for each scored token. If it `trains`,
    /// it also adds the gradient of `-Σ weights · log_probs` to every trained weight's. It reads no label of `inputs`.
    pub fn score_targets(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
        targets: &SoftTargets,
        trains: bool,
    ) -> Result<Vec<f32>> {
        let mut log_probs = Vec::new();
        let on_logits = |device: &mut Device, logits: Buf, rows: Range<usize>| {
            let k = targets.ids.len() / inputs.scored.rows();
            let entries = rows.start * k..rows.end * k;
            let op = SoftCrossEntropy {
                logits,
                targets: device.push_ids(&targets.ids[entries.clone()], k)?,
                weights: device.push([rows.len(), k], DType::F32)?,
                log_probs: device.push([rows.len(), k], DType::F32)?,
                temperature: inputs.temperature,
                soft_cap: self.head.soft_cap,
            };
            device.write(op.weights, &targets.weights[entries])?;
            device.soft_cross_entropy(&op)?;
            log_probs.extend(device.read(op.log_probs)?);
            Ok(())
        };
        let head = |device: &mut Device, x, dx| {
            self.head.for_each_chunk(device, params, inputs, x, dx, strategy.loss_chunk_tokens, on_logits)
        };
        if trains {
            self.forward_backward_with_head(device, params, inputs, strategy, |device, x, dx| {
                head(device, x, Some(dx))
            })?;
        } else {
            self.forward_with_head(device, params, inputs, strategy, |device, x| head(device, x, None))?;
        }
        Ok(log_probs)
    }

    /// Dry-runs this module's passes on `inputs`, with the most ids for each token. If it `trains`, it runs only the
    /// one that does. One chunk of logits takes as much memory as any other, so it scores only the first.
    pub fn dry_run_predictions(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        mut inputs: Inputs,
        strategy: &Strategy,
        trains: bool,
    ) -> Result {
        inputs.scored = inputs.scored.slice(0..strategy.loss_chunk_tokens.min(inputs.scored.rows()));
        if !trains {
            self.forward_top_k(device, params, &inputs, strategy, MAX_IDS_PER_TOKEN)?;
        }
        let entries = inputs.scored.rows() * MAX_IDS_PER_TOKEN;
        let targets = SoftTargets { ids: vec![0; entries], weights: vec![0.0; entries] };
        self.score_targets(device, params, &inputs, strategy, &targets, trains).map(drop)
    }
}
