//! The conformance cases of DoRA's operations.

use super::Entry;
use crate::conformance::Case;
use crate::{Buf, DType, DoraCorrection, Quantization, Result, RowNorms, Unbiased};

pub(super) const CASES: &[Entry] = &[
    ("DoRA's norms", 2, row_norms),
    ("DoRA's correction", 1, correction),
    ("DoRA's gradient for the magnitudes", 1, magnitude_grad),
];

/// Pushes a row of norms, some of which are zero. The row starts at an odd address, as that of a fused module may.
fn norms(case: &mut Case, outputs: usize) -> Buf {
    let values: Vec<_> = (0..=outputs).map(|index| (index % 7) as f32 * 0.4).collect();
    case.converted([1, outputs + 1], DType::F32, &values).columns(1..outputs + 1)
}

/// Each weight starts inside a larger one, as a fused module's does. The widths give a block less than one turn, or
/// more, and the ranks reach past a block's threads.
fn row_norms(case: &mut Case) -> Result<Vec<Buf>> {
    let floats = [case.dtype, DType::F16];
    let mut results = Vec::new();
    for dtype in floats.into_iter().chain(Quantization::LAYOUTS.map(DType::Quantized)) {
        for [outputs, inputs, rank] in [case.pick(&[[5, 83, 40], [131, 32, 3]]), [2, 2144, 8]] {
            let weight = case.uneven_weight([outputs + 3, inputs], dtype).slice(3..outputs + 3);
            let b = case.floats([outputs, rank], DType::F32, 0.1);
            let cross = case.floats([rank, outputs], DType::F32, 0.2);
            let norms = case.floats([1, outputs + 1], DType::F32, 1.0);
            case.device.row_norms(&RowNorms { weight, b, cross, scale: 1.5 }, norms.columns(1..outputs + 1))?;
            results.push(norms);
        }
    }
    // Here the squares are negative.
    let weight = case.floats([1, 8], case.dtype, 0.1);
    let [b, cross, norms] = [1.0, -1.0, 5.0].map(|value| case.converted([1, 1], DType::F32, &[value]));
    case.device.row_norms(&RowNorms { weight, b, cross, scale: 1.0 }, norms)?;
    results.push(norms);
    Ok(results)
}

/// The correction is added in place, added to another buffer, and written over one. The widest row is cut into tasks.
fn correction(case: &mut Case) -> Result<Vec<Buf>> {
    let mut results = Vec::new();
    for [tokens, outputs] in [[1, 1], [5, 64], [19, 1037], [2, 16_400]] {
        let (whole, [x, added, written]) = case.side_by_side(tokens, [outputs; 3]);
        let norms = norms(case, outputs);
        let [magnitudes, bias] = [(); 2].map(|()| case.floats([1, outputs], DType::F32, 2.0));
        let with_bias = DoraCorrection { x: Unbiased { values: x, bias: Some(bias) }, magnitudes, norms };
        let without_bias = DoraCorrection { x: Unbiased { values: x, bias: None }, ..with_bias };
        case.device.dora_correction(&with_bias, added, true)?;
        case.device.dora_correction(&without_bias, written, false)?;
        case.device.dora_correction(&with_bias, x, true)?;
        results.push(whole);
    }
    Ok(results)
}

/// The tokens make one span on a GPU, several, and as many as it allows.
fn magnitude_grad(case: &mut Case) -> Result<Vec<Buf>> {
    let mut results = Vec::new();
    for ([tokens, outputs], has_bias) in [([1, 1], true), ([37, 264], false), ([37, 139], true), ([1100, 9], true)] {
        let (_, [dy, values]) = case.side_by_side(tokens, [outputs; 2]);
        let norms = norms(case, outputs);
        let [grad, bias] = [(); 2].map(|()| case.floats([1, outputs], DType::F32, 2.0));
        case.device.add_magnitude_grad(grad, dy, Unbiased { values, bias: has_bias.then_some(bias) }, norms)?;
        results.push(grad);
    }
    Ok(results)
}
