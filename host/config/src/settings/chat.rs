//! The sampling keys of `fthost chat`, and of a run that generates.

use fthost_types::Result;

use super::MAX_COUNT;
use crate::fields::Fields;

/// How `fthost chat` and a run that generates sample their replies.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatSettings {
    /// The divisor of the logits (`temperature`, default 0.95). Zero is greedy decoding, which `do_sample: false` also
    /// selects.
    pub temperature: f64,
    /// The probability mass for nucleus sampling (`top_p`, default 0.7).
    pub top_p: f64,
    /// The number of likeliest tokens to sample from (`top_k`, default 50). Both 0 and -1 allow all tokens.
    pub top_k: i64,
    /// The most tokens in one reply (`max_new_tokens`, default 1024).
    pub max_new_tokens: usize,
    /// The words that name `repetition_penalty` or `num_beams`, if either is not 1. Sampling cannot follow these keys,
    /// so whatever samples refuses them.
    pub unsupported: Option<&'static str>,
}

impl ChatSettings {
    pub(super) fn read(fields: &mut Fields) -> Result<Self> {
        let temperature = fields.non_negative("temperature")?.unwrap_or(0.95);
        let has_penalty = fields.positive("repetition_penalty")?.is_some_and(|penalty| penalty != 1.0);
        let has_beam_search = fields.positive("num_beams")?.is_some_and(|beams| beams != 1.0);
        let unsupported = match (has_penalty, has_beam_search) {
            (true, true) => Some("each of repetition_penalty and num_beams"),
            (true, false) => Some("repetition_penalty"),
            (false, true) => Some("num_beams"),
            (false, false) => None,
        };
        let do_sample = fields.switch("do_sample")?.unwrap_or(true);
        Ok(Self {
            temperature: if do_sample { temperature } else { 0.0 },
            top_p: fields.number("top_p", "a number above 0, and at most 1", |p| p > 0.0 && p <= 1.0)?.unwrap_or(0.7),
            top_k: fields.whole("top_k", -1..=MAX_COUNT)?.unwrap_or(50),
            max_new_tokens: fields.whole("max_new_tokens", 1..=MAX_COUNT)?.unwrap_or(1024),
            unsupported,
        })
    }
}
