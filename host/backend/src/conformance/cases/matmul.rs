//! The conformance cases of matrix products.

use super::Entry;
use crate::conformance::Case;
use crate::{Buf, DType, Quantization, Result};

pub(super) const CASES: &[Entry] = &[
    ("matmul", 60, matmul),
    ("matmul with few columns", 8, few_columns),
    ("matmul of a large weight", 1, large_weight),
    ("matmul of ranges of columns", 6, strided),
    ("matmul of a small term", 1, small_term),
    ("matmul of a quantized weight", 6, quantized_weight),
    ("matmul of a large quantized weight", 1, large_quantized_weight),
];

fn matmul(case: &mut Case) -> Result<Vec<Buf>> {
    let rows = case.pick(&[1, 2, 5, 8, 37, 130, 1100]);
    let cols = case.pick(&[1, 8, 17, 40, 64, 211, 400]);
    let mut terms = Vec::new();
    for _ in 0..case.pick(&[1, 2]) {
        let inner = case.pick(&[1, 4, 7, 64, 321, 701][..if rows * cols > 50_000 { 4 } else { 6 }]);
        let stored = case.pick(&[DType::F32, DType::Bf16, DType::F16]);
        terms.push((case.operand([rows, inner], case.dtype), case.operand([inner, cols], stored)));
    }
    let out_dtype = case.pick(&[case.dtype, DType::F32]);
    let out = case.floats([rows, cols], out_dtype, 1.0);
    let bias = case.floats([1, cols], DType::F32, 1.0);
    let [residual] = case.activations([rows, cols]);
    let addends = case.pick(&[&[][..], &[out], &[bias, residual]]).to_vec();
    let scale = case.pick(&[1.0, 0.25]);
    case.device.matmul(out, scale, &terms, &addends)?;
    Ok(vec![out])
}

/// The outputs are as narrow as LoRA's ranks, and the inner sizes lie on both sides of what is packed at once.
fn few_columns(case: &mut Case) -> Result<Vec<Buf>> {
    let rows = case.pick(&[1, 3, 50]);
    let cols = case.pick(&[3, 8, 13, 16]);
    let terms = [case.pick(&[5, 784]), case.pick(&[33, 1601])].map(|inner| {
        let [a] = case.activations([rows, inner]);
        (a.n(), case.operand([inner, cols], DType::F32))
    });
    let [out] = case.activations([rows, cols]);
    case.device.matmul(out, 2.0, &terms, &[out])?;
    Ok(vec![out])
}

/// The weight is too large to be uploaded in one piece.
fn large_weight(case: &mut Case) -> Result<Vec<Buf>> {
    let outputs = 2101;
    let inputs = 2056;
    let weight = case.floats([outputs, inputs], DType::Bf16, 1.0);
    let [x, dx, dx_again] = case.activations([3, inputs]);
    let [y, dy] = case.activations([3, outputs]);
    let [dy_transposed] = case.activations([outputs, 3]);
    case.device.matmul(y, 1.0, &[(x.n(), weight.t())], &[])?;
    case.device.matmul(dx, 1.0, &[(dy.n(), weight.n())], &[])?;
    case.device.matmul(dx_again, 1.0, &[(dy_transposed.t(), weight.n())], &[dx_again])?;
    Ok(vec![y, dx, dx_again])
}

/// The weight is too large to be dequantized in one piece of a GPU's scratch.
fn large_quantized_weight(case: &mut Case) -> Result<Vec<Buf>> {
    let outputs = 4161;
    let inputs = if case.dtype == DType::F32 { 4096 } else { 8192 };
    // Encoding every group would take long, so a few are repeated.
    let kind = Quantization::Nf4;
    let mut groups = vec![0; 7 * kind.group_bytes(inputs)];
    for group in groups.chunks_mut(kind.group_bytes(inputs)) {
        let values: Vec<_> =
            (0..kind.group_values(inputs)).map(|_| case.random.next_u32() as f32 / 2e9 - 1.0).collect();
        kind.encode(&values, 0.0, group);
    }
    let dtype = DType::Quantized(kind);
    let bytes: Vec<_> = groups.iter().copied().cycle().take(dtype.bytes(outputs * inputs, inputs)).collect();
    let weight = case.place([outputs, inputs], dtype, &bytes);
    let [dx] = case.activations([2, inputs]);
    let [dy] = case.activations([2, outputs]);
    case.device.matmul(dx, 1.0, &[(dy.n(), weight.n())], &[dx])?;
    Ok(vec![dx])
}

/// The operand is a range of the weight's rows, as when a fused matrix is used. Blocks and groups of NF4 straddle its
/// rows.
fn quantized_weight(case: &mut Case) -> Result<Vec<Buf>> {
    let [rows, inputs] = case.pick(&[[5, 3], [403, 83], [230, 704]]);
    let tokens = case.pick(&[1, 13]);
    let mut outputs = Vec::new();
    for kind in [Quantization::Int8, Quantization::Nf4, Quantization::Nf4Double] {
        // The magnitudes differ from block to block.
        let random = |at: usize| (case.random.next_u32() as f32 / 2e9 - 1.0) / (1 + at / 50 % 7) as f32;
        let values: Vec<_> = (0..rows * inputs).map(random).collect();
        let weight = case.converted([rows, inputs], DType::Quantized(kind), &values).slice(case.pick(&[0, 3])..rows);
        let [x, dx] = case.activations([tokens, inputs]);
        let [y, dy] = case.activations([tokens, weight.rows]);
        case.device.matmul(y, 1.0, &[(x.n(), weight.t())], &[])?;
        case.device.matmul(dx, 1.0, &[(dy.n(), weight.n())], &[dx])?;
        outputs.extend([y, dx]);
    }
    Ok(outputs)
}

/// Every buffer is a range of a wider one's columns, as with fused projections.
fn strided(case: &mut Case) -> Result<Vec<Buf>> {
    let rows = case.pick(&[1, 9, 130]);
    let cols = case.pick(&[8, 75]);
    let rank = case.pick(&[3, 16]);
    let (_, [x, low]) = case.side_by_side(rows, [40, rank]);
    let (_, [_, b]) = case.side_by_side(cols, [5, rank]);
    let weight = case.floats([cols, 48], DType::F16, 1.0).columns(8..48);
    let bias = case.floats([1, cols + 3], DType::F32, 1.0).columns(3..cols + 3);
    let (outputs, [_, y, d_low]) = case.side_by_side(rows, [8, cols, rank]);
    let b_grad = case.floats([cols, rank], DType::F32, 1.0);
    let (_, [dy, _]) = case.side_by_side(rows, [cols, 8]);
    case.device.matmul(y, 1.0, &[(x.n(), weight.t()), (low.n(), b.t())], &[bias])?;
    case.device.matmul(d_low, 0.5, &[(dy.n(), b.n())], &[])?;
    case.device.matmul(b_grad, 1.0, &[(dy.t(), low.n())], &[b_grad])?;
    Ok(vec![outputs, b_grad])
}

/// A term of 0.75 is added to one of 256.75. bf16 reaches 258 only if the large term is not rounded first.
fn small_term(case: &mut Case) -> Result<Vec<Buf>> {
    let [one, small, base, sum, gain] = [1.0, 0.75, 256.0, 0.0, 0.0].map(|value| case.constant(value));
    let ones = case.converted([1, 2], case.dtype, &[1.0, 1.0]);
    let large = case.converted([1, 2], case.dtype, &[256.0, 0.75]);
    case.device.matmul(sum, 1.0, &[(ones.n(), large.t()), (one.n(), small.n())], &[])?;
    // Only the gain is compared, since 2 in 256 is within the tolerance.
    case.device.matmul(gain, -1.0, &[(one.n(), base.n())], &[sum])?;
    Ok(vec![gain])
}
