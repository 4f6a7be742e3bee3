//! The conformance cases of attention over packed rows.

use super::Entry;
use crate::conformance::Case;
use crate::{Attention, Buf, DType, Qkv, Result};

pub(super) const CASES: &[Entry] = &[
    ("attention", 24, attention),
    ("attention of heads of 64 and 128", 1, usual_heads),
    ("attention of many heads", 1, many_heads),
];

fn attention(case: &mut Case) -> Result<Vec<Buf>> {
    let head_dim = case.pick(&[6, 22, 64, 128, 256]);
    let (heads, kv_heads) = case.pick(&[(1, 1), (3, 1), (4, 2)]);
    let row_lens: &[usize] = case.pick(&[&[1][..], &[7, 1, 33], &[193, 50], &[2, 431]]);
    let window = case.pick(&[None, None, Some(1), Some(19), Some(200)]);
    attend(case, [heads, kv_heads, head_dim], row_lens, window)
}

fn many_heads(case: &mut Case) -> Result<Vec<Buf>> {
    attend(case, [70, 35, 8], &[9, 20], None)
}

fn attend(
    case: &mut Case,
    [heads, kv_heads, head_dim]: [usize; 3],
    row_lens: &[usize],
    window: Option<usize>,
) -> Result<Vec<Buf>> {
    let tokens = row_lens.iter().sum();
    let [q, out, d_out, dq] = case.activations([tokens, heads * head_dim]);
    let [k, v, dk, dv] = case.activations([tokens, kv_heads * head_dim]);
    let [lse, scratch] = [(); 2].map(|()| case.floats([tokens, heads], DType::F32, 1.0));
    let positions = case.positions(row_lens);
    let op = Attention { heads: Qkv { q, k, v }, out, lse, positions, head_dim, window, row_lens };
    case.device.attention(&op)?;
    case.device.attention_backward(&op, d_out, Qkv { q: dq, k: dk, v: dv }, scratch)?;
    // Where a token sees only itself, dq and dk are zero but for rounding.
    Ok(if window == Some(1) || tokens == 1 { vec![out, lse, dv] } else { vec![out, lse, dq, dk, dv] })
}

/// These are the shapes of the fused CUDA kernels, which the random shapes above seldom hit.
fn usual_heads(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = attend(case, [4, 2, 64], &[70, 1, 200, 49], None)?;
    outputs.extend(attend(case, [2, 1, 128], &[3, 257], Some(100))?);
    Ok(outputs)
}
