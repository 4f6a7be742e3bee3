//! The conformance cases of the gated delta rule.

use super::Entry;
use crate::conformance::Case;
use crate::delta::SPAN;
use crate::{Buf, DType, DeltaRule, DeltaScan, DeltaShape, MAX_DELTA_DIM, Result};

pub(super) const CASES: &[Entry] = &[
    ("delta_scan", 1, awkward_shapes),
    ("delta_scan with heads of 128", 1, real_shapes),
    ("delta_scan from checkpoints", 1, several_spans),
    ("delta_scan with strong decays", 1, strong_decays),
    ("delta_scan with repeated keys", 1, repeated_keys),
];

/// Builds a shape from its key heads, value heads, key size and value size.
fn shape_of([key_heads, value_heads, key_dim, value_dim]: [usize; 4]) -> DeltaShape {
    DeltaShape { key_heads, value_heads, key_dim, value_dim }
}

/// Pushes random inputs. The first head remembers for hundreds of tokens, and each later one for fewer.
fn random_rule(case: &mut Case, shape: DeltaShape, row_lens: &[usize]) -> DeltaRule {
    let tokens = row_lens.iter().sum();
    let heads = shape.value_heads;
    let [qkv] = case.activations([tokens, shape.channels()]);
    let (_, [_, gates]) = case.side_by_side(tokens, [3, 2 * heads]);
    let rates: Vec<_> = (0..heads).map(|head| 1.2 * head as f32 - 5.0).collect();
    let a_log = case.converted([1, heads], DType::F32, &rates);
    let dt_bias = case.floats([1, heads], DType::F32, 1.0);
    DeltaRule { shape, qkv, gates, dt_bias, a_log }
}

/// Pushes a buffer that spoils whatever is computed from a part of it that was never written.
fn unwritten(case: &mut Case, shape: [usize; 2]) -> Buf {
    case.converted(shape, DType::F32, &vec![f32::NAN; shape[0] * shape[1]])
}

/// Runs all three operations. Each gradient is returned by itself, so that a large one hides no fault in a small one.
fn scan(case: &mut Case, rule: DeltaRule, row_lens: &[usize]) -> Result<Vec<Buf>> {
    let shape = rule.shape;
    let tokens = rule.qkv.rows;
    let [out, d_out, cached_out] = case.activations([tokens, shape.value_width()]);
    let [d_qkv] = case.activations(rule.qkv.shape());
    let (_, [d_gates, beside]) = case.side_by_side(tokens, [rule.gates.cols, 5]);
    let checkpoints = unwritten(case, shape.checkpoints(tokens));
    let positions = case.positions(row_lens);
    let scratch = unwritten(case, shape.scratch(tokens));
    let op = DeltaScan { rule, positions, checkpoints, scratch };
    case.device.delta_scan(&op, out)?;
    let scratch = unwritten(case, shape.scratch(tokens));
    case.device.delta_scan_backward(&DeltaScan { scratch, ..op }, d_out, d_qkv, d_gates)?;

    let states = case.floats([3, shape.state_len()], DType::F32, 1.0);
    let end = tokens.min(6) as u32;
    let runs = case.column(&[1, end, 0, 0, 1, 2]).with_cols(3);
    case.device.delta_scan_cached(&rule, runs, states, cached_out)?;

    let mut outputs = vec![out, checkpoints, cached_out, states];
    let [dq, dk, dv] = d_qkv.split_columns([shape.key_width(), shape.key_width(), shape.value_width()]);
    let [db, da] = d_gates.split_columns([shape.value_heads; 2]);
    for part in [dq, dk, dv, db, da, beside] {
        let [copy] = case.activations(part.shape());
        case.device.copy(copy, part)?;
        outputs.push(copy);
    }
    Ok(outputs)
}

fn random_scans(case: &mut Case, scans: &[([usize; 4], &[usize])]) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for (sizes, row_lens) in scans {
        let rule = random_rule(case, shape_of(*sizes), row_lens);
        outputs.extend(scan(case, rule, row_lens)?);
    }
    Ok(outputs)
}

/// Rows begin at the start of a chunk, in its middle and at its last token, and one reaches into three.
fn awkward_shapes(case: &mut Case) -> Result<Vec<Buf>> {
    random_scans(
        case,
        &[
            ([1, 1, 3, 1], &[1]),
            ([3, 3, 5, 7], &[7, 1, 33]),
            ([2, 4, 37, 18], &[64, 63, 9]),
            ([1, 2, 18, 41], &[20, 131]),
        ],
    )
}

/// Qwen3.5 has one, two or three value heads for each key head.
fn real_shapes(case: &mut Case) -> Result<Vec<Buf>> {
    const DIM: usize = MAX_DELTA_DIM;
    random_scans(case, &[([1, 2, DIM, DIM], &[3, 66]), ([1, 3, DIM, DIM], &[17])])
}

/// One row crosses both checkpoints, and the last span is a part of one chunk.
fn several_spans(case: &mut Case) -> Result<Vec<Buf>> {
    random_scans(case, &[([2, 4, 6, 3], &[SPAN - 30, SPAN + 41])])
}

/// Most tokens keep nearly all of the state, and some wipe it out: their log α is about -500.
fn strong_decays(case: &mut Case) -> Result<Vec<Buf>> {
    let row_lens = [150];
    let rule = random_rule(case, shape_of([1, 2, 16, 16]), &row_lens);
    let mut gates = Vec::new();
    for _ in 0..rule.gates.rows {
        gates.extend([(); 2].map(|()| case.pick(&[-100.0, -1.0, 2.0])));
        gates.push(case.pick(&[-7.0, -6.0, -5.0, -4.0, -3.0, 30.0]));
        gates.push(case.pick(&[-1.0, 0.0, 2.0]));
    }
    let gates = case.converted(rule.gates.shape(), case.dtype, &gates);
    let a_log = case.converted([1, 2], DType::F32, &[16_f32.ln(); 2]);
    scan(case, DeltaRule { gates, a_log, ..rule }, &row_lens)
}

/// Two keys recur with β close to one and next to no decay, so each update must cancel those before it. This is the
/// hardest system that a chunk can have to solve. The queries lie close to the keys.
fn repeated_keys(case: &mut Case) -> Result<Vec<Buf>> {
    const DIM: usize = 24;
    let row_lens = [140];
    let rule = random_rule(case, shape_of([1, 2, DIM, DIM]), &row_lens);
    let mut random = |count| Vec::from_iter((0..count).map(|_| case.random.next_u32() as f32 / 2_147_483_648.0 - 1.0));
    let keys = [random(DIM), random(DIM)];
    let mut qkv = Vec::new();
    let mut gates = Vec::new();
    for token in 0..row_lens[0] {
        let key = &keys[usize::from(token > 70 && token % 3 == 0)];
        qkv.extend(key.iter().zip(random(DIM)).map(|(key, noise)| key + 0.3 * noise));
        qkv.extend(key);
        qkv.extend(random(2 * DIM));
        gates.extend([12.0, 3.0, -2.0, -2.0]);
    }
    let qkv = case.converted(rule.qkv.shape(), case.dtype, &qkv);
    let gates = case.converted(rule.gates.shape(), case.dtype, &gates);
    scan(case, DeltaRule { qkv, gates, ..rule }, &row_lens)
}
