//! The conformance cases of the operations that only sampling uses.

use super::Entry;
use super::attention::Scoring;
use crate::conformance::Case;
use crate::{Buf, CachedAttention, DType, MAX_HEAD_DIM, MAX_SAMPLING_VOCAB, NewestKv, Result, SampleTokens};

pub(super) const CASES: &[Entry] = &[
    ("attend_cached", 2, attend_cached),
    ("attend_cached over a long context", 1, attend_over_long_context),
    ("attend_cached for many sequences", 1, attend_for_many_sequences),
    ("attend_cached with heads of up to 512", 1, attend_with_wide_heads),
    ("attend_cached with sinks and other scales", 1, attend_with_sinks_and_scales),
    ("attend_cached without appending", 1, attend_without_appending),
    ("gather with strides", 2, gather_with_strides),
    ("draw", 12, sample_tokens),
    ("draw among close and equal logits", 2, sample_among_close_logits),
    ("draw from large vocabularies", 1, sample_from_large_vocabularies),
];

/// The size of a head, and the numbers of query heads and KV heads.
type Heads = [usize; 3];

/// Two sequences share a prompt, and one has a single token. On a GPU, the first fills one split exactly, and the
/// second has a second split.
const SPANS: [[u32; 4]; 3] = [[20, 221, 230, 285], [20, 221, 290, 365], [225, 225, 3, 4]];

/// Appends and attends, with the usual scale and no sinks.
fn attend(case: &mut Case, heads: Heads, spans: &[[u32; 4]], window: Option<usize>) -> Result<Vec<Buf>> {
    attend_with(case, heads, spans, |op| CachedAttention { window, ..op })
}

/// Attends for sequences with these spans, after `change` has adjusted the operation. Returns each sequence's output by
/// itself, since a long one's is much smaller than a short one's, and then the two caches.
fn attend_with(
    case: &mut Case,
    heads: Heads,
    spans: &[[u32; 4]],
    change: impl FnOnce(CachedAttention) -> CachedAttention,
) -> Result<Vec<Buf>> {
    let [head_dim, heads, kv_heads] = heads;
    let sequences = spans.len();
    let slots = spans.as_flattened().iter().max().map_or(0, |end| *end as usize);
    let longest = spans.iter().map(|span| span[1] - span[0] + span[3] - span[2]).max().unwrap_or(0) as usize;
    // Each of the three has a stride of its own.
    let gap = case.pick(&[8, 3]);
    let (_, [_, q]) = case.side_by_side(sequences, [gap, heads * head_dim]);
    let (_, [k, _]) = case.side_by_side(sequences, [kv_heads * head_dim, 16]);
    let (_, [_, v, _]) = case.side_by_side(sequences, [gap, kv_heads * head_dim, 24]);
    let [out] = case.activations(q.shape());
    let [keys, values] = case.activations([slots, kv_heads * head_dim]);
    let spans = case.column(spans.as_flattened()).with_cols(4);
    let newest = Some(NewestKv { k, v });
    let Scoring { scale, sinks } = Scoring::usual(head_dim);
    let op = CachedAttention { q, newest, keys, values, spans, longest, head_dim, scale, sinks, window: None };
    case.device.attend_cached(&change(op), out)?;
    Ok((0..sequences).map(|row| out.slice(row..row + 1)).chain([keys, values]).collect())
}

/// The shapes reach every kernel that a GPU has for heads of up to 256, with groups that take one block and several.
fn attend_cached(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for heads in [[6, 50, 1], [37, 2, 2], [8, 6, 2], [64, 1, 1], [96, 7, 1], [128, 4, 2], [72, 19, 1], [256, 9, 1]] {
        let window = case.pick(&[None, None, Some(5), Some(60), Some(257)]);
        outputs.extend(attend(case, heads, &SPANS, window)?);
    }
    Ok(outputs)
}

fn attend_with_wide_heads(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = attend(case, [MAX_HEAD_DIM, 10, 2], &SPANS, None)?;
    outputs.extend(attend(case, [259, 2, 1], &SPANS, Some(30))?);
    Ok(outputs)
}

fn attend_with_sinks_and_scales(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for (sizes @ [head_dim, heads, _], scale) in [([64, 16, 2], 0.125), ([4, 102, 2], 1.0), ([300, 6, 1], 0.04)] {
        let sinks = Scoring::with_sinks(case, heads, head_dim).sinks;
        outputs.extend(attend_with(case, sizes, &SPANS, |op| CachedAttention { scale, sinks, ..op })?);
    }
    // The exponential of the first sink overflows, and that of the second is zero.
    let sinks = Some(case.converted([1, 2], DType::F32, &[100.0, -200.0]));
    outputs.extend(attend_with(case, [8, 2, 1], &SPANS, |op| CachedAttention { sinks, ..op })?);
    Ok(outputs)
}

fn attend_without_appending(case: &mut Case) -> Result<Vec<Buf>> {
    let mut outputs = Vec::new();
    for heads in [[64, 4, 2], [22, 3, 1]] {
        outputs.extend(attend_with(case, heads, &SPANS, |op| CachedAttention { newest: None, ..op })?);
    }
    Ok(outputs)
}

/// One sequence has more keys than a GPU's most splits hold at their shortest.
fn attend_over_long_context(case: &mut Case) -> Result<Vec<Buf>> {
    attend(case, [16, 2, 1], &[[0, 8000, 8100, 8700], [0, 700, 8000, 8001]], None)
}

/// A GPU's scratch does not hold the partial results of all these sequences at once, were they all as long as the last.
fn attend_for_many_sequences(case: &mut Case) -> Result<Vec<Buf>> {
    let mut spans: Vec<_> = (0..33).map(|sequence| [0, sequence % 3, 10 + sequence, 11 + sequence]).collect();
    spans.push([0, 3, 50, 310]);
    let [q, out] = case.activations([spans.len(), 64 * 256]);
    let [k, v] = case.activations([spans.len(), 256]);
    let [keys, values] = case.activations([310, 256]);
    let spans = case.column(spans.as_flattened()).with_cols(4);
    let newest = Some(NewestKv { k, v });
    let Scoring { scale, sinks } = Scoring::usual(256);
    let op =
        CachedAttention { q, newest, keys, values, spans, longest: 8192, head_dim: 256, scale, sinks, window: None };
    case.device.attend_cached(&op, out)?;
    Ok(vec![out, keys, values])
}

/// The cache of a convolution gathers from a range of a projection's columns, and into one.
fn gather_with_strides(case: &mut Case) -> Result<Vec<Buf>> {
    let cols = case.pick(&[5, 72]);
    let (_, [_, table]) = case.side_by_side(30, [8, cols]);
    let (whole, [out, _]) = case.side_by_side(11, [cols, 3]);
    let ids = case.ids(11, 30);
    case.device.gather(out, table, ids)?;
    Ok(vec![whole])
}

/// Samples, and returns each value by itself, so that a large id does not widen the tolerance for the others.
fn sample(case: &mut Case, op: &SampleTokens) -> Result<Vec<Buf>> {
    let out = case.floats([op.logits.rows, 2], DType::F32, 1.0);
    case.device.sample_tokens(op, out)?;
    Ok((0..out.elements()).map(|at| out.with_cols(1).slice(at..at + 1)).collect())
}

fn sample_tokens(case: &mut Case) -> Result<Vec<Buf>> {
    let [vocab, allowed] = case.pick(&[[3, 3], [40, 9], [1301, 1200], [4700, 4611]]);
    let uniforms = case.converted([5, 1], DType::F32, &[0.0, 0.21, 0.5, 0.77, 0.99]);
    let logits = case.floats([5, vocab], DType::F32, 6.0);
    let temperature = case.pick(&[0.0, 0.6, 1.0, 3.0]);
    let top_k = case.pick(&[None, Some(7), Some(300)]);
    let top_p = case.pick(&[1.0, 0.8]);
    sample(case, &SampleTokens { logits, uniforms, allowed, temperature, top_k, top_p })
}

/// The largest weights differ only in their lowest bits, and come in equal threes, so a threshold must be exact and
/// must keep each three together. The others are so small that they are zero. Each kept weight is about as likely as
/// any other, so keeping three too many or too few changes the ids that are drawn.
fn sample_among_close_logits(case: &mut Case) -> Result<Vec<Buf>> {
    const VOCAB: usize = 701;
    let uniforms = case.converted([4, 1], DType::F32, &[0.02, 0.37, 0.64, 0.98]);
    let mut logits = vec![-200.0; 4 * VOCAB];
    for row in logits.chunks_mut(VOCAB) {
        let first = case.random.next_u32() as usize % VOCAB;
        for rank in 0..24 {
            row[(first + 257 * rank) % VOCAB] = -4e-7 * (rank / 3) as f32;
        }
    }
    let logits = case.converted([4, VOCAB], DType::F32, &logits);
    let mut outputs = Vec::new();
    for (top_k, top_p) in [(Some(1), 1.0), (Some(7), 1.0), (Some(12), 0.6), (None, 0.45), (Some(30), 1.0)] {
        let op = SampleTokens { logits, uniforms, allowed: VOCAB, temperature: 1.0, top_k, top_p };
        outputs.extend(sample(case, &op)?);
    }
    Ok(outputs)
}

/// The first sizes are Gemma 3's. A few likely ids lie at the start, around 2¹⁸ and at the end, since a CPU keeps only
/// the weights before about 2¹⁸. The padding has the highest logit of all.
fn sample_from_large_vocabularies(case: &mut Case) -> Result<Vec<Buf>> {
    let gemma_draws = [(0.0, None, 1.0, 0.0), (1.0, Some(6), 0.9, 0.55), (0.7, None, 1.0, 0.3)];
    let widest_draws = [(1.0, None, 1.0, 0.95)];
    let sizes = [(262_208, 262_145, &gemma_draws[..]), (MAX_SAMPLING_VOCAB, MAX_SAMPLING_VOCAB - 3, &widest_draws)];
    let mut outputs = Vec::new();
    for (vocab, allowed, draws) in sizes {
        let mut logits: Vec<f32> = (0..vocab).map(|id| -30.0 - (id % 97) as f32 / 50.0).collect();
        let likely = [(11, 0.5), (90_000, -1.0), (257_700, 0.4), (258_900, -0.5), (259_500, 0.3), (260_800, 0.2)];
        for (id, logit) in likely.into_iter().chain([(261_900, -0.2), (allowed - 1, 0.9), (allowed + 1, 2.0)]) {
            logits[id] = logit;
        }
        let logits = case.converted([1, vocab], DType::F32, &logits);
        for &(temperature, top_k, top_p, uniform) in draws {
            let uniforms = case.converted([1, 1], DType::F32, &[uniform]);
            outputs.extend(sample(case, &SampleTokens { logits, uniforms, allowed, temperature, top_k, top_p })?);
        }
    }
    Ok(outputs)
}
