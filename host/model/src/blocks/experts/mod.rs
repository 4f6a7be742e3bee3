//! A feed-forward block that is a mixture of experts: a norm, routed experts, and optionally a shared expert.

mod projection;
mod routed;
mod shared;

use fthost_backend::{Buf, Device, Result, chunk_ranges};

pub(crate) use self::routed::{RoutedActivations, RoutedExperts, RoutedExpertsSpec, RoutedInputs, RouterSpec};
pub(crate) use self::shared::SharedExpertSpec;
use self::shared::{SharedActivations, SharedExpert};
use super::feed_forward::{FeedForward, FeedForwardBackward};
use super::norm::{NormSpec, RmsNorm};
use super::pass::Pass;
use super::residual::Residual;
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertsSpec {
    /// The norm of the block's input.
    pub norm: NormSpec,
    pub routed: RoutedExpertsSpec,
    pub shared: Option<SharedExpertSpec>,
}

/// y = routed(h) + shared(h), where h = norm(x). It works on a chunk of tokens at a time.
struct ExpertsBlock {
    norm: RmsNorm,
    routed: RoutedExperts,
    shared: Option<SharedExpert>,
}

/// What the forward of one chunk keeps. Each chunk sorts its own tokens, so each has buffers of its own.
#[derive(Clone, Copy, Default)]
struct ChunkActivations {
    routed: Option<RoutedActivations>,
    shared: Option<SharedActivations>,
}

struct ExpertsBackward<'a> {
    block: &'a ExpertsBlock,
    /// The list is empty if the forward kept nothing.
    kept: Vec<ChunkActivations>,
}

impl ExpertsSpec {
    pub fn load(
        &self,
        loader: &mut Loader,
        layer: &str,
        hidden_size: usize,
    ) -> fthost_types::Result<Box<dyn FeedForward>> {
        let norm = self.norm.load_in(loader, layer, hidden_size)?;
        let routed = RoutedExperts::load(loader, &self.routed, layer, hidden_size)?;
        let shared = self.shared.map(|spec| SharedExpert::load(loader, &spec, layer, hidden_size)).transpose()?;
        Ok(Box::new(ExpertsBlock { norm, routed, shared }))
    }
}

impl ExpertsBlock {
    /// Fills the activations in `keep`, which is empty or has an entry for each chunk.
    fn run(&self, device: &mut Device, pass: &Pass, x: Residual, y: Buf, keep: &[ChunkActivations]) -> Result {
        for (chunk, rows) in chunk_ranges(0..y.rows(), pass.mlp_chunk_tokens).enumerate() {
            let x = x.slice(rows.clone());
            let y = y.slice(rows.clone());
            let context = pass.linear.slice(rows);
            let keep = keep.get(chunk).copied().unwrap_or_default();
            device.scope(|device| {
                let h = self.norm.bound(pass.linear.params).forward_residual(device, x)?;
                self.routed.forward(device, RoutedInputs { router: h, experts: h }, context, y, keep.routed)?;
                match &self.shared {
                    Some(shared) => shared.forward_adding(device, h, context, y, keep.shared),
                    None => Ok(()),
                }
            })?;
        }
        Ok(())
    }
}

impl FeedForward for ExpertsBlock {
    fn forward(&self, device: &mut Device, pass: &Pass, x: Residual, y: Buf) -> Result {
        self.run(device, pass, x, y, &[])
    }

    fn forward_keeping(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Residual,
        y: Buf,
    ) -> Result<Box<dyn FeedForwardBackward + '_>> {
        let mut kept = Vec::new();
        for rows in chunk_ranges(0..y.rows(), pass.mlp_chunk_tokens) {
            let routed = self.routed.push_activations(device, rows.len())?;
            let shared = self.shared.as_ref().map(|shared| shared.push_activations(device, pass.linear, rows.len()));
            kept.push(ChunkActivations { routed: Some(routed), shared: shared.transpose()? });
        }
        self.run(device, pass, x, y, &kept)?;
        Ok(Box::new(ExpertsBackward { block: self, kept }))
    }

    fn recomputing(&self) -> Box<dyn FeedForwardBackward + '_> {
        Box::new(ExpertsBackward { block: self, kept: Vec::new() })
    }
}

impl FeedForwardBackward for ExpertsBackward<'_> {
    fn backward(self: Box<Self>, device: &mut Device, pass: &Pass, x: Residual, dx: Buf) -> Result {
        let ExpertsBlock { norm, routed, shared } = self.block;
        for (chunk, rows) in chunk_ranges(0..dx.rows(), pass.mlp_chunk_tokens).enumerate() {
            let x = x.slice(rows.clone());
            let dx = dx.slice(rows.clone());
            let context = pass.linear.slice(rows);
            let kept = self.kept.get(chunk).copied().unwrap_or_default();
            device.scope(|device| {
                let h = norm.bound(pass.linear.params).forward_residual(device, x)?;
                let grads =
                    routed.backward(device, RoutedInputs { router: h, experts: h }, context, dx, kept.routed)?;
                let dh = grads.experts;
                device.add(dh, grads.router)?;
                if let Some(shared) = shared {
                    shared.backward_adding(device, h, context, dx, kept.shared, dh)?;
                }
                norm.bound(pass.linear.params).backward_adding(device, x.buf, dh, dx)
            })?;
        }
        Ok(())
    }
}
