//! The usual feed-forward block of a layer: a norm, and then a gated MLP.

use fthost_backend::{Buf, Device, Result, chunk_ranges};

use super::feed_forward::{FeedForward, FeedForwardBackward};
use super::mlp::{Mlp, MlpActivations, MlpSpec};
use super::norm::{NormSpec, RmsNorm};
use super::pass::Pass;
use super::residual::Residual;
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpBlockSpec {
    /// The norm of the block's input.
    pub norm: NormSpec,
    pub mlp: MlpSpec,
}

/// y = mlp(norm(x)). It works on a chunk of tokens at a time.
struct MlpBlock {
    norm: RmsNorm,
    mlp: Mlp,
}

struct MlpBlockBackward<'a> {
    block: &'a MlpBlock,
    kept: Option<MlpActivations>,
}

impl MlpBlockSpec {
    pub fn load(
        &self,
        loader: &mut Loader,
        layer: &str,
        hidden_size: usize,
    ) -> fthost_types::Result<Box<dyn FeedForward>> {
        let norm = self.norm.load_in(loader, layer, hidden_size)?;
        let mlp = Mlp::load(loader, &self.mlp, layer, hidden_size)?;
        Ok(Box::new(MlpBlock { norm, mlp }))
    }
}

impl MlpBlock {
    fn run(&self, device: &mut Device, pass: &Pass, x: Residual, y: Buf, keep: Option<MlpActivations>) -> Result {
        for rows in chunk_ranges(0..y.rows(), pass.mlp_chunk_tokens) {
            let context = pass.linear.slice(rows.clone());
            let keep = keep.map(|keep| keep.slice(rows.clone()));
            device.scope(|device| {
                let h = self.norm.bound(pass.linear.params).forward_residual(device, x.slice(rows.clone()))?;
                self.mlp.forward(device, h, context, y.slice(rows), keep)
            })?;
        }
        Ok(())
    }
}

impl FeedForward for MlpBlock {
    fn forward(&self, device: &mut Device, pass: &Pass, x: Residual, y: Buf) -> Result {
        self.run(device, pass, x, y, None)
    }

    fn forward_keeping(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Residual,
        y: Buf,
    ) -> Result<Box<dyn FeedForwardBackward + '_>> {
        let kept = Some(self.mlp.push_activations(device, pass.linear, y.rows())?);
        self.run(device, pass, x, y, kept)?;
        Ok(Box::new(MlpBlockBackward { block: self, kept }))
    }

    fn recomputing(&self) -> Box<dyn FeedForwardBackward + '_> {
        Box::new(MlpBlockBackward { block: self, kept: None })
    }
}

impl FeedForwardBackward for MlpBlockBackward<'_> {
    fn backward(self: Box<Self>, device: &mut Device, pass: &Pass, x: Residual, dx: Buf) -> Result {
        let MlpBlock { norm, mlp } = self.block;
        for rows in chunk_ranges(0..dx.rows(), pass.mlp_chunk_tokens) {
            let x = x.slice(rows.clone());
            let dx = dx.slice(rows.clone());
            let context = pass.linear.slice(rows.clone());
            let kept = self.kept.map(|kept| kept.slice(rows));
            device.scope(|device| {
                let h = norm.bound(pass.linear.params).forward_residual(device, x)?;
                let dh = mlp.backward(device, h, context, dx, kept)?;
                norm.bound(pass.linear.params).backward_adding(device, x.buf, dh, dx)
            })?;
        }
        Ok(())
    }
}
