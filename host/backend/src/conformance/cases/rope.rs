//! The conformance cases of RoPE, with the norms of q and k and the scale of the queries.

use super::Entry;
use crate::conformance::Case;
use crate::{Buf, DType, HeadNorm, QkNormRope, QkNorms, QueryScale, Result, RopeAngles, RopeStyle, Rotation};

pub(super) const CASES: &[Entry] = &[
    ("rope and the norms of q and k", 6, qk_norm_rope),
    ("partial and scaled rope", 2, partial_and_scaled_rope),
    ("rope of queries alone, and of keys alone", 1, queries_or_keys_alone),
];

/// The heads of the queries and the keys together.
const HEADS: usize = 5;
const QUERY_HEADS: usize = 3;

fn qk_norm_rope(case: &mut Case) -> Result<Vec<Buf>> {
    let tokens = case.pick(&[1, 61]);
    let positions = case.ids(tokens, 100_000);
    let mut outputs = Vec::new();
    for (style, head_dims) in [
        (Some(RopeStyle::RotateHalf), [2, 22, 96, 128, 256]),
        (Some(RopeStyle::Interleaved), [4, 44, 64, 128, 256]),
        (None, [1, 7, 17, 128, 255]),
    ] {
        let head_dim = case.pick(&head_dims);
        let mut rotation = None;
        if let Some(style) = style {
            let pairs = if style == RopeStyle::RotateHalf { head_dim / 2 } else { head_dim / 4 };
            let frequencies = case.floats([1, pairs], DType::F32, 1.0);
            let angles =
                push_angles(case, &RopeAngles { positions, frequencies, table_of_token: None, magnitude: 1.0 })?;
            rotation = Some(Rotation { angles, style });
            outputs.push(angles);
        }
        outputs.extend(apply(case, tokens, head_dim, QUERY_HEADS, rotation, None)?);
    }
    Ok(outputs)
}

/// The first two sizes are Qwen3.5's and Phi-4-mini's. On a GPU, the third gives a head a whole warp, and
/// the last gives it two.
fn partial_and_scaled_rope(case: &mut Case) -> Result<Vec<Buf>> {
    let tokens = 13;
    let positions = case.ids(tokens, 5000);
    let mut outputs = Vec::new();
    for (head_dim, pairs) in
        [(256, 32), (128, 48), (256, 9), (21, 7), (3, 1), (64, 32), (512, 256), (512, 64), (512, 9)]
    {
        let frequencies = case.floats([2, pairs], DType::F32, 1.0);
        let table_of_token = Some(case.ids(tokens, 2));
        let angles = push_angles(case, &RopeAngles { positions, frequencies, table_of_token, magnitude: 1.2 })?;
        let rotation = Rotation { angles, style: RopeStyle::RotateHalf };
        let query_scale = QueryScale { positions, beta: 0.3, period: case.pick(&[1, 1500]) };
        outputs.push(angles);
        outputs.extend(apply(case, tokens, head_dim, QUERY_HEADS, Some(rotation), Some(query_scale))?);
    }
    Ok(outputs)
}

/// A layer that reuses another layer's keys has only queries.
fn queries_or_keys_alone(case: &mut Case) -> Result<Vec<Buf>> {
    let tokens = 7;
    let positions = case.ids(tokens, 5000);
    let frequencies = case.floats([1, 11], DType::F32, 1.0);
    let angles = push_angles(case, &RopeAngles { positions, frequencies, table_of_token: None, magnitude: 1.0 })?;
    let rotation = Some(Rotation { angles, style: RopeStyle::RotateHalf });
    let mut outputs = apply(case, tokens, 22, HEADS, rotation, None)?;
    outputs.extend(apply(case, tokens, 22, 0, rotation, None)?);
    Ok(outputs)
}

fn push_angles(case: &mut Case, op: &RopeAngles) -> Result<Buf> {
    let angles = case.floats([op.positions.rows, 2 * op.frequencies.cols], DType::F32, 1.0);
    case.device.rope_angles(op, angles)?;
    Ok(angles)
}

/// Runs the forward, also in place, and the backward, with norms and without. The queries and the keys lie beside the
/// values, which must stay as they are.
fn apply(
    case: &mut Case,
    tokens: usize,
    head_dim: usize,
    query_heads: usize,
    rotation: Option<Rotation>,
    query_scale: Option<QueryScale>,
) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    let [q, k] = [0.1, 0.5].map(|eps| HeadNorm { weight: case.floats([1, head_dim], DType::F32, 1.0), eps });
    for norms in [None, Some(QkNorms { q, k })] {
        let widths = [HEADS * head_dim, 2 * head_dim];
        let (qkv, [qk, _]) = case.side_by_side(tokens, widths);
        let (d_qkv, [d_qk, _]) = case.side_by_side(tokens, widths);
        let [out] = case.activations(qk.shape());
        let op = QkNormRope { qk, query_heads, head_dim, norms, rotation, query_scale };
        case.device.qk_norm_rope(&op, out)?;
        case.device.qk_norm_rope_backward(&op, d_qk)?;
        case.device.qk_norm_rope(&op, qk)?;
        outputs.extend([out, qkv, d_qkv]);
    }
    Ok(outputs)
}
