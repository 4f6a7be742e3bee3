//! A shared expert: an MLP that every token passes through, beside its routed experts.

use fthost_backend::{Buf, DType, Device, Result};

use crate::blocks::linear::{KeptLow, Linear, LinearContext};
use crate::blocks::mlp::{Mlp, MlpActivations, MlpSpec};
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedExpertSpec {
    pub mlp: MlpSpec,
    /// The name of the module that gives each token's gate, relative to the layer.
    pub gate: &'static str,
}

/// y = sigmoid(gate(h)) · mlp(h), with one gate for each token.
pub(super) struct SharedExpert {
    mlp: Mlp,
    gate: Linear, // [1, hidden]
    hidden_size: usize,
    dtype: DType,
}

/// What the backward would otherwise have to recompute.
#[derive(Clone, Copy)]
pub(super) struct SharedActivations {
    mlp: MlpActivations,
    mlp_output: Buf, // [tokens, hidden]
    gate: Buf,       // [tokens, 1]
}

impl SharedExpert {
    pub fn load(
        loader: &mut Loader,
        spec: &SharedExpertSpec,
        layer: &str,
        hidden_size: usize,
    ) -> fthost_types::Result<Self> {
        let mlp = Mlp::load(loader, &spec.mlp, layer, hidden_size)?;
        let gate_name = format!("{layer}.{}", spec.gate);
        let gate =
            Linear::load_unquantized(loader, &gate_name, [1, hidden_size], false)?.taking_lora(loader, gate_name);
        Ok(Self { mlp, gate, hidden_size, dtype: loader.storage.activations })
    }

    pub fn push_activations(
        &self,
        device: &mut Device,
        context: LinearContext,
        tokens: usize,
    ) -> Result<SharedActivations> {
        Ok(SharedActivations {
            mlp: self.mlp.push_activations(device, context, tokens)?,
            mlp_output: device.push([tokens, self.hidden_size], self.dtype)?,
            gate: self.gate.push_output(device, tokens)?,
        })
    }

    /// Fills `keep`, or new activations if that is not given.
    fn project(
        &self,
        device: &mut Device,
        h: Buf,
        context: LinearContext,
        keep: Option<SharedActivations>,
    ) -> Result<SharedActivations> {
        let activations = match keep {
            Some(keep) => keep,
            None => self.push_activations(device, context, h.rows())?,
        };
        device.scope(|device| self.mlp.forward(device, h, context, activations.mlp_output, Some(activations.mlp)))?;
        self.gate.forward(device, h, context, &[activations.gate], KeptLow::NONE)?;
        Ok(activations)
    }

    /// Adds the expert's output to `y`. It also fills `keep` for the backward, if that is given.
    pub fn forward_adding(
        &self,
        device: &mut Device,
        h: Buf,
        context: LinearContext,
        y: Buf,
        keep: Option<SharedActivations>,
    ) -> Result {
        device.scope(|device| {
            let SharedActivations { mlp_output, gate, .. } = self.project(device, h, context, keep)?;
            device.gate_rows(y, mlp_output, gate, true)
        })
    }

    /// Adds the gradient for `h` to `dh`. It overwrites `kept`, and recomputes the activations if there are none.
    pub fn backward_adding(
        &self,
        device: &mut Device,
        h: Buf,
        context: LinearContext,
        dy: Buf,
        kept: Option<SharedActivations>,
        dh: Buf,
    ) -> Result {
        device.scope(|device| {
            let activations = match kept {
                Some(kept) => kept,
                None => self.project(device, h, context, None)?,
            };
            device.gate_rows_backward(activations.mlp_output, activations.gate, dy)?;
            let SharedActivations { mlp, mlp_output: d_mlp_output, gate: d_gate } = activations;

            let through_mlp = self.mlp.backward(device, h, context, d_mlp_output, Some(mlp))?;
            device.add(dh, through_mlp)?;
            let through_gate = device.push_like(h)?;
            self.gate.backward(device, h, context, &[d_gate], KeptLow::NONE, Some(through_gate))?;
            device.add(dh, through_gate)
        })
    }
}
