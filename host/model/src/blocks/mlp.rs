//! A gated MLP, such as SwiGLU, without the norm before it.

use std::ops::Range;

use fthost_backend::{Activation, Buf, Device, Result};

use super::linear::{KeptLow, Linear, LinearContext};
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpSpec {
    pub activation: Activation,
    pub intermediate_size: usize,
    pub bias: bool,
    pub names: MlpNames,
}

/// The names of the MLP's modules, relative to its layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpNames {
    /// The names of the gate and up projections, or the one name of their fused matrix.
    pub gate_up: &'static [&'static str],
    pub down: &'static str,
}

/// y = down(activation(gate(h)) · up(h))
pub(crate) struct Mlp {
    activation: Activation,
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
    pub fn slice(self, rows: Range<usize>) -> Self {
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
        let MlpSpec { activation, intermediate_size, bias, names } = *spec;
        let widths = [intermediate_size; 2];
        Ok(Self {
            activation,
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

    /// Pushes a buffer for y.
    pub fn push_output(&self, device: &mut Device, tokens: usize) -> Result<Buf> {
        self.down_proj.push_output(device, tokens)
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

    /// Writes `y`. It also fills `keep` for the backward, if that is given. The caller frees what it pushes.
    pub fn forward(
        &self,
        device: &mut Device,
        h: Buf,
        context: LinearContext,
        y: Buf,
        keep: Option<MlpActivations>,
    ) -> Result {
        let activations = match keep {
            Some(keep) => keep,
            None => self.push_gate_up(device, context, h.rows())?,
        };
        self.project(device, h, context, activations)?;
        let [gate, up] = activations.gate_and_up();
        let gated = device.push_like(gate)?;
        device.glu(gated, gate, up, self.activation)?;
        self.down_proj.forward(device, gated, context, &[y], activations.down_low)
    }

    /// Pushes the gradient for `h`, and adds to the gradients of the trained weights. It overwrites `kept`, and
    /// recomputes the activations if there are none. The caller frees what it pushes.
    pub fn backward(
        &self,
        device: &mut Device,
        h: Buf,
        context: LinearContext,
        dy: Buf,
        kept: Option<MlpActivations>,
    ) -> Result<Buf> {
        let activations = match kept {
            Some(kept) => kept,
            None => {
                let recomputed = self.push_gate_up(device, context, h.rows())?;
                self.project(device, h, context, recomputed)?;
                recomputed
            }
        };
        device.scope(|device| {
            let [gate, up] = activations.gate_and_up();
            let d_gated = device.push_like(gate)?;
            let down_grads = self.down_proj.input_grad(device, context, &[dy], Some(d_gated))?;
            // This replaces gate and up with their gradients, and d_gated with the input of `down_proj`.
            device.glu_backward(gate, up, d_gated, self.activation)?;
            let gated = d_gated;
            down_grads.accumulate(device, gated, activations.down_low)
        })?;
        let d_gate_up = activations.gate_up;

        let dh = device.push_like(h)?;
        self.gate_up.backward(device, h, context, &[d_gate_up], activations.gate_up_low, Some(dh))?;
        Ok(dh)
    }
}
