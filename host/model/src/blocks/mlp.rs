//! The feed-forward block of a layer: a SwiGLU MLP.

use std::ops::Range;

use fthost_backend::{Buf, Device, Result, chunk_ranges};

use super::linear::{InputGrad, Linear, LinearContext};
use super::norm::{NormSpec, RmsNorm};
use super::pass::Pass;
use super::projections::Projections;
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

/// y = x + down(silu(gate(h)) · up(h)), where h = norm(x). It works on a chunk of tokens at a time.
pub(crate) struct Mlp {
    norm: RmsNorm,
    gate_up: Projections<2>, // [intermediate, hidden] each
    down_proj: Linear,       // [hidden, intermediate]
}

/// gate(h) and up(h), which the backward would otherwise have to recompute.
#[derive(Clone, Copy)]
pub(crate) struct MlpActivations {
    gate: Buf, // [tokens, intermediate]
    up: Buf,   // [tokens, intermediate]
}

impl MlpActivations {
    fn slice(self, rows: Range<usize>) -> Self {
        Self { gate: self.gate.slice(rows.clone()), up: self.up.slice(rows) }
    }

    /// Pushes silu(gate) · up.
    fn push_swiglu(self, device: &mut Device) -> Result<Buf> {
        let gated = device.push_like(self.gate)?;
        device.swiglu(gated, self.gate, self.up)?;
        Ok(gated)
    }
}

impl Mlp {
    pub fn load(loader: &mut Loader, spec: &MlpSpec, layer: &str, hidden_size: usize) -> fthost_types::Result<Self> {
        let MlpSpec { norm, intermediate_size, bias, names } = *spec;
        Ok(Self {
            norm: norm.load_in(loader, layer, hidden_size)?,
            gate_up: Projections::load(loader, layer, names.gate_up, hidden_size, [intermediate_size; 2], bias)?,
            down_proj: Linear::load(loader, format!("{layer}.{}", names.down), [hidden_size, intermediate_size], bias)?,
        })
    }

    pub fn push_activations(&self, device: &mut Device, tokens: usize) -> Result<MlpActivations> {
        let [gate, up] = self.gate_up.push_outputs(device, tokens)?;
        Ok(MlpActivations { gate, up })
    }

    fn project(&self, device: &mut Device, h: Buf, context: LinearContext, into: MlpActivations) -> Result {
        self.gate_up.forward(device, h, context, [into.gate, into.up])
    }

    /// Writes `y`. It also fills `keep` for the backward, if that is given.
    pub fn forward(&self, device: &mut Device, pass: &Pass, x: Buf, y: Buf, keep: Option<MlpActivations>) -> Result {
        for rows in chunk_ranges(0..x.rows(), pass.mlp_chunk_tokens) {
            let x = x.slice(rows.clone());
            let y = y.slice(rows.clone());
            let context = pass.linear.slice(rows.clone());
            device.scope(|device| {
                let h = self.norm.forward(device, x)?;
                let activations = match keep {
                    Some(keep) => keep.slice(rows),
                    None => self.push_activations(device, rows.len())?,
                };
                self.project(device, h, context, activations)?;
                let gated = activations.push_swiglu(device)?;
                self.down_proj.forward(device, gated, context, &[y], Some(x))
            })?;
        }
        Ok(())
    }

    /// Adds the block's share to `dx`. It overwrites `kept`, and recomputes the activations if there are none.
    pub fn backward(&self, device: &mut Device, pass: &Pass, x: Buf, dx: Buf, kept: Option<MlpActivations>) -> Result {
        for rows in chunk_ranges(0..x.rows(), pass.mlp_chunk_tokens) {
            let x = x.slice(rows.clone());
            let dx = dx.slice(rows.clone());
            let context = pass.linear.slice(rows.clone());
            device.scope(|device| {
                let h = self.norm.forward(device, x)?;
                let activations = match kept {
                    Some(kept) => kept.slice(rows),
                    None => {
                        let recomputed = self.push_activations(device, rows.len())?;
                        self.project(device, h, context, recomputed)?;
                        recomputed
                    }
                };
                let gated = activations.push_swiglu(device)?;
                let d_gated = device.push_like(gated)?;
                self.down_proj.backward(device, gated, context, &[dx], InputGrad::WriteTo(d_gated))?;
                // This replaces gate and up with their gradients.
                device.swiglu_backward(activations.gate, activations.up, d_gated)?;
                let MlpActivations { gate: d_gate, up: d_up } = activations;

                let dh = device.push_like(h)?;
                self.gate_up.backward(device, h, context, [d_gate, d_up], Some(dh))?;
                self.norm.backward_adding(device, x, dh, dx)
            })?;
        }
        Ok(())
    }
}
