//! The conformance cases of mixtures of experts.

use super::Entry;
use crate::conformance::Case;
use crate::{
    Buf, DType, ExpertOrder, GroupedMatmul, GroupedWeightGrad, MAX_EXPERTS, MAX_TOP_K, Quantization, Result, Rounding,
    Routing,
};

pub(super) const CASES: &[Entry] = &[
    ("experts: routing", 2, routing),
    ("experts: routing of logits that are not finite", 1, routing_of_special_values),
    ("experts: sorting", 1, sorting),
    ("experts: grouped matmul", 1, grouped_matmul),
    ("experts: grouped matmul of a quantized stack", 1, quantized_stack),
    ("experts: grouped weight gradient", 2, grouped_weight_grad),
    ("experts: combining", 2, combining),
    ("experts: gated rows", 1, gated_rows),
    ("experts: transpose", 1, transpose),
];

/// The experts' numbers of rows when decoding. There are fewer rows than experts, and one has more than a small tile.
const FEW_ROWS: &[usize] = &[0, 1, 0, 0, 18, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];
/// The experts' numbers of rows when training. One has more than the largest tile.
const MANY_ROWS: &[usize] = &[0, 147, 1, 0, 20];
const SOME_ROWS: &[usize] = &[17, 0, 8];

/// Pushes a buffer for ids. No id has the value that it starts with.
fn unset_ids(case: &mut Case, [rows, cols]: [usize; 2]) -> Buf {
    case.column(&vec![1 << 20; rows * cols]).with_cols(cols)
}

/// Pushes the two digits of each id in base 64. Tolerances are relative, and would let a large id be slightly wrong.
fn exactly(case: &mut Case, ids: Buf) -> Result<Buf> {
    let digits = |id: f32| [id % 64.0, (id / 64.0).floor()];
    let values: Vec<_> = case.device.read(ids)?.into_iter().flat_map(digits).collect();
    Ok(case.converted([ids.elements(), 2], DType::F32, &values))
}

fn offsets(case: &mut Case, rows_of_experts: &[usize]) -> Buf {
    let rows_before = |expert: usize| rows_of_experts[..expert].iter().sum::<usize>() as u32;
    case.column(&(0..=rows_of_experts.len()).map(rows_before).collect::<Vec<_>>())
}

/// Pushes the order of random assignments.
fn sorted_order(case: &mut Case, tokens: usize, experts: usize, top_k: usize) -> Result<ExpertOrder> {
    let ids = case.ids(tokens * top_k, experts).with_cols(top_k);
    let order = ExpertOrder {
        offsets: unset_ids(case, [experts + 1, 1]),
        tokens: unset_ids(case, [tokens * top_k, 1]),
        rows: unset_ids(case, [tokens, top_k]),
    };
    case.device.sort_by_expert(ids, order)?;
    Ok(order)
}

/// The logits are multiples of a quarter, so many of them tie.
fn routing(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for [tokens, experts, top_k] in [[3, 1, 1], [9, 5, 2], [4, 7, 7], [6, 130, 8], [2, MAX_EXPERTS, MAX_TOP_K]] {
        for renormalize in [false, true] {
            let quarters = |_| (case.random.next_u32() % 48) as f32 / 4.0 - 6.0;
            let values: Vec<_> = (0..tokens * experts).map(quarters).collect();
            let logits_dtype = case.pick(&[case.dtype, DType::F32]);
            let logits = case.converted([tokens, experts], logits_dtype, &values);
            let scales = case.floats([1, experts], case.dtype, 2.0);
            let expert_scales = case.pick(&[None, Some(scales)]);
            let op = Routing { logits, renormalize, expert_scales, ids: unset_ids(case, [tokens, top_k]) };
            let weights = case.floats([tokens, top_k], DType::F32, 1.0);
            let d_weights = case.floats([tokens, top_k], DType::F32, 1.0);
            let [d_logits] = case.activations([tokens, experts]);
            case.device.route(&op, weights)?;
            case.device.route_backward(&op, d_weights, d_logits)?;
            outputs.extend([exactly(case, op.ids)?, weights, d_logits]);
        }
    }
    Ok(outputs)
}

/// Of the weights, which may be NaN, it compares only whether they are.
fn routing_of_special_values(case: &mut Case) -> Result<Vec<Buf>> {
    const NAN: f32 = f32::NAN;
    const INFINITY: f32 = f32::INFINITY;
    let values = [
        [NAN, NAN, NAN, NAN],
        [1.0, INFINITY, -NAN, NAN],
        [-INFINITY, -INFINITY, -INFINITY, -INFINITY],
        [-INFINITY, -INFINITY, -3.0, -INFINITY],
        [-0.0, 0.0, -1.0, -0.0],
    ];
    let logits = case.converted([values.len(), 4], case.dtype, values.as_flattened());
    let op = Routing { logits, renormalize: true, expert_scales: None, ids: unset_ids(case, [values.len(), 3]) };
    let weights = case.floats(op.ids.shape(), DType::F32, 1.0);
    case.device.route(&op, weights)?;
    let are_nan: Vec<_> = case.device.read(weights)?.into_iter().map(|weight| f32::from(weight.is_nan())).collect();
    Ok(vec![op.ids, case.converted(weights.shape(), DType::F32, &are_nan)])
}

fn sorting(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for [tokens, experts, top_k] in [[1, 1, 1], [1, 40, 8], [301, 5, 3], [9, 33, MAX_TOP_K]] {
        let order = sorted_order(case, tokens, experts, top_k)?;
        for ids in [order.offsets, order.tokens, order.rows] {
            outputs.push(exactly(case, ids)?);
        }
    }
    Ok(outputs)
}

/// Multiplies by a stack of `[out, in]` matrices in both directions, and returns the outputs. The activations are
/// ranges of columns, which start on a boundary of 16 bytes if the sizes allow it.
fn both_directions(case: &mut Case, rows_of_experts: &[usize], shape: [usize; 2], stored: DType) -> Result<[Buf; 2]> {
    let [outputs, inputs] = shape;
    let experts = rows_of_experts.len();
    let rows = rows_of_experts.iter().sum();
    let offsets = offsets(case, rows_of_experts);
    let stack = case.uneven_weight([experts * outputs, inputs], stored);

    let mut multiply = |weights, inner, cols| {
        let (_, [_, x]) = case.side_by_side(rows, [8, inner]);
        let out_dtype = case.pick(&[case.dtype, DType::F32]);
        let whole = case.floats([rows, cols + 8], out_dtype, 2.0);
        let bias = case.floats([experts, cols], case.dtype, 2.0);
        let op = GroupedMatmul {
            offsets,
            x,
            weights,
            scale: case.pick(&[1.0, 0.5]),
            bias: case.pick(&[None, Some(bias)]),
            accumulate: case.pick(&[false, true]),
        };
        case.device.grouped_matmul(&op, whole.columns(0..cols)).map(|()| whole)
    };
    Ok([multiply(stack.t(), inputs, outputs)?, multiply(stack.n(), outputs, inputs)?])
}

/// The shapes are wider than a tile, deeper than a step, as narrow as LoRA's ranks, and odd.
fn grouped_matmul(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for (rows_of_experts, shape, stored) in [
        (MANY_ROWS, [136, 72], DType::Bf16),
        (&[7, 0, 2], [131, 2115], DType::Bf16),
        (SOME_ROWS, [66, 128], case.dtype),
        (MANY_ROWS, [37, 51], DType::Bf16),
        (MANY_ROWS, [8, 264], DType::Bf16),
        (FEW_ROWS, [40, 520], DType::Bf16),
        (SOME_ROWS, [5, 43], DType::F32),
        (SOME_ROWS, [65, 64], DType::F16),
        (&[3], [1, 1], DType::Bf16),
    ] {
        outputs.extend(both_directions(case, rows_of_experts, shape, stored)?);
    }
    Ok(outputs)
}

/// An expert's matrix starts inside a group of NF4, and with the odd shape also inside a byte.
fn quantized_stack(case: &mut Case) -> Result<Vec<Buf>> {
    let rounded_to_f16 = Quantization::StoredNf4 { is_double: true, rounding: Rounding::F16 };
    let mut outputs = Vec::new();
    for kind in Quantization::LAYOUTS.into_iter().chain([rounded_to_f16]) {
        for (rows_of_experts, shape) in [(SOME_ROWS, [70, 160]), (&[1, 0, 2], [33, 288]), (SOME_ROWS, [65, 67])] {
            outputs.extend(both_directions(case, rows_of_experts, shape, DType::Quantized(kind))?);
        }
    }
    // At a real width, the CPU fills its room for a decoded row to the end.
    outputs.extend(both_directions(case, &[2], [64, 2048], DType::Quantized(Quantization::Nf4Double))?);
    Ok(outputs)
}

fn grouped_weight_grad(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for (rows_of_experts, widths) in [(MANY_ROWS, [8, 136]), (MANY_ROWS, [75, 5]), (SOME_ROWS, [16, 520])] {
        for accumulate in [false, true] {
            let offsets = offsets(case, rows_of_experts);
            let (_, [dy, x]) = case.side_by_side(rows_of_experts.iter().sum(), widths);
            let grad = case.floats([rows_of_experts.len() * dy.cols, x.cols], DType::F32, 4.0);
            let op = GroupedWeightGrad { offsets, dy, x, scale: case.pick(&[1.0, 0.5]), accumulate };
            case.device.grouped_weight_grad(&op, grad)?;
            outputs.push(grad);
        }
    }
    Ok(outputs)
}

fn combining(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for [tokens, top_k, width] in [[1, 1, 3], [19, 3, 75], [2, 8, 2056]] {
        let ExpertOrder { rows, .. } = sorted_order(case, tokens, 5, top_k)?;
        let [sorted] = case.activations([tokens * top_k, width]);
        let (grads, [_, grad]) = case.side_by_side(tokens * top_k, [8, width]);
        let [weighted, unweighted] = case.activations([tokens, width]);
        let weights = case.floats([tokens, top_k], DType::F32, 1.0);
        let d_weights = case.floats([tokens, top_k], DType::F32, 1.0);
        let accumulate = case.pick(&[false, true]);
        case.device.combine(weighted, sorted, rows, Some(weights), accumulate)?;
        case.device.combine(unweighted, sorted, rows, None, !accumulate)?;
        case.device.weigh_backward(grad, sorted, rows, weights, d_weights)?;
        outputs.extend([weighted, unweighted, grads, d_weights]);
    }
    Ok(outputs)
}

fn gated_rows(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for (shape, accumulate) in [([1, 3], false), ([19, 75], true), ([9, 2056], false)] {
        let [out, x, d_out] = case.activations(shape);
        let (gates, [_, gate]) = case.side_by_side(x.rows, [2, 1]);
        case.device.gate_rows(out, x, gate, accumulate)?;
        case.device.gate_rows_backward(x, gate, d_out)?;
        outputs.extend([out, x, gates]);
    }
    Ok(outputs)
}

fn transpose(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for ([rows, cols], accumulate) in [([1, 1], false), ([131, 5], true), ([33, 70], false)] {
        let x = case.floats([rows, cols], DType::F32, 2.0);
        let [out] = case.activations([cols, rows]);
        case.device.transpose(out, x, accumulate)?;
        outputs.push(out);
    }
    Ok(outputs)
}
