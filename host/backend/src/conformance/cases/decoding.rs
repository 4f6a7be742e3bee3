//! The conformance cases of the operations that only sampling uses.

use super::Entry;
use crate::conformance::Case;
use crate::{Buf, CachedAttention, DType, Result, SampleTokens};

pub(super) const CASES: &[Entry] = &[("attend_cached", 8, attend_cached), ("draw", 12, sample_tokens)];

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
