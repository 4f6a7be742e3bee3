//! The conformance cases of attention over packed rows.

use super::Entry;
use crate::conformance::Case;
use crate::{Attention, Buf, DType, MAX_HEAD_DIM, Qkv, Result, usual_attention_scale};

pub(super) const CASES: &[Entry] = &[
    ("attention", 24, attention),
    ("attention of heads of 64, 96, 128 and 256", 1, usual_heads),
    ("attention of many heads", 1, many_heads),
    ("attention at the edges of tiles", 1, tile_edges),
    ("attention with rising scores", 1, rising_scores),
    ("attention with strides", 1, strides),
    ("attention of heads of up to 512", 1, wide_heads),
    ("attention with sinks", 1, sinks),
    ("attention with other scales", 1, other_scales),
];

/// The head sizes of the fused CUDA kernels.
const FUSED_HEAD_DIMS: [usize; 4] = [64, 96, 128, 256];

/// What a softmax has besides its mask.
#[derive(Clone, Copy)]
pub(super) struct Scoring {
    pub scale: f32,
    pub sinks: Option<Buf>,
}

impl Scoring {
    pub fn usual(head_dim: usize) -> Self {
        Self { scale: usual_attention_scale(head_dim), sinks: None }
    }

    /// Gives the heads sinks that take from nearly nothing of a softmax to most of it.
    pub fn with_sinks(case: &mut Case, heads: usize, head_dim: usize) -> Self {
        let sinks: Vec<f32> = (0..heads).map(|head| [5.0, -4.0, 2.0, 0.0, 3.5][head % 5]).collect();
        Self { sinks: Some(case.converted([1, heads], DType::F32, &sinks)), ..Self::usual(head_dim) }
    }

    /// Returns the bound on random queries that gives scores of the usual size.
    pub fn query_spread(self, head_dim: usize) -> f32 {
        2.0 * usual_attention_scale(head_dim) / self.scale
    }
}

fn attention(case: &mut Case) -> Result<Vec<Buf>> {
    let head_dim = case.pick(&[6, 22, 64, 128, 256]);
    let (heads, kv_heads) = case.pick(&[(1, 1), (3, 1), (4, 2)]);
    let row_lens: &[usize] = case.pick(&[&[1][..], &[7, 1, 33], &[193, 50], &[2, 431]]);
    let window = case.pick(&[None, None, Some(1), Some(19), Some(200)]);
    attend(case, [heads, kv_heads, head_dim], row_lens, window)
}

/// These are the shapes of the fused CUDA kernels, which the random shapes above seldom hit.
fn usual_heads(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = attend(case, [4, 2, 64], &[70, 1, 200, 49], None)?;
    outputs.extend(attend(case, [4, 2, 96], &[140, 9], None)?);
    outputs.extend(attend(case, [2, 1, 128], &[3, 257], Some(100))?);
    outputs.extend(attend(case, [2, 2, 256], &[5, 130], Some(70))?);
    Ok(outputs)
}

/// On a GPU, these heads take two batches, and the first leaves no room for a tile of all the queries.
fn many_heads(case: &mut Case) -> Result<Vec<Buf>> {
    attend(case, [70, 35, 8], &[9, 20, 241], Some(90))
}

/// The first sizes are those of Gemma 4's full layers. The last fill a GPU's scratch.
fn wide_heads(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = attend(case, [2, 1, MAX_HEAD_DIM], &[7, 270], None)?;
    outputs.extend(attend(case, [3, 1, 258], &[70, 30], Some(40))?);
    outputs.extend(attend(case, [17, 17, MAX_HEAD_DIM], &[5], None)?);
    Ok(outputs)
}

/// The first sizes are gpt-oss's, which a GPU fuses in bf16.
fn sinks(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for (sizes @ [heads, _, head_dim], window) in [([10, 2, 64], Some(20)), ([3, 3, 22], None), ([2, 1, 300], None)] {
        let scoring = Scoring::with_sinks(case, heads, head_dim);
        outputs.extend(attend_with(case, sizes, &[1, 45, 9], window, scoring)?);
    }
    // The exponential of the first sink overflows, and that of the second is zero.
    let extremes = case.converted([1, 2], DType::F32, &[100.0, -200.0]);
    let scoring = Scoring { sinks: Some(extremes), ..Scoring::usual(8) };
    outputs.extend(attend_with(case, [2, 1, 8], &[12], None, scoring)?);
    Ok(outputs)
}

/// Gemma 4 does not scale its scores, and Gemma 3 has a scale that does not follow from the size of its heads.
fn other_scales(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for (head_dim, scale) in [(22, 1.0), (64, 0.3), (96, 1.0), (128, 0.05), (256, 1.0), (MAX_HEAD_DIM, 1.0)] {
        outputs.extend(attend_with(case, [2, 1, head_dim], &[37, 3], None, Scoring { scale, sinks: None })?);
    }
    Ok(outputs)
}

/// Rows and windows end on a multiple of 16, 32, 64 or 128 tokens, or one token to either side of it.
fn tile_edges(case: &mut Case) -> Result<Vec<Buf>> {
    let layouts: [(&[usize], Option<usize>); 5] = [
        (&[128], Some(95)),
        (&[129], Some(64)),
        (&[31, 2, 30, 2, 62], None),
        (&[16, 48, 64, 2], Some(33)),
        // A key's row is one of many, so the search for its end takes several rounds.
        (&[3, 5, 2, 9, 1, 1, 4, 7, 2, 6, 3, 8, 1, 5, 4, 2, 2], None),
    ];
    let mut outputs = Vec::new();
    for head_dim in FUSED_HEAD_DIMS {
        for (row_lens, window) in layouts {
            outputs.extend(attend(case, [1, 1, head_dim], row_lens, window)?);
        }
    }
    Ok(outputs)
}

/// Later keys are longer, so an online softmax must rescale what it has summed, again and again.
fn rising_scores(case: &mut Case) -> Result<Vec<Buf>> {
    let [tokens, head_dim] = [200, 64];
    let [q, v, dq, dk, dv] = case.activations([tokens, head_dim]);
    let mut keys = Vec::new();
    for token in 0..tokens {
        let length = token as f32 / 32.0;
        keys.extend((0..head_dim).map(|_| case.pick(&[-length, length])));
    }
    let k = case.converted([tokens, head_dim], case.dtype, &keys);
    let [out, lse] = both_passes(
        case,
        Qkv { q, k, v },
        Qkv { q: dq, k: dk, v: dv },
        head_dim,
        &[tokens],
        None,
        Scoring::usual(head_dim),
    )?;
    Ok(vec![out, lse, dq, dk, dv])
}

/// The inputs and their gradients are ranges of wider matrices, whose other columns must stay as they are.
fn strides(case: &mut Case) -> Result<Vec<Buf>> {
    let row_lens = [21, 50];
    let tokens = row_lens.iter().sum();
    let run = |case: &mut Case, heads, grads, head_dim| {
        both_passes(case, heads, grads, head_dim, &row_lens, None, Scoring::usual(head_dim))
    };
    let mut outputs = Vec::new();

    // Here q, k and v share one matrix, and so do their gradients.
    for head_dim in [22, 128] {
        let widths = [4 * head_dim, 2 * head_dim, 2 * head_dim];
        let (_, [q, k, v]) = case.side_by_side(tokens, widths);
        let (grads, [dq, dk, dv]) = case.side_by_side(tokens, widths);
        outputs.extend(run(case, Qkv { q, k, v }, Qkv { q: dq, k: dk, v: dv }, head_dim)?);
        outputs.push(grads);
    }

    // Here all six strides differ. A margin of 4 after the columns misaligns the rows for copies of 16 bytes, and one
    // of 4 on each side misaligns only their start.
    let aligned = FUSED_HEAD_DIMS.map(|head_dim| (head_dim, [8, 0]));
    for (head_dim, [before, after]) in aligned.into_iter().chain([(64, [0, 4]), (64, [4, 4])]) {
        let mut extra = 0;
        let [(_, q), (_, k), (_, v), (whole_dq, dq), (whole_dk, dk), (whole_dv, dv)] =
            [2, 1, 1, 2, 1, 1].map(|heads| {
                extra += 8;
                let (whole, [_, part, _]) = case.side_by_side(tokens, [before, heads * head_dim, after + extra]);
                (whole, part)
            });
        outputs.extend(run(case, Qkv { q, k, v }, Qkv { q: dq, k: dk, v: dv }, head_dim)?);
        outputs.extend([whole_dq, whole_dk, whole_dv]);
    }
    Ok(outputs)
}

/// Runs attention with the usual scale and no sinks. `sizes` are the query heads, the KV heads and the size of a head.
fn attend(case: &mut Case, sizes: [usize; 3], row_lens: &[usize], window: Option<usize>) -> Result<Vec<Buf>> {
    attend_with(case, sizes, row_lens, window, Scoring::usual(sizes[2]))
}

/// Runs attention on random contiguous inputs, and returns its outputs and gradients.
fn attend_with(
    case: &mut Case,
    [heads, kv_heads, head_dim]: [usize; 3],
    row_lens: &[usize],
    window: Option<usize>,
    scoring: Scoring,
) -> Result<Vec<Buf>> {
    let tokens = row_lens.iter().sum();
    let q = case.floats([tokens, heads * head_dim], case.dtype, scoring.query_spread(head_dim));
    let [dq] = case.activations(q.shape());
    let [k, v, dk, dv] = case.activations([tokens, kv_heads * head_dim]);
    let grads = Qkv { q: dq, k: dk, v: dv };
    let [out, lse] = both_passes(case, Qkv { q, k, v }, grads, head_dim, row_lens, window, scoring)?;
    // Where a token sees only itself, dq and dk are zero but for rounding.
    Ok(if window == Some(1) || tokens == 1 { vec![out, lse, dv] } else { vec![out, lse, dq, dk, dv] })
}

/// Runs the forward, and then the backward of a random gradient into `grads`. It returns `out` and `lse`.
fn both_passes(
    case: &mut Case,
    heads: Qkv,
    grads: Qkv,
    head_dim: usize,
    row_lens: &[usize],
    window: Option<usize>,
    scoring: Scoring,
) -> Result<[Buf; 2]> {
    let [out, d_out] = case.activations(heads.q.shape());
    let [lse, scratch] = [(); 2].map(|()| case.floats([out.rows, out.cols / head_dim], DType::F32, 1.0));
    let positions = case.positions(row_lens);
    let Scoring { scale, sinks } = scoring;
    let op = Attention { heads, out, lse, positions, head_dim, scale, sinks, window, row_lens };
    case.device.attention(&op)?;
    case.device.attention_backward(&op, d_out, grads, scratch)?;
    Ok([out, lse])
}
