//! The conformance cases, which run each operation on shapes that reach every edge of its kernels. A case returns the
//! buffers to compare.

use super::Case;
use crate::{
    AdamW, Attention, Buf, CachedAttention, Conv, DType, Dropout, MAX_NORM_WIDTH, MAX_SCAN_DIM, Qkv, Quantization,
    Result, RopeStyle, SampleTokens, Scan, ScanShape,
};

pub(super) type Run = fn(&mut Case) -> Result<Vec<Buf>>;

/// Each case's name, which `fthost doctor` prints, the number of seeds to run it on, and its function.
pub(super) const CASES: &[(&str, u32, Run)] = &[
    ("matmul", 60, matmul),
    ("matmul with few columns", 8, few_columns),
    ("matmul of a large weight", 1, large_weight),
    ("matmul with a large output", 1, large_output),
    ("matmul of a small term", 1, small_term),
    ("matmul of a quantized weight", 6, quantized_weight),
    ("attention", 24, attention),
    ("attention of heads of 64 and 128", 1, usual_heads),
    ("attention of many heads", 1, many_heads),
    ("conv", 8, conv),
    ("scan and recur", 10, scan),
    ("scan of the widest heads", 1, widest_scan),
    ("attend_cached", 8, attend_cached),
    ("draw", 12, sample_tokens),
    ("rms_norm", 8, rms_norm),
    ("rope", 6, rope),
    ("swiglu", 6, swiglu),
    ("copy, gather, scatter and dropout", 6, gather_scatter_and_dropout),
    ("cross_entropy", 8, cross_entropy),
    ("adamw", 6, adamw),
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

/// The weight is too large to be converted, or uploaded, in one piece.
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

/// The output is bf16, and too large to be summed in f32 in one piece.
fn large_output(case: &mut Case) -> Result<Vec<Buf>> {
    if case.dtype == DType::F32 {
        return Ok(Vec::new());
    }
    let rows = 3010;
    let cols = 4100;
    let [out] = case.activations([rows, cols]);
    let [a] = case.activations([rows, 2]);
    let [transposed] = case.activations([2, rows]);
    let [b] = case.activations([2, cols]);
    let bias = case.floats([1, cols], DType::F32, 1.0);
    case.device.matmul(out, 1.0, &[(a.n(), b.n()), (transposed.t(), b.n())], &[bias, out])?;
    Ok(vec![out])
}

/// Two terms of 0.75 are added to 256. bf16 reaches 258 only if they are added to each other first.
fn small_term(case: &mut Case) -> Result<Vec<Buf>> {
    let [one, term, large, in_place, beside] = [1.0, 0.75, 256.0, 256.0, 0.0].map(|value| case.constant(value));
    let terms = [(one.n(), term.n()); 2];
    case.device.matmul(in_place, 1.0, &terms, &[in_place])?;
    case.device.matmul(beside, 1.0, &terms, &[large])?;
    // Only the gain is compared, since 2 in 256 is within the tolerance.
    let gains: [Buf; 2] = case.activations([1, 1]);
    for (gain, sum) in gains.into_iter().zip([in_place, beside]) {
        case.device.matmul(gain, -1.0, &[(one.n(), large.n())], &[sum])?;
    }
    Ok(gains.into())
}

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

fn conv(case: &mut Case) -> Result<Vec<Buf>> {
    let row_lens: &[usize] = case.pick(&[&[1][..], &[2, 1, 40, 3]]);
    let channels = case.pick(&[5, 1031]);
    let [x, out, d_out, dx] = case.activations([row_lens.iter().sum(), channels]);
    let taps = case.pick(&[1, 3, 4]);
    let weight = case.floats([taps, channels], DType::F32, 1.0);
    let bias = case.floats([1, channels], DType::F32, 1.0);
    let op = Conv { x, weight, bias, positions: case.positions(row_lens) };
    case.device.conv(&op, out)?;
    case.device.conv_backward(&op, d_out, dx)?;
    Ok(vec![out, dx])
}

/// Rows begin at the start of a chunk, in its middle and at its last token, and one spans three.
fn scan(case: &mut Case) -> Result<Vec<Buf>> {
    let (heads, groups) = case.pick(&[(1, 1), (3, 1), (4, 2)]);
    let (head_dim, state) = case.pick(&[(5, 7), (64, 48)]);
    let row_lens: &[usize] = case.pick(&[&[1][..], &[7, 1, 33], &[128, 127, 9], &[20, 371]]);
    scan_of(case, ScanShape { heads, head_dim, groups, state }, row_lens)
}

fn widest_scan(case: &mut Case) -> Result<Vec<Buf>> {
    scan_of(case, ScanShape { heads: 1, head_dim: MAX_SCAN_DIM, groups: 1, state: MAX_SCAN_DIM }, &[260])
}

fn scan_of(case: &mut Case, shape: ScanShape, row_lens: &[usize]) -> Result<Vec<Buf>> {
    let tokens = row_lens.iter().sum();
    let heads = shape.heads;
    let [xbc, d_xbc] = case.activations([tokens, shape.channels()]);
    let [dt, d_dt] = case.activations([tokens, heads]);
    let [out, d_out] = case.activations([tokens, shape.inner()]);
    let d = case.floats([1, heads], DType::F32, 1.0);
    // The first head remembers for hundreds of tokens, and the last for a few.
    let rates: Vec<_> = (0..heads).map(|head| 1.2 * head as f32 - 4.0).collect();
    let a_log = case.converted([1, heads], DType::F32, &rates);
    let dt_bias = case.converted([1, heads], DType::F32, &vec![-1.5; heads]);
    let scratch = case.converted(shape.scratch(tokens), DType::F32, &vec![f32::NAN; shape.scratch(tokens)[0]]);
    let positions = case.positions(row_lens);
    let dt_limits = case.pick(&[[0.0, f32::INFINITY], [0.06, 0.5]]);
    let op = Scan { shape, xbc, dt, dt_bias, a_log, d, positions, dt_limits, scratch };
    case.device.scan_backward(&op, d_out, d_xbc, d_dt)?;
    case.device.scan(&op, out)?;

    let [cached_out] = case.activations(out.shape());
    let states = case.floats([3, shape.inner() * shape.state], DType::F32, 1.0);
    let middle = tokens.min(1) as u32;
    let end = tokens.min(9) as u32;
    let runs = case.column(&[middle, end, 0, 0, middle, 2]).with_cols(3);
    case.device.scan_cached(&op, runs, states, cached_out)?;
    Ok(vec![out, d_xbc, d_dt, cached_out, states])
}

/// Two sequences share a prompt, and one has a single token.
fn attend_cached(case: &mut Case) -> Result<Vec<Buf>> {
    let head_dim = case.pick(&[6, 64, 256]);
    let (heads, kv_heads) = case.pick(&[(1, 1), (6, 2), (50, 1)]);
    let [q, out] = case.activations([3, heads * head_dim]);
    let [keys, values] = case.activations([260, kv_heads * head_dim]);
    let spans = case.column(&[0, 201, 230, 231, 0, 201, 240, 259, 210, 210, 220, 221]).with_cols(4);
    let window = case.pick(&[None, Some(5), Some(60)]);
    case.device.attend_cached(&CachedAttention { q, keys, values, spans, head_dim, window }, out)?;
    Ok(vec![out])
}

fn sample_tokens(case: &mut Case) -> Result<Vec<Buf>> {
    let [vocab, allowed] = case.pick(&[[3, 3], [40, 9], [1301, 1200]]);
    let uniforms = case.converted([5, 1], DType::F32, &[0.0, 0.21, 0.5, 0.77, 0.99]);
    let logits = case.floats([5, vocab], DType::F32, 6.0);
    let out = case.floats([5, 2], DType::F32, 1.0);
    let temperature = case.pick(&[0.0, 0.6, 1.0, 3.0]);
    let top_k = case.pick(&[None, Some(7)]);
    let top_p = case.pick(&[1.0, 0.8]);
    case.device.sample_tokens(&SampleTokens { logits, uniforms, allowed, temperature, top_k, top_p }, out)?;
    // Each value is compared by itself, so that a large id does not widen the tolerance for the others.
    Ok((0..10).map(|at| out.with_cols(1).slice(at..at + 1)).collect())
}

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
