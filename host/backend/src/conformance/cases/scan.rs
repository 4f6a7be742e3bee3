//! The conformance cases of the short convolution, and of Mamba-2's scan.

use super::Entry;
use crate::conformance::Case;
use crate::{Buf, Conv, DType, MAX_SCAN_DIM, Result, Scan, ScanShape};

pub(super) const CASES: &[Entry] =
    &[("conv", 8, conv), ("scan and recur", 10, scan), ("scan of the widest heads", 1, widest_scan)];

/// Runs the convolution with and without its activation, on buffers that are ranges of columns.
fn conv(case: &mut Case) -> Result<Vec<Buf>> {
    let row_lens: &[usize] = case.pick(&[&[1][..], &[2, 1, 40, 3]]);
    let tokens = row_lens.iter().sum();
    let channels = case.pick(&[5, 1031]);
    let taps = case.pick(&[1, 3, 4]);
    let weight = case.floats([taps, channels], DType::F32, 1.0);
    let positions = case.positions(row_lens);
    let mut results = Vec::new();
    for silu in [true, false] {
        let margin = case.pick(&[0, 3]);
        let (_, [x, _]) = case.side_by_side(tokens, [channels, margin]);
        let (_, [_, d_out]) = case.side_by_side(tokens, [2 * margin, channels]);
        let (outputs, [out, dx]) = case.side_by_side(tokens, [channels; 2]);
        let bias = case.pick(&[true, false]).then(|| case.floats([1, channels], DType::F32, 1.0));
        let op = Conv { x, weight, bias, silu, positions };
        case.device.conv(&op, out)?;
        case.device.conv_backward(&op, d_out, dx)?;
        results.push(outputs);
    }
    Ok(results)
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
