//! Rotary position embeddings (RoPE), fused with the RMSNorm of each head of the queries and the keys, and with
//! the scale of the queries.

use super::pool::ThreadPool;
use super::rowwise::{normalize, normalize_backward};
use super::scratch::take_scratch;
use super::view::{Inputs, View, ViewMut};
use crate::{QkNormRope, RopeAngles, RopeStyle};

pub fn angles(mut pool: ThreadPool, inputs: &Inputs, op: &RopeAngles, out: ViewMut) {
    let positions = inputs.view(op.positions);
    let frequencies = inputs.view(op.frequencies);
    let table_of_token = op.table_of_token.map(|tables| inputs.view(tables));
    pool.run_rows([out], |rows, [mut out], scratch| {
        let values = &mut scratch[..out.cols()];
        for (band_row, row) in rows.enumerate() {
            let table = table_of_token.map_or(0, |tables| tables.id(row) as usize);
            let (cos, sin) = values.split_at_mut(frequencies.cols());
            for (i, (cos, sin)) in cos.iter_mut().zip(sin).enumerate() {
                (*sin, *cos) = (positions.id(row) as f32 * frequencies.get(table, i)).sin_cos();
                *cos *= op.magnitude;
                *sin *= op.magnitude;
            }
            out.store(band_row, 0, values);
        }
    });
}

/// Rotates each pair of `head` by its angle times `sign`.
#[inline(always)]
fn rotate(head: &mut [f32], cos_sin: &[f32], style: RopeStyle, sign: f32) {
    let (cos, sin) = cos_sin.split_at(cos_sin.len() / 2);
    let rotate_pair = |((a, b), (cos, sin)): ((&mut f32, &mut f32), (&f32, &f32))| {
        (*a, *b) = (*a * cos - *b * (sign * sin), *b * cos + *a * (sign * sin));
    };
    if style == RopeStyle::RotateHalf {
        let (first, second) = head.split_at_mut(cos.len());
        first.iter_mut().zip(second).zip(cos.iter().zip(sin)).for_each(rotate_pair);
    } else {
        let pairs = head.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b));
        pairs.zip(cos.iter().zip(sin)).for_each(rotate_pair);
    }
}

/// One task's f32 copies of the norms' weights and of the current token's angles.
struct Constants<'a> {
    op: &'a QkNormRope,
    angles: Option<View<'a>>,
    q_weight: &'a mut [f32],
    k_weight: &'a mut [f32],
    cos_sin: &'a mut [f32],
    scale_positions: Option<View<'a>>,
    /// The factor of the current token's queries, if they are scaled.
    query_factor: Option<f32>,
}

impl<'a> Constants<'a> {
    #[inline(always)]
    fn new(op: &'a QkNormRope, views: &Views<'a>, mut scratch: &'a mut [f32]) -> Self {
        let [q_weight, k_weight] = take_scratch(&mut scratch, op.head_dim);
        let [cos_sin] = take_scratch(&mut scratch, views.angles.map_or(0, |angles| angles.cols()));
        if let Some([q, k]) = views.weights {
            q.load(0, 0, q_weight);
            k.load(0, 0, k_weight);
        }
        let Views { angles, scale_positions, .. } = *views;
        Self { op, angles, q_weight, k_weight, cos_sin, scale_positions, query_factor: None }
    }

    #[inline(always)]
    fn start_token(&mut self, token: usize) {
        if let Some(angles) = self.angles {
            angles.load(token, 0, self.cos_sin);
        }
        if let (Some(scale), Some(positions)) = (self.op.query_scale, self.scale_positions) {
            let whole_periods = positions.id(token) / scale.period;
            self.query_factor = Some(1.0 + scale.beta * (1.0 + whole_periods as f32).ln());
        }
    }

    #[inline(always)]
    fn scale(&self, head: usize, values: &mut [f32]) {
        if let Some(factor) = self.query_factor
            && head < self.op.query_heads
        {
            values.iter_mut().for_each(|value| *value *= factor);
        }
    }

    /// Returns the weight and the epsilon of the norm of this head, if there are norms.
    #[inline(always)]
    fn norm(&self, head: usize) -> Option<(&[f32], f32)> {
        let norms = self.op.norms.as_ref()?;
        Some(if head < self.op.query_heads { (self.q_weight, norms.q.eps) } else { (self.k_weight, norms.k.eps) })
    }

    #[inline(always)]
    fn rotate(&self, values: &mut [f32], sign: f32) {
        if let Some(rotation) = &self.op.rotation {
            rotate(values, self.cos_sin, rotation.style, sign);
        }
    }
}

/// The operation's constants in the arena.
struct Views<'a> {
    /// The weights of the queries' norm and of the keys' norm.
    weights: Option<[View<'a>; 2]>,
    angles: Option<View<'a>>,
    scale_positions: Option<View<'a>>,
}

impl<'a> Views<'a> {
    fn new(inputs: &Inputs<'a>, op: &QkNormRope) -> Self {
        Self {
            weights: op.norms.map(|norms| [inputs.view(norms.q.weight), inputs.view(norms.k.weight)]),
            angles: op.rotation.map(|rotation| inputs.view(rotation.angles)),
            scale_positions: op.query_scale.map(|scale| inputs.view(scale.positions)),
        }
    }
}

/// Writes scale(rope(norm(head))) to `out`. If `in_place`, `out` is `op.qk`.
pub fn forward(mut pool: ThreadPool, inputs: &Inputs, op: &QkNormRope, out: ViewMut, in_place: bool) {
    let views = Views::new(inputs, op);
    let qk = (!in_place).then(|| inputs.view(op.qk));
    pool.run_rows(
        [out],
        #[inline(always)]
        |rows, [mut out], mut scratch| {
            let [values] = take_scratch(&mut scratch, op.head_dim);
            let mut constants = Constants::new(op, &views, scratch);
            for (band_row, token) in rows.enumerate() {
                constants.start_token(token);
                for (head, col) in (0..out.cols()).step_by(op.head_dim).enumerate() {
                    match qk {
                        Some(qk) => qk.load(token, col, values),
                        None => out.view().load(band_row, col, values),
                    }
                    if let Some((weight, eps)) = constants.norm(head) {
                        normalize(values, weight, eps);
                    }
                    constants.rotate(values, 1.0);
                    constants.scale(head, values);
                    out.store(band_row, col, values);
                }
            }
        },
    );
}

/// Turns `grad` from the gradient for the output into that for `op.qk`.
pub fn backward(mut pool: ThreadPool, inputs: &Inputs, op: &QkNormRope, grad: ViewMut) {
    let views = Views::new(inputs, op);
    let qk = inputs.view(op.qk);
    pool.run_rows(
        [grad],
        #[inline(always)]
        |rows, [mut grad], mut scratch| {
            let [g, x] = take_scratch(&mut scratch, op.head_dim);
            let mut constants = Constants::new(op, &views, scratch);
            for (band_row, token) in rows.enumerate() {
                constants.start_token(token);
                for (head, col) in (0..grad.cols()).step_by(op.head_dim).enumerate() {
                    grad.view().load(band_row, col, g);
                    constants.scale(head, g);
                    constants.rotate(g, -1.0);
                    if let Some((weight, eps)) = constants.norm(head) {
                        qk.load(token, col, x);
                        normalize_backward(g, x, weight, eps);
                    }
                    grad.store(band_row, col, g);
                }
            }
        },
    );
}
