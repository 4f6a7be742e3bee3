use fthost_backend::{Buf, Conv, DType, Device, Result, Scan};

use super::{Grad, Linear, Pass, Projections, RmsNorm, SlotMapping};
use crate::families::{Mamba2Spec, Trunk};
use crate::loader::Loader;

/// Mamba-2: y = x + out(gated_norm(silu(z) · scan(conv(xBC), dt))), where z, xBC, dt = in(norm(x)).
pub(crate) struct Mamba2Mixer {
    norm: RmsNorm,
    in_proj: Projections<3>,
    conv_weight: Buf, // [taps, channels]
    conv_bias: Buf,   // [1, channels]
    dt_bias: Buf,     // [1, heads]
    a_log: Buf,       // [1, heads]
    d: Buf,           // [1, heads]
    gated_norm: RmsNorm,
    out_proj: Linear, // [hidden, inner]
    config: Mamba2Spec,
}

/// What the backward needs from the forward.
#[derive(Clone, Copy)]
pub(crate) struct Mamba2Activations {
    /// z, xBC and dt.
    projected: [Buf; 3],
    convolved: Buf, // [tokens, channels]
    scanned: Buf,   // [tokens, inner]
}

impl Mamba2Mixer {
    pub fn load(loader: &mut Loader, layer: &str, trunk: &Trunk, config: &Mamba2Spec) -> fthost_types::Result<Self> {
        let hidden = trunk.hidden_size;
        let shape = config.shape;
        let name = |part: &str| format!("{layer}.mixer.{part}");
        let widths = [shape.inner(), shape.channels(), shape.heads];
        Ok(Self {
            norm: RmsNorm::load(loader, &format!("{layer}.norm"), hidden, trunk.norm_eps)?,
            in_proj: Projections::load(loader, layer, &["mixer.in_proj"], (widths, hidden), config.use_bias)?,
            conv_weight: loader.taps(&name("conv1d.weight"), shape.channels(), config.conv_kernel)?,
            conv_bias: match config.use_conv_bias {
                true => loader.vector(&name("conv1d.bias"), shape.channels())?,
                false => loader.constant(&vec![0.0; shape.channels()])?,
            },
            dt_bias: loader.vector(&name("dt_bias"), shape.heads)?,
            a_log: loader.vector(&name("A_log"), shape.heads)?,
            d: loader.vector(&name("D"), shape.heads)?,
            gated_norm: RmsNorm::load(loader, &name("norm"), shape.inner(), trunk.norm_eps)?.in_groups(shape.groups),
            // PEFT refuses LoRA on `out_proj`, and so could not load such an adapter.
            out_proj: Linear::load_without_lora(loader, name("out_proj"), [hidden, shape.inner()], config.use_bias)?,
            config: config.clone(),
        })
    }

    pub fn taps(&self) -> usize {
        self.conv_weight.rows()
    }

    /// The convolution's last inputs and the scan's state, both zero, for so many sequences.
    pub fn push_cache(&self, device: &mut Device, sequences: usize) -> Result<[Buf; 2]> {
        let inputs = self.in_proj.push_output(device, 1, sequences * self.taps())?;
        let shape = self.config.shape;
        device.zero(inputs)?;
        Ok([inputs, device.push_zeroed([sequences, shape.inner() * shape.state], DType::F32)?])
    }

    fn conv(&self, x: Buf, positions: Buf) -> Conv {
        Conv { x, weight: self.conv_weight, bias: self.conv_bias, positions }
    }

    /// Pushes its scratch, of which sampling needs none.
    fn scan(&self, device: &mut Device, pass: &Pass, state: Mamba2Activations) -> Result<Scan> {
        let Mamba2Spec { shape, time_step_limit, .. } = self.config;
        let scratch = pass.cache.map_or(shape.scratch(pass.positions.rows()), |_| [0, 1]);
        Ok(Scan {
            shape,
            xbc: state.convolved,
            dt: state.projected[2],
            dt_bias: self.dt_bias,
            a_log: self.a_log,
            d: self.d,
            positions: pass.positions,
            dt_limits: time_step_limit,
            scratch: device.push(scratch, DType::F32)?,
        })
    }

    /// Convolves and scans tokens that go on from a cache, and leaves them in it.
    fn go_on(
        &self,
        device: &mut Device,
        pass: &Pass,
        state: Mamba2Activations,
        cache: ([Buf; 2], &SlotMapping),
    ) -> Result {
        let ([inputs, states], slot_mapping) = cache;
        let xbc = state.projected[1];
        let gathered = |device: &mut Device, from: Buf, ids: Buf| {
            let rows = device.push([ids.rows(), from.cols()], from.dtype())?;
            device.gather(rows, from, ids).map(|()| rows)
        };
        let tails = gathered(device, xbc, slot_mapping.tails[0])?;
        device.scatter(inputs, tails, slot_mapping.tails[1])?;
        if let Some([slots, places, lasts]) = slot_mapping.windows {
            let windows = gathered(device, inputs, slots)?;
            let convolved = device.push_like(windows)?;
            device.conv(&self.conv(windows, places), convolved)?;
            device.gather(state.convolved, convolved, lasts)?;
        } else {
            device.conv(&self.conv(xbc, pass.positions), state.convolved)?;
        }
        self.scan(device, pass, state)
            .and_then(|op| device.scan_cached(&op, slot_mapping.runs, states, state.scanned))?;
        slot_mapping
            .copies
            .iter()
            .try_for_each(|[from, to]| device.copy(states.slice(*to..to + 1), states.slice(*from..from + 1)))
    }

    /// Pushes the state.
    pub fn mix(&self, device: &mut Device, pass: &Pass, x: Buf) -> Result<Mamba2Activations> {
        let projected @ [z, xbc, _] = self.in_proj.push_outputs(device, x.rows())?;
        let state = Mamba2Activations { projected, convolved: device.push_like(xbc)?, scanned: device.push_like(z)? };
        device.scope(|device| {
            let h = self.norm.forward(device, x)?;
            self.in_proj.forward(device, h, pass.linear, projected)
        })?;
        device.scope(|device| match pass.cache {
            Some(cache) => self.go_on(device, pass, state, cache),
            None => {
                device.conv(&self.conv(xbc, pass.positions), state.convolved)?;
                self.scan(device, pass, state).and_then(|op| device.scan(&op, state.scanned))
            }
        })?;
        Ok(state)
    }

    /// Pushes silu(z) · scanned, and its norm.
    fn gate(&self, device: &mut Device, state: Mamba2Activations) -> Result<[Buf; 2]> {
        let gated = device.push_like(state.scanned)?;
        device.swiglu(gated, state.projected[0], state.scanned)?;
        Ok([gated, self.gated_norm.forward(device, gated)?])
    }

    /// Writes `y`.
    pub fn finish(&self, device: &mut Device, pass: &Pass, x: Buf, y: Buf, state: Mamba2Activations) -> Result {
        device.scope(|device| {
            let [_, normed] = self.gate(device, state)?;
            self.out_proj.forward(device, normed, pass.linear, &[y], Some(x))
        })
    }

    /// Uses up `state`. It leaves `dx` as it is unless `propagate`.
    pub fn backward(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Buf,
        dx: Buf,
        state: Mamba2Activations,
        propagate: bool,
    ) -> Result {
        let Mamba2Activations { projected: [z, xbc, dt], convolved, scanned } = state;
        device.scope(|device| {
            let [gated, normed] = self.gate(device, state)?;
            let grad = device.push_like(scanned)?;
            self.out_proj.backward(device, normed, pass.linear, &[dx], Grad::WriteTo(grad))?;
            self.gated_norm.backward_in_place(device, gated, grad)?;
            device.swiglu_backward(z, scanned, grad)
        })?;

        let dz = z;
        let d_scanned = scanned;
        let d_xbc = convolved;
        device.scope(|device| {
            let d_dt = device.push_like(dt)?;
            device.scope(|device| {
                let d_convolved = device.push_like(convolved)?;
                let op = self.scan(device, pass, state)?;
                device.scan_backward(&op, d_scanned, d_convolved, d_dt)?;
                device.conv_backward(&self.conv(xbc, pass.positions), d_convolved, d_xbc)
            })?;
            let h = self.norm.forward(device, x)?;
            let dh = propagate.then(|| device.push_like(h)).transpose()?;
            self.in_proj.backward(device, h, pass.linear, [dz, d_xbc, d_dt], dh)?;
            dh.map_or(Ok(()), |dh| self.norm.backward_adding(device, x, dh, dx))
        })
    }
}
