//! The conformance cases of the operations whose rows are independent.

use super::Entry;
use crate::conformance::Case;
use crate::{
    Activation, AdamW, Buf, CrossEntropy, DType, Dropout, MAX_IDS_PER_TOKEN, MAX_NORM_WIDTH, Result, SoftCrossEntropy,
    TopLogProbs, UniformNoise,
};

pub(super) const CASES: &[Entry] = &[
    ("rms_norm", 8, rms_norm),
    ("add and add_rms_norm", 4, add_rms_norm),
    ("glu with SiLU", 6, |case| glu(case, Activation::Silu)),
    ("glu with GELU", 4, |case| glu(case, Activation::GeluTanh)),
    ("glu with a sigmoid", 4, |case| glu(case, Activation::Sigmoid)),
    ("glu without an activation", 2, |case| glu(case, Activation::Identity)),
    ("glu with clamps", 4, |case| glu(case, Activation::ClampedSwiglu)),
    ("scale and soft_cap", 4, scale_and_soft_cap),
    ("copy, gather, scatter, dropout and noise", 6, gather_scatter_dropout_and_noise),
    ("copy_many", 2, copy_many),
    ("cross_entropy", 8, |case| cross_entropy(case, None)),
    ("cross_entropy with a soft cap", 6, |case| cross_entropy(case, Some(30.0))),
    ("soft_cross_entropy", 6, |case| soft_cross_entropy(case, None)),
    ("soft_cross_entropy with a soft cap", 4, |case| soft_cross_entropy(case, Some(30.0))),
    ("top_log_probs", 4, |case| top_log_probs(case, None)),
    ("top_log_probs with a soft cap", 2, |case| top_log_probs(case, Some(30.0))),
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

fn add_rms_norm(case: &mut Case) -> Result<Vec<Buf>> {
    let shape = case.pick(&[[1, 5], [300, 72], [3, 4099], [2, MAX_NORM_WIDTH]]);
    let residual = case.pick(&[case.dtype, DType::F32]);
    let [out] = case.activations(shape);
    let [sum, addend, plain_sum] = [(); 3].map(|()| case.floats(shape, residual, 2.0));
    let weight = case.floats([1, shape[1]], DType::F32, 1.0);
    case.device.add_rms_norm(out, sum, addend, weight, 1e-3)?;
    case.device.add(plain_sum, addend)?;
    Ok(vec![out, sum, plain_sum])
}

fn scale_and_soft_cap(case: &mut Case) -> Result<Vec<Buf>> {
    let shape = case.pick(&[[1, 3], [401, 83], [2, 17_000]]);
    let [scaled, capped] = [(); 2].map(|()| case.floats(shape, case.dtype, 40.0));
    case.device.scale(scaled, -1.7)?;
    case.device.soft_cap(capped, 30.0)?;
    Ok(vec![scaled, capped])
}

fn glu(case: &mut Case, activation: Activation) -> Result<Vec<Buf>> {
    let [rows, cols] = case.pick(&[[1, 3], [401, 83], [2, 17_000]]);
    let spread = case.pick(&[3.0, 40.0]);
    let [out, d_out] = case.activations([rows, cols]);
    let gate = case.floats([rows, cols], case.dtype, spread);
    let beside_up = case.floats([rows, 8 + cols], case.dtype, spread);
    let up = beside_up.columns(8..8 + cols);
    case.device.glu(out, gate, up, activation)?;
    case.device.glu_backward(gate, up, d_out, activation)?;

    let (gate_up, [fused_gate, fused_up]) = case.side_by_side(rows, [cols; 2]);
    let [fused_out] = case.activations([rows, cols]);
    case.device.glu_backward(fused_gate, fused_up, fused_out, activation)?;
    Ok(vec![out, gate, beside_up, d_out, gate_up, fused_out])
}

/// The matrices are copied to the diagonal of a larger one, as LoRA's are.
fn copy_many(case: &mut Case) -> Result<Vec<Buf>> {
    let shapes = [[5, 3], [9000, 16], [1, 1], [40, 21]];
    let [diagonal] = case.activations([9046, 41]);
    let mut pairs = Vec::new();
    let mut top = 0;
    let mut left = 0;
    for [rows, cols] in shapes {
        let block = diagonal.slice(top..top + rows).columns(left..left + cols);
        pairs.push((block, case.floats([rows, cols], DType::F32, 1.0)));
        top += rows;
        left += cols;
    }
    case.device.copy_many(&pairs)?;
    case.device.copy_many(&[])?;
    Ok(vec![diagonal])
}

fn gather_scatter_dropout_and_noise(case: &mut Case) -> Result<Vec<Buf>> {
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
    let [noisy] = case.activations([20, cols]);
    case.device.add_noise(noisy, UniformNoise { bound: 0.7, seeds: mask.seeds, salt: 9 })?;
    Ok(vec![copied, rows, spread, dropped, added, noisy])
}

fn cross_entropy(case: &mut Case, soft_cap: Option<f32>) -> Result<Vec<Buf>> {
    let rows = case.pick(&[1, 23]);
    let vocab = case.pick(&[3, 323, 5001]);
    let spread = case.pick(&[2.0, 150.0]);
    let logits = case.floats([rows, vocab], case.dtype, spread);
    let targets = case.ids(rows, vocab);
    let [weights, log_probs] = [(); 2].map(|()| case.floats([rows, 1], DType::F32, 1.0));
    let temperature = case.pick(&[1.0, 1.0, 0.7]);
    case.device.cross_entropy(&CrossEntropy { logits, targets, weights, log_probs, temperature, soft_cap })?;
    Ok(vec![logits, log_probs])
}

/// The smallest vocabulary has fewer ids than a row has targets, so its targets repeat.
fn soft_cross_entropy(case: &mut Case, soft_cap: Option<f32>) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for (rows, vocab, count) in [(1, 40, 1), (7, 323, 5), (2, 5001, 33), (2, 3, MAX_IDS_PER_TOKEN)] {
        let spread = case.pick(&[2.0, 20.0]);
        let logits = case.floats([rows, vocab], case.dtype, spread);
        let targets = case.ids(rows * count, vocab).with_cols(count);
        let [weights, log_probs] = [(); 2].map(|()| case.floats([rows, count], DType::F32, 1.0));
        let temperature = case.pick(&[1.0, 0.7]);
        let op = SoftCrossEntropy { logits, targets, weights, log_probs, temperature, soft_cap };
        case.device.soft_cross_entropy(&op)?;
        outputs.extend([logits, log_probs]);
    }
    Ok(outputs)
}

fn top_log_probs(case: &mut Case, soft_cap: Option<f32>) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for (rows, vocab, count) in [(2, 3, 3), (3, 323, MAX_IDS_PER_TOKEN), (1, 5001, 9), (2, 40, 1)] {
        let spread = case.pick(&[2.0, 150.0]);
        let distinct = case.floats([rows, vocab], case.dtype, spread);
        // Most of these logits are equal to many others, and the largest are zeros of both signs.
        let levels: Vec<f32> = (0..rows * vocab).map(|_| case.pick(&[0.0, -0.0, -0.5, -1.0, -1.0, -7.0])).collect();
        let tied = case.converted([rows, vocab], case.dtype, &levels);
        // An id is compared through the random row that it picks, since no tolerance would tell neighbours apart.
        let table = case.floats([vocab, 4], DType::F32, 1.0);
        for logits in [distinct, tied] {
            let ids = case.ids(rows * count, vocab).with_cols(count);
            let log_probs = case.floats([rows, count], DType::F32, 1.0);
            let picked = case.floats([rows * count, 4], DType::F32, 1.0);
            let temperature = case.pick(&[1.0, 0.7]);
            case.device.top_log_probs(&TopLogProbs { logits, ids, log_probs, temperature, soft_cap })?;
            case.device.gather(picked, table, ids.with_cols(1))?;
            outputs.extend([picked, log_probs]);
        }
    }
    Ok(outputs)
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
