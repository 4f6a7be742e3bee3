//! The conformance cases of the operations whose rows are independent.

use super::Entry;
use crate::conformance::Case;
use crate::{AdamW, Buf, DType, Dropout, MAX_NORM_WIDTH, Result, RopeStyle};

pub(super) const CASES: &[Entry] = &[
    ("rms_norm", 8, rms_norm),
    ("rope", 6, rope),
    ("swiglu", 6, swiglu),
    ("copy, gather, scatter and dropout", 6, gather_scatter_and_dropout),
    ("cross_entropy", 8, cross_entropy),
    ("adamw", 6, adamw),
];

fn rms_norm(case: &mut Case) -> Result<Vec<Buf>> {
    let shape = case.pick(&[[1, 5], [700, 72], [3, 4099], [2, MAX_NORM_WIDTH]]);
    let weight_rows = case.pick(&[1, 2]);
    let residual = case.pick(&[case.dtype, DType::F32]);
    let [out, dy] = case.activations(shape);
    let [x, dx] = [(); 2].map(|()| case.floats(shape, residual, 2.0));
    let weight = case.floats([weight_rows, shape[1]], DType::F32, 1.0);
    case.device.rms_norm(out, x, weight, 1e-3)?;
    case.device.rms_norm_backward(dx, dy, x, weight, 1e-3, true)?;
    case.device.rms_norm_backward(dy, dy, x, weight, 1e-3, false)?;
    Ok(vec![out, dx, dy])
}

fn rope(case: &mut Case) -> Result<Vec<Buf>> {
    let tokens = case.pick(&[1, 300]);
    let dim = case.pick(&[2, 22, 128]);
    let positions = case.ids(tokens, 100_000);
    let frequencies = case.floats([1, dim / 2], DType::F32, 1.0);
    let [x, y, z, w] = case.activations([tokens, 4 * dim]);
    let angles = case.floats([tokens, dim], DType::F32, 1.0);
    case.device.rope_angles(angles, positions, frequencies)?;
    for (rope_style, forward, back) in [(RopeStyle::RotateHalf, x, y), (RopeStyle::Interleaved, z, w)] {
        case.device.rope(forward, angles, rope_style, false)?;
        case.device.rope(back, angles, rope_style, true)?;
    }
    Ok(vec![angles, x, y, z, w])
}

fn swiglu(case: &mut Case) -> Result<Vec<Buf>> {
    let shape = case.pick(&[[1, 3], [401, 83]]);
    let spread = case.pick(&[3.0, 40.0]);
    let [out, up, d_out] = case.activations(shape);
    let gate = case.floats(shape, case.dtype, spread);
    case.device.swiglu(out, gate, up)?;
    case.device.swiglu_backward(gate, up, d_out)?;
    Ok(vec![out, gate, up])
}

fn gather_scatter_and_dropout(case: &mut Case) -> Result<Vec<Buf>> {
    let cols = case.pick(&[7, 2500]);
    let stored = case.pick(&[DType::F32, DType::Bf16, DType::F16]);
    let table = case.floats([50, cols], stored, 1.0);
    let ids = case.ids(20, 50);
    let [rows, dropped, added] = case.activations([20, cols]);
    let [spread] = case.activations([60, cols]);
    let places = case.column(&(0..20).map(|i| 59 - 3 * i).collect::<Vec<_>>());
    let mask = Dropout { rate: 0.3, seeds: case.ids(20, u32::MAX as usize), salt: 5 };
    let [copied] = case.activations([50, cols]);
    case.device.copy(copied, table)?;
    case.device.gather(rows, table, ids)?;
    case.device.scatter(spread, rows, places)?;
    case.device.dropout(dropped, rows, mask, false)?;
    case.device.dropout(added, rows, mask, true)?;
    Ok(vec![copied, rows, spread, dropped, added])
}

fn cross_entropy(case: &mut Case) -> Result<Vec<Buf>> {
    let rows = case.pick(&[1, 23]);
    let vocab = case.pick(&[3, 323, 5001]);
    let spread = case.pick(&[2.0, 150.0]);
    let logits = case.floats([rows, vocab], case.dtype, spread);
    let targets = case.ids(rows, vocab);
    let [weights, log_probs] = [(); 2].map(|()| case.floats([rows, 1], DType::F32, 1.0));
    let temperature = case.pick(&[1.0, 1.0, 0.7]);
    case.device.cross_entropy(logits, targets, weights, log_probs, temperature)?;
    Ok(vec![logits, log_probs])
}

fn adamw(case: &mut Case) -> Result<Vec<Buf>> {
    let count = case.pick(&[5, 40_001]);
    let [values, grads, first_moments, second_moments] = [(); 4].map(|()| case.floats([count, 1], DType::F32, 1.0));
    let squared_norm = case.floats([1, 1], DType::F32, 1.0);
    let max_norm = case.pick(&[None, Some(1.0)]);
    case.device.zero(second_moments)?;
    case.device.zero(squared_norm)?;
    case.device.add_dot(squared_norm, grads, grads)?;
    for step in 1..3 {
        let learning_rate = 0.01;
        let betas = [0.9, 0.99];
        let epsilon = 1e-4;
        let weight_decay = 0.1;
        case.device.adamw(&AdamW {
            values,
            grads,
            first_moments,
            second_moments,
            squared_norm,
            max_norm,
            step,
            learning_rate,
            betas,
            epsilon,
            weight_decay,
        })?;
    }
    Ok(vec![squared_norm, values, first_moments, second_moments])
}
