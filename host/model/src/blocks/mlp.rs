//! The feed-forward block of a layer: a SwiGLU MLP.

use std::ops::Range;

use fthost_backend::{Buf, Device, Result, chunk_ranges};

use super::linear::{KeptLow, Linear, LinearContext};
use super::norm::{NormSpec, RmsNorm};
use super::pass::Pass;
use super::residual::Residual;
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpSpec {
    /// The norm of the block's input.
    pub norm: NormSpec,
    pub intermediate_size: usize,
    pub bias: bool,
    pub names: MlpNames,
}

/// The names of the block's modules, relative to its layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpNames {
    /// The names of the gate and up projections, or the one name of their fused matrix.
    pub gate_up: &'static [&'static str],
    pub down: &'static str,
}

/// y = down(silu(gate(h)) · up(h)), where h = norm(x). It works on a chunk of tokens at a time.
pub(crate) struct Mlp {
    norm: RmsNorm,
    gate_up: Linear,   // [2 · intermediate, hidden]
    down_proj: Linear, // [hidden, intermediate]
}

/// What the backward would otherwise have to recompute.
#[derive(Clone, Copy)]
pub(crate) struct MlpActivations {
    /// gate(h) and up(h), side by side.
    gate_up: Buf, // [tokens, 2 · intermediate]
    gate_up_low: KeptLow,
    down_low: KeptLow,
}

impl MlpActivations {
    fn slice(self, rows: Range<usize>) -> Self {
        Self {
            gate_up: self.gate_up.slice(rows.clone()),
            gate_up_low: self.gate_up_low.slice(rows.clone()),
            down_low: self.down_low.slice(rows),
        }
    }

    fn gate_and_up(self) -> [Buf; 2] {
        self.gate_up.split_columns([self.gate_up.cols() / 2; 2])
    }
}

impl Mlp {
    pub fn load(loader: &mut Loader, spec: &MlpSpec, layer: &str, hidden_size: usize) -> fthost_types::Result<Self> {
        let MlpSpec { norm, intermediate_size, bias, names } = *spec;
        let widths = [intermediate_size; 2];
        Ok(Self {
            norm: norm.load_in(loader, layer, hidden_size)?,
            gate_up: Linear::load_projections(loader, layer, names.gate_up, hidden_size, &widths, bias)?,
            down_proj: Linear::load(loader, format!("{layer}.{}", names.down), [hidden_size, intermediate_size], bias)?,
        })
    }

    pub fn push_activations(
        &self,
        device: &mut Device,
        context: LinearContext,
        tokens: usize,
    ) -> Result<MlpActivations> {
        let down_low = self.down_proj.push_low(device, context, tokens)?;
        Ok(MlpActivations { down_low, ..self.push_gate_up(device, context, tokens)? })
    }

    /// Pushes the activations that [`Self::project`] fills.
    fn push_gate_up(&self, device: &mut Device, context: LinearContext, tokens: usize) -> Result<MlpActivations> {
        Ok(MlpActivations {
            gate_up: self.gate_up.push_output(device, tokens)?,
            gate_up_low: self.gate_up.push_low(device, context, tokens)?,
            down_low: KeptLow::NONE,
        })
    }

    fn project(&self, device: &mut Device, h: Buf, context: LinearContext, into: MlpActivations) -> Result {
        self.gate_up.forward(device, h, context, &[into.gate_up], into.gate_up_low)
    }

    /// Completes `x`, and writes `y`. It also fills `keep` for the backward, if that is given.
    pub fn forward(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Residual,
        y: Buf,
        keep: Option<MlpActivations>,
    ) -> Result {
        for rows in chunk_ranges(0..y.rows(), pass.mlp_chunk_tokens) {
            let x = x.slice(rows.clone());
            let y = y.slice(rows.clone());
            let context = pass.linear.slice(rows.clone());
            device.scope(|device| {
                let h = self.norm.forward_residual(device, x)?;
                let activations = match keep {
                    Some(keep) => keep.slice(rows),
                    None => self.push_gate_up(device, context, rows.len())?,
                };
                self.project(device, h, context, activations)?;
                let [gate, up] = activations.gate_and_up();
                let gated = device.push_like(gate)?;
                device.swiglu(gated, gate, up)?;
                self.down_proj.forward(device, gated, context, &[y], activations.down_low)
            })?;
        }
        Ok(())
    }

    /// Adds the block's share to `dx`. It overwrites `kept`, and recomputes the activations if there are none.
    pub fn backward(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Residual,
        dx: Buf,
        kept: Option<MlpActivations>,
    ) -> Result {
        for rows in chunk_ranges(0..dx.rows(), pass.mlp_chunk_tokens) {
            let x = x.slice(rows.clone());
            let dx = dx.slice(rows.clone());
            let context = pass.linear.slice(rows.clone());
            device.scope(|device| {
                let h = self.norm.forward_residual(device, x)?;
                let activations = match kept {
                    Some(kept) => kept.slice(rows),
                    None => {
                        let recomputed = self.push_gate_up(device, context, rows.len())?;
                        self.project(device, h, context, recomputed)?;
                        recomputed
                    }
                };
                device.scope(|device| {
                    let [gate, up] = activations.gate_and_up();
                    let d_gated = device.push_like(gate)?;
                    let down_grads = self.down_proj.input_grad(device, context, &[dx], Some(d_gated))?;
                    // This replaces gate and up with their gradients, and d_gated with silu(gate) · up.
                    device.swiglu_backward(gate, up, d_gated)?;
                    let gated = d_gated;
                    down_grads.accumulate(device, gated, activations.down_low)
                })?;
                let d_gate_up = activations.gate_up;

                let dh = device.push_like(h)?;
                self.gate_up.backward(device, h, context, &[d_gate_up], activations.gate_up_low, Some(dh))?;
                self.norm.backward_adding(device, x.buf, dh, dx)
            })?;
        }
        Ok(())
    }
}
