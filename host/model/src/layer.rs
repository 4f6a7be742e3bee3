//! One layer of a decoder, which keeps its state for the backward or computes it again.

use fthost_backend::{Buf, Device, Result};

use crate::ModelSpec;
use crate::blocks::{AttentionActivations, Mamba2Activations, Mamba2Mixer, Mlp, MlpActivations, Pass, SelfAttention};
use crate::families::Body;
use crate::loader::Loader;

pub(crate) enum Layer {
    Transformer(SelfAttention, Mlp),
    Mamba2(Mamba2Mixer),
}

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "a pass holds one for each layer")]
pub(crate) enum LayerActivations<'a> {
    /// With the residual stream between the two blocks.
    Transformer(AttentionActivations<'a>, Buf, Option<MlpActivations>),
    Mamba2(Mamba2Activations),
}

impl Layer {
    pub fn load(loader: &mut Loader, config: &ModelSpec, index: usize) -> fthost_types::Result<Self> {
        let trunk = &config.trunk;
        let name = &format!("{}.{index}", config.trunk.names.layers);
        Ok(match &config.body {
            Body::Transformer(body) => Self::Transformer(
                SelfAttention::load(loader, name, trunk, body, body.windows[index])?,
                Mlp::load(loader, name, trunk, body)?,
            ),
            Body::Mamba2(body) => Self::Mamba2(Mamba2Mixer::load(loader, name, trunk, body)?),
        })
    }

    /// Room for what sampling keeps of so many tokens, in so many sequences.
    pub fn push_cache(&self, device: &mut Device, tokens: usize, sequences: usize) -> Result<[Buf; 2]> {
        match self {
            Self::Transformer(attention, _) => attention.push_cache(device, tokens),
            Self::Mamba2(mixer) => mixer.push_cache(device, sequences),
        }
    }

    /// The width of its convolution, if it has one.
    pub fn taps(&self) -> usize {
        if let Self::Mamba2(mixer) = self { mixer.taps() } else { 0 }
    }

    /// Goes as far as the backward needs, and pushes the state. It has room for the MLP's if that is to be kept.
    fn begin<'a>(&self, device: &mut Device, pass: &Pass<'a>, x: Buf, keep_mlp: bool) -> Result<LayerActivations<'a>> {
        match self {
            Self::Transformer(attention, mlp) => {
                let middle = device.push_like(x)?;
                let attended = attention.forward(device, pass, x, middle)?;
                Ok(LayerActivations::Transformer(
                    attended,
                    middle,
                    keep_mlp.then(|| mlp.push_state(device, x)).transpose()?,
                ))
            }
            Self::Mamba2(mixer) => mixer.mix(device, pass, x).map(LayerActivations::Mamba2),
        }
    }

    /// Writes `y`. If `keep`, it leaves its state on the stack.
    pub fn forward<'a>(
        &self,
        device: &mut Device,
        pass: &Pass<'a>,
        x: Buf,
        y: Buf,
        keep: bool,
    ) -> Result<Option<LayerActivations<'a>>> {
        let run = |device: &mut Device| {
            let state = self.begin(device, pass, x, keep)?;
            match (self, state) {
                (Self::Transformer(_, mlp), LayerActivations::Transformer(_, middle, room)) => {
                    mlp.forward(device, pass, middle, y, room)
                }
                (Self::Mamba2(mixer), LayerActivations::Mamba2(state)) => mixer.finish(device, pass, x, y, state),
                _ => unreachable!("a layer has a state of its own kind"),
            }?;
            Ok(keep.then_some(state))
        };
        if keep { run(device) } else { device.scope(run) }
    }

    /// Adds the layer's share to `dx`, unless nothing below it needs that.
    pub fn backward(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Buf,
        dx: Buf,
        kept: Option<LayerActivations>,
        propagate: bool,
    ) -> Result {
        device.scope(|device| match (self, kept.map_or_else(|| self.begin(device, pass, x, false), Ok)?) {
            (Self::Transformer(attention, mlp), LayerActivations::Transformer(attended, middle, kept)) => {
                mlp.backward(device, pass, middle, dx, kept)?;
                attention.backward(device, pass, x, dx, attended, propagate)
            }
            (Self::Mamba2(mixer), LayerActivations::Mamba2(state)) => {
                mixer.backward(device, pass, x, dx, state, propagate)
            }
            _ => unreachable!("a layer has a state of its own kind"),
        })
    }
}
