use crate::{
    AdamW, Attention, Backend, Buf, CachedAttention, Conv, DType, Device, Direction, Dropout, Error, Fill, Layout,
    MAX_HEAD_DIM, MAX_NORM_WIDTH, NcclUniqueId, OffloadSlot, Operand, Qkv, Result, RopeStyle, SampleTokens, Scan, Sink,
};

/// Stands in front of a backend whose kernels trust their arguments. It lets an operation through
/// only if its shapes agree, its buffers are in the arena, and nothing that it writes overlaps another.
/// A transfer that has not been settled counts as a part of it.
pub struct Checked<B> {
    inner: B,
    layout: Layout,
    in_transit: Vec<(Buf, Direction)>,
}

impl<B: Backend> Checked<B> {
    pub(crate) fn device(layout: Layout, inner: B) -> Device<Self> {
        Device::new(layout, Self { inner, layout, in_transit: Vec::new() })
    }

    /// For operations that take nothing quantized.
    fn pass(&mut self, name: &'static str, agree: bool, writes: &[Buf], reads: &[Buf]) -> Result<&mut B> {
        self.pass_any(name, agree && writes.iter().chain(reads).all(|buf| !buf.dtype.is_quantized()), writes, reads)
    }

    fn pass_any(&mut self, name: &'static str, agree: bool, writes: &[Buf], reads: &[Buf]) -> Result<&mut B> {
        let apart = |a: &Buf, b: &Buf| a.bytes().end <= b.bytes().start || b.bytes().end <= a.bytes().start;
        let alone = |(i, write): (usize, &Buf)| writes[..i].iter().chain(reads).all(|other| apart(write, other));
        let inside = writes.iter().chain(reads).all(|buf| buf.bytes().end <= self.layout.total());
        let undisturbed = self.in_transit.iter().all(|(moving, direction)| {
            writes
                .iter()
                .chain(if *direction == Direction::Prefetch { reads } else { &[] })
                .all(|buf| apart(buf, moving))
        });
        if agree && inside && undisturbed && writes.iter().enumerate().all(alone) {
            Ok(&mut self.inner)
        } else {
            Err(Error::Shape(name))
        }
    }
}

fn is_column(buf: Buf, rows: usize, dtype: DType) -> bool {
    buf.is([rows, 1], dtype)
}

fn alike(bufs: &[Buf]) -> bool {
    bufs.windows(2).all(|pair| pair[0].shape() == pair[1].shape())
}

fn norm_agrees(x: Buf, weight: Buf) -> bool {
    weight.rows > 0 && weight.cols == x.cols && x.cols <= MAX_NORM_WIDTH
}

fn attention_agrees(op: &Attention) -> bool {
    let Qkv { q, k, v } = op.heads;
    (1..=MAX_HEAD_DIM).contains(&op.head_dim)
        && alike(&[q, op.out])
        && alike(&[k, v])
        && k.cols.is_multiple_of(op.head_dim)
        && q.cols.is_multiple_of(k.cols)
        && op.lse.shape() == [q.rows, q.cols / op.head_dim]
        && [q.rows, k.rows] == [op.row_lens.iter().sum::<usize>(); 2]
        && is_column(op.positions, q.rows, DType::U32)
        && op.lse.dtype == DType::F32
        && [k.dtype, v.dtype, op.out.dtype] == [q.dtype; 3]
        && op.window != Some(0)
}

impl<B: Backend> Backend for Checked<B> {
    fn upload(&mut self, buf: Buf, fill: Fill) -> Result {
        self.pass_any("upload", true, &[buf], &[])?.upload(buf, fill)
    }

    fn download(&mut self, buf: Buf, sink: Sink) -> Result {
        self.pass_any("download", true, &[], &[buf])?.download(buf, sink)
    }

    fn transfer(&mut self, buf: Buf, slot: OffloadSlot, direction: Direction) -> Result {
        let agree = buf.bytes().len() == slot.len && slot.offset + slot.len <= self.layout.offload;
        self.pass_any("transfer", agree, &[buf], &[])?.transfer(buf, slot, direction)?;
        self.in_transit.push((buf, direction));
        Ok(())
    }

    fn wait_transfers(&mut self) -> Result {
        if !self.in_transit.is_empty() {
            self.inner.wait_transfers()?;
            self.in_transit.clear();
        }
        Ok(())
    }

    fn init_nccl(&mut self, unique_id: &NcclUniqueId, rank: usize, size: usize) -> Result {
        self.inner.init_nccl(unique_id, rank, size)
    }

    fn all_reduce(&mut self, buf: Buf) -> Result {
        self.pass("sum_across", buf.dtype == DType::F32, &[buf], &[])?.all_reduce(buf)
    }

    fn zero(&mut self, buf: Buf) -> Result {
        self.pass("zero", true, &[buf], &[])?.zero(buf)
    }

    fn copy(&mut self, out: Buf, x: Buf) -> Result {
        self.pass("copy", alike(&[out, x]), &[out], &[x])?.copy(out, x)
    }

    fn gather(&mut self, out: Buf, table: Buf, ids: Buf) -> Result {
        let agree = out.cols == table.cols && is_column(ids, out.rows, DType::U32);
        self.pass("gather", agree, &[out], &[table, ids])?.gather(out, table, ids)
    }

    fn scatter(&mut self, out: Buf, rows: Buf, ids: Buf) -> Result {
        let agree = out.cols == rows.cols && is_column(ids, rows.rows, DType::U32);
        self.pass("scatter", agree, &[out], &[rows, ids])?.scatter(out, rows, ids)
    }

    fn matmul(&mut self, out: Buf, scale: f32, terms: &[(Operand, Operand)], addends: &[Buf]) -> Result {
        let chains = |(a, b): &(Operand, Operand)| {
            let [m, k] = a.shape();
            let [inner, n] = b.shape();
            let types =
                matches!((a.buf.dtype, out.dtype), (DType::F32 | DType::Bf16, DType::F32) | (DType::Bf16, DType::Bf16));
            types && k > 0 && k == inner && [m, n] == out.shape()
        };
        let spreads = |addend: &Buf| {
            !addend.dtype.is_quantized() && addend.cols == out.cols && [1, out.rows].contains(&addend.rows)
        };
        let plain = |(_, b): &(Operand, Operand)| !b.buf.dtype.is_quantized();
        let flippable = terms.iter().all(plain) || terms.iter().all(|(a, _)| !a.transposed);
        let agree = flippable && !terms.is_empty() && terms.iter().all(chains) && addends.iter().all(spreads);
        let others = addends.iter().copied().filter(|addend| *addend != out);
        let reads: Vec<_> = terms.iter().flat_map(|(a, b)| [a.buf, b.buf]).chain(others).collect();
        self.pass_any("matmul", agree, &[out], &reads)?.matmul(out, scale, terms, addends)
    }

    fn rms_norm(&mut self, out: Buf, x: Buf, weight: Buf, eps: f32) -> Result {
        let agree = alike(&[out, x]) && norm_agrees(x, weight);
        self.pass("rms_norm", agree, &[out], &[x, weight])?.rms_norm(out, x, weight, eps)
    }

    fn rms_norm_backward(&mut self, dx: Buf, dy: Buf, x: Buf, weight: Buf, eps: f32, accumulate: bool) -> Result {
        let reads: &[Buf] = if dx == dy { &[x, weight] } else { &[dy, x, weight] };
        let agree = alike(&[dx, dy, x]) && norm_agrees(x, weight);
        self.pass("rms_norm_backward", agree, &[dx], reads)?.rms_norm_backward(dx, dy, x, weight, eps, accumulate)
    }

    fn rope_angles(&mut self, out: Buf, positions: Buf, frequencies: Buf) -> Result {
        let agree = is_column(positions, out.rows, DType::U32) && out.cols == 2 * frequencies.cols;
        self.pass("rope_angles", agree, &[out], &[positions, frequencies])?.rope_angles(out, positions, frequencies)
    }

    fn rope(&mut self, x: Buf, angles: Buf, rope_style: RopeStyle, inverse: bool) -> Result {
        let agree = x.rows == angles.rows
            && x.cols.is_multiple_of(rope_style.head_dim(angles))
            && angles.cols.is_multiple_of(2);
        self.pass("rope", agree, &[x], &[angles])?.rope(x, angles, rope_style, inverse)
    }

    fn attention(&mut self, op: &Attention) -> Result {
        let Qkv { q, k, v } = op.heads;
        self.pass("attention", attention_agrees(op), &[op.out, op.lse], &[q, k, v, op.positions])?.attention(op)
    }

    fn attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, scratch: Buf) -> Result {
        let Qkv { q, k, v } = op.heads;
        let of_gradients = Attention { heads: grads, out: d_out, lse: scratch, ..*op };
        let agree = attention_agrees(op)
            && attention_agrees(&of_gradients)
            && alike(&[q, grads.q])
            && alike(&[k, grads.k])
            && d_out.dtype == q.dtype;
        let writes = [grads.q, grads.k, grads.v, scratch];
        let reads = [q, k, v, op.out, op.lse, op.positions, d_out];
        self.pass("attention_backward", agree, &writes, &reads)?.attention_backward(op, d_out, grads, scratch)
    }

    fn conv(&mut self, op: &Conv, out: Buf) -> Result {
        self.pass("conv", op.is_valid(out), &[out], &op.inputs())?.conv(op, out)
    }

    fn conv_backward(&mut self, op: &Conv, d_out: Buf, dx: Buf) -> Result {
        self.pass("conv_backward", op.is_valid(d_out) && op.is_valid(dx), &[d_out, dx], &op.inputs())?
            .conv_backward(op, d_out, dx)
    }

    fn scan(&mut self, op: &Scan, out: Buf) -> Result {
        self.pass("scan", op.is_valid(out), &[out, op.scratch], &op.inputs())?.scan(op, out)
    }

    fn scan_backward(&mut self, op: &Scan, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        let agree = op.is_valid(d_out) && alike(&[op.xbc, d_xbc]) && alike(&[op.dt, d_dt]);
        self.pass("scan_backward", agree, &[d_xbc, d_dt, op.scratch], &[&op.inputs()[..], &[d_out]].concat())?
            .scan_backward(op, d_out, d_xbc, d_dt)
    }

    fn scan_cached(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result {
        let agree = op.shapes_are_valid(out)
            && runs.is([runs.rows, 3], DType::U32)
            && states.is([states.rows, op.shape.inner() * op.shape.state], DType::F32);
        self.pass("recur", agree, &[states, out], &[&op.inputs()[..], &[runs]].concat())?
            .scan_cached(op, runs, states, out)
    }

    fn attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result {
        self.pass("attend_cached", op.is_valid(out), &[out], &op.inputs())?.attend_cached(op, out)
    }

    fn sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result {
        self.pass("draw", op.is_valid(out), &[out], &[op.logits, op.uniforms])?.sample_tokens(op, out)
    }

    fn swiglu(&mut self, out: Buf, gate: Buf, up: Buf) -> Result {
        self.pass("swiglu", alike(&[out, gate, up]), &[out], &[gate, up])?.swiglu(out, gate, up)
    }

    fn swiglu_backward(&mut self, gate: Buf, up: Buf, d_out: Buf) -> Result {
        self.pass("swiglu_backward", alike(&[gate, up, d_out]), &[gate, up], &[d_out])?.swiglu_backward(gate, up, d_out)
    }

    fn dropout(&mut self, out: Buf, x: Buf, mask: Dropout, accumulate: bool) -> Result {
        let agree = alike(&[out, x]) && is_column(mask.seeds, x.rows, DType::U32);
        self.pass("dropout", agree, &[out], &[x, mask.seeds])?.dropout(out, x, mask, accumulate)
    }

    fn cross_entropy(&mut self, logits: Buf, targets: Buf, weights: Buf, log_probs: Buf, temperature: f32) -> Result {
        let agree = is_column(targets, logits.rows, DType::U32) && alike(&[targets, weights, log_probs]);
        self.pass("cross_entropy", agree, &[logits, log_probs], &[targets, weights])?.cross_entropy(
            logits,
            targets,
            weights,
            log_probs,
            temperature,
        )
    }

    fn add_dot(&mut self, total: Buf, a: Buf, b: Buf) -> Result {
        self.pass("add_dot", is_column(total, 1, DType::F32) && alike(&[a, b]), &[total], &[a, b])?.add_dot(total, a, b)
    }

    fn adamw(&mut self, op: &AdamW) -> Result {
        let bufs @ [values, grads, first, second] = [op.values, op.grads, op.first_moments, op.second_moments];
        let agree = alike(&bufs) && is_column(op.squared_norm, 1, DType::F32);
        self.pass("adamw", agree, &[values, first, second], &[grads, op.squared_norm])?.adamw(op)
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.inner.take_notices()
    }
}
