//! The conformance cases of products that read a part of a quantized weight, or read one directly.

use super::Entry;
use crate::conformance::Case;
use crate::{Buf, DType, Quantization, Result, Rounding};

pub(super) const CASES: &[Entry] = &[
    ("matmul of few rows and a quantized weight", 3, few_rows),
    ("matmul of a quantized weight's columns", 2, column_ranges),
    ("matmul of a weight as a checkpoint stores it", 2, stored_weights),
];

/// Multiplies three rows by `weight` as a forward does, and three as a backward does.
fn both_directions(case: &mut Case, weight: Buf) -> Result<[Buf; 2]> {
    let [x, dx] = case.activations([3, weight.cols]);
    let [y, dy] = case.activations([3, weight.rows]);
    case.device.matmul(y, 1.0, &[(x.n(), weight.t())], &[])?;
    case.device.matmul(dx, 1.0, &[(dy.n(), weight.n())], &[])?;
    Ok([y, dx])
}

/// The token counts reach each of a GPU's kernels for few rows, and one is too many for them. The widths give a block's
/// warps less than one turn, or more. The input and the output are strided, and the weight starts inside a block.
fn few_rows(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for kind in Quantization::LAYOUTS {
        for tokens in [case.pick(&[1, 16]), case.pick(&[17, 32]), case.pick(&[33, 64, 64, 65])] {
            let [rows, inputs] = case.pick(&[[5, 32], [70, 288], [36, 1184]]);
            let weight = case.uneven_weight([rows + 3, inputs], DType::Quantized(kind)).slice(3..rows + 3);
            let (_, [_, x]) = case.side_by_side(tokens, [8, inputs]);
            let out_dtype = case.pick(&[case.dtype, DType::F32]);
            let whole = case.floats([tokens, rows + 5], out_dtype, 2.0);
            let y = whole.columns(3..rows + 3);
            let addends = case.pick(&[&[][..], &[y]]).to_vec();
            case.device.matmul(y, 0.5, &[(x.n(), weight.t())], &addends)?;
            outputs.push(whole);
        }
    }
    Ok(outputs)
}

/// The ranges start and end on the boundaries that a GPU's wide loads need, and between them.
fn column_ranges(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for kind in Quantization::LAYOUTS {
        let stored_cols = case.pick(&[224, 203]);
        let whole = case.uneven_weight([90, stored_cols], DType::Quantized(kind));
        for cols in [96..192, 8..53, 5..stored_cols] {
            let weight = whole.slice(2..90).columns(cols);
            outputs.extend(both_directions(case, weight)?);
        }
    }
    Ok(outputs)
}

/// These kinds round their values, or have blocks of FP8 that are too narrow for a wide load, or as wide as a row. In
/// f32, one weight that is rounded the other way is outside the tolerance.
fn stored_weights(case: &mut Case) -> Result<Vec<Buf>> {
    let kinds = [
        Quantization::StoredNf4 { is_double: true, rounding: Rounding::Bf16 },
        Quantization::StoredNf4 { is_double: true, rounding: Rounding::F16 },
        Quantization::StoredNf4 { is_double: false, rounding: Rounding::Bf16 },
        Quantization::Fp8 { block_log2: 2, rounding: Rounding::F16 },
        Quantization::Fp8 { block_log2: 4, rounding: Rounding::Bf16 },
        Quantization::Fp8 { block_log2: 31, rounding: Rounding::Bf16 },
    ];
    let mut outputs = Vec::new();
    for kind in kinds {
        let shape = case.pick(&[[110, 160], [110, 160], [37, 83]]);
        let weight = case.uneven_weight(shape, DType::Quantized(kind));
        outputs.extend(both_directions(case, weight)?);
    }
    Ok(outputs)
}
