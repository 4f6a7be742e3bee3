use std::ops::Range;

use fthost_backend::{Buf, Device, Result, chunk_ranges};

use super::{Grad, Linear, LinearContext, Pass, Projections, RmsNorm};
use crate::families::{TransformerConfig, Trunk};
use crate::loader::Loader;

/// y = x + down(silu(gate(h)) · up(h)), where h = norm(x). It works on a chunk of tokens at a time.
pub(crate) struct Mlp {
    post_attention_layernorm: RmsNorm,
    gate_up: Projections<2>, // [intermediate, hidden] each
    down_proj: Linear,       // [hidden, intermediate]
}

/// gate(h) and up(h), which the backward would otherwise have to compute again.
#[derive(Clone, Copy)]
pub(crate) struct MlpActivations([Buf; 2]);

impl MlpActivations {
    fn slice(self, rows: Range<usize>) -> Self {
        Self(self.0.map(|buf| buf.slice(rows.clone())))
    }

    fn activate(self, device: &mut Device) -> Result<Buf> {
        let Self([gate, up]) = self;
        let active = device.push_like(gate)?;
        device.swiglu(active, gate, up)?;
        Ok(active)
    }
}

impl Mlp {
    pub fn load(
        loader: &mut Loader,
        layer: &str,
        trunk: &Trunk,
        config: &TransformerConfig,
    ) -> fthost_types::Result<Self> {
        let hidden = trunk.hidden_size;
        let wide = config.intermediate_size;
        let names = config.names;
        let norm = format!("{layer}.post_attention_layernorm");
        Ok(Self {
            post_attention_layernorm: RmsNorm::load(loader, &norm, hidden, trunk.norm_eps)?,
            gate_up: Projections::load(loader, layer, names.gate_up, ([wide; 2], hidden), config.mlp_bias)?,
            down_proj: Linear::load(loader, format!("{layer}.{}", names.down), [hidden, wide], config.mlp_bias)?,
        })
    }

    pub fn push_state(&self, device: &mut Device, x: Buf) -> Result<MlpActivations> {
        self.gate_up.push_outputs(device, x.rows()).map(MlpActivations)
    }

    /// Computes the state of `h`, in `room` if there is one.
    fn project(
        &self,
        device: &mut Device,
        h: Buf,
        context: LinearContext,
        room: Option<MlpActivations>,
    ) -> Result<MlpActivations> {
        let state = room.map_or_else(|| self.push_state(device, h), Ok)?;
        self.gate_up.forward(device, h, context, state.0)?;
        Ok(state)
    }

    /// Fills `keep`, if there is one, for the backward.
    pub fn forward(&self, device: &mut Device, pass: &Pass, x: Buf, y: Buf, keep: Option<MlpActivations>) -> Result {
        chunk_ranges(0..x.rows(), pass.mlp_chunk).try_for_each(|rows| {
            let [x, y] = [x, y].map(|buf| buf.slice(rows.clone()));
            let context = pass.linear.slice(rows.clone());
            device.scope(|device| {
                let h = self.post_attention_layernorm.forward(device, x)?;
                let active = self.project(device, h, context, keep.map(|all| all.slice(rows)))?.activate(device)?;
                self.down_proj.forward(device, active, context, &[y], Some(x))
            })
        })
    }

    /// Uses up `kept`.
    pub fn backward(&self, device: &mut Device, pass: &Pass, x: Buf, dx: Buf, kept: Option<MlpActivations>) -> Result {
        chunk_ranges(0..x.rows(), pass.mlp_chunk).try_for_each(|rows| {
            let [x, dx] = [x, dx].map(|buf| buf.slice(rows.clone()));
            let context = pass.linear.slice(rows.clone());
            device.scope(|device| {
                let h = self.post_attention_layernorm.forward(device, x)?;
                let state @ MlpActivations([gate, up]) =
                    kept.map_or_else(|| self.project(device, h, context, None), |all| Ok(all.slice(rows)))?;
                let active = state.activate(device)?;
                let d_active = device.push_like(gate)?;
                self.down_proj.backward(device, active, context, &[dx], Grad::WriteTo(d_active))?;
                device.swiglu_backward(gate, up, d_active)?;

                let d_gate = gate;
                let d_up = up;
                let dh = device.push_like(h)?;
                self.gate_up.backward(device, h, context, [d_gate, d_up], Some(dh))?;
                self.post_attention_layernorm.backward_adding(device, x, dh, dx)
            })
        })
    }
}
