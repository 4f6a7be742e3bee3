//! Checks a trainer's arguments whole, before any part of them reaches its worker.

use std::collections::BTreeMap;
use std::ops::Range;

use fthost_protocol::{GuestLogEntry, LoggedText, MAX_IDS_PER_CALLED_TOKEN, TrainerInfo};
use fthost_types::{AdamWConfig, Bytes, Error, Policy, Reason, Result, SamplingOptions, WeightedExample};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What one call may hold. Field names are keys of `limits` in `trainer.info`.
#[derive(Clone, Copy, Serialize)]
pub struct CallLimits {
    /// The most bytes in all of a call's arguments, and in what `examples` or `score-tokens` returns.
    pub call_bytes: usize,
    /// The most bytes in a text or a chat to encode.
    pub text_bytes: usize,
    /// The most tokens to decode.
    pub decode_tokens: usize,
    /// The most tokens that one call of `sample` could generate.
    pub sample_tokens: usize,
    /// The most entries in the sampling option `stop`.
    pub stops: usize,
    /// The most bytes in each text of `stop`.
    pub stop_bytes: usize,
    /// The most metrics and texts in one log entry. A list of texts counts once.
    pub log_keys: usize,
    /// The most texts in one log entry, over all its lists.
    pub log_texts: usize,
    /// The most bytes in one log entry, as JSON.
    pub log_bytes: usize,
    /// The most likeliest ids that `score-tokens` returns for each token.
    pub top_k: usize,
    /// The most targets that each token of a soft example may have.
    pub targets_per_token: usize,
    /// The most snapshots that a trainer holds at once.
    pub snapshots: usize,
}

pub const CALL_LIMITS: CallLimits = CallLimits {
    call_bytes: 128 << 20,
    text_bytes: 1 << 20,
    decode_tokens: 1 << 17,
    sample_tokens: 1 << 24,
    stops: 64,
    stop_bytes: 256,
    log_keys: 64,
    log_texts: 1 << 14,
    log_bytes: 1 << 20,
    top_k: MAX_IDS_PER_CALLED_TOKEN,
    targets_per_token: MAX_IDS_PER_CALLED_TOKEN,
    snapshots: 32,
};

/// The most bytes in a call's options or a path.
const MAX_SHORT_TEXT: usize = 64 << 10;
/// The most bytes in the name of a metric.
const MAX_LOG_KEY: usize = 64;
/// JSON has no number that is not finite, so released Rust and C SDKs send one as such a text, for the host to refuse.
const NOT_FINITE_SPELLINGS: [&str; 5] = ["NaN", "nan", "-nan", "inf", "-inf"];

pub(crate) fn bad_argument(message: impl Into<String>) -> Error {
    Error::invalid(Reason::BadArgument, message)
}

pub(crate) fn require(condition: bool, message: impl FnOnce() -> String) -> Result<()> {
    if condition { Ok(()) } else { Err(bad_argument(message())) }
}

/// Fails if `text` has more than `limit` bytes. The error calls it `name`.
pub(crate) fn check_length(name: &str, text: &str, limit: usize) -> Result<()> {
    if text.len() > limit {
        let message = format!("{name} is longer than the limit of {}", Bytes::from(limit));
        return Err(Error::invalid(Reason::TooLarge, message));
    }
    Ok(())
}

/// Returns `dir` if it is neither empty nor too long. The worker checks it against the grants.
pub(crate) fn checked_dir(dir: String) -> Result<String> {
    check_length("dir", &dir, MAX_SHORT_TEXT)?;
    require(!dir.is_empty(), || "dir is empty; name a folder".to_owned())?;
    Ok(dir)
}

/// Checks each item of a list that may not be empty, and names the first that is wrong.
pub(crate) fn check_each<T>(name: &str, items: &[T], check: impl Fn(&T) -> Result<()>) -> Result<()> {
    require(!items.is_empty(), || format!("{name} is empty"))?;
    for (index, item) in items.iter().enumerate() {
        check(item).map_err(|error| Error { index: Some(index), ..error.at(format_args!("{name}[{index}]")) })?;
    }
    Ok(())
}

/// Checks that every token is in the model's vocabulary.
pub(crate) fn check_token_ids(tokens: &[u32], info: &TrainerInfo) -> Result<()> {
    if let Some(index) = tokens.iter().position(|id| *id as usize >= info.vocab_size) {
        let message = format!("tokens[{index}] is {}; expected an id below {}", tokens[index], info.vocab_size);
        return Err(Error { index: Some(index), ..bad_argument(message) });
    }
    Ok(())
}

/// Checks the length and the tokens of a sequence that the model is to read.
pub(crate) fn check_sequence(tokens: &[u32], info: &TrainerInfo) -> Result<()> {
    let len = tokens.len();
    let cutoff_len = info.cutoff_len;
    require((1..=cutoff_len).contains(&len), || {
        format!("has {len} tokens; expected 1 to cutoff_len, which is {cutoff_len}")
    })?;
    check_token_ids(tokens, info)
}

/// Checks the `weights` of a sequence, which has `per_token` of them for each token.
pub(crate) fn check_weights(weights: &[f32], per_token: usize) -> Result<()> {
    if let Some(index) = weights.iter().take(per_token).position(|weight| *weight != 0.0) {
        let found = format!("weights[{index}] is {}", weights[index]);
        return Err(bad_argument(format!("{found}; expected 0, since nothing predicts the first token")));
    }
    if let Some(index) = weights.iter().position(|weight| !weight.is_finite()) {
        return Err(bad_argument(format!("weights[{index}] is {}; expected a finite number", weights[index])));
    }
    Ok(())
}

pub(crate) fn check_example(WeightedExample { tokens, weights }: &WeightedExample, info: &TrainerInfo) -> Result<()> {
    require(tokens.len() == weights.len(), || {
        format!("has {} tokens and {} weights; expected as many of each", tokens.len(), weights.len())
    })?;
    check_sequence(tokens, info)?;
    check_weights(weights, 1)
}

pub(crate) fn check_batch(batch: &[WeightedExample], info: &TrainerInfo) -> Result<()> {
    check_each("batch", batch, |example| check_example(example, info))
}

pub(crate) fn check_prompts(prompts: &[Vec<u32>], info: &TrainerInfo) -> Result<()> {
    check_each("prompts", prompts, |tokens| check_sequence(tokens, info))
}

/// Parses a call's options, which are a JSON object. A blank text stands for the empty object.
pub(crate) fn parse_options<T: DeserializeOwned>(text: &str) -> Result<T> {
    check_length("options", text, MAX_SHORT_TEXT)?;
    let text = if text.trim().is_empty() { "{}" } else { text };
    require(text.trim_start().starts_with('{'), || "options: expected a JSON object".to_owned())?;
    parse_json(text).map_err(|cause| bad_argument(format!("options: {cause}")))
}

/// Parses all of `json`. The error names the key that is wrong.
fn parse_json<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    let mut reader = serde_json::Deserializer::from_str(json);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|cause| cause.to_string())?;
    reader.end().map_err(|cause| cause.to_string())?;
    Ok(value)
}

/// Returns the temperature, which is 1 by default. Only sampling allows zero, for greedy decoding.
pub(crate) fn checked_temperature(given: Option<f32>, allows_greedy: bool) -> Result<f32> {
    let temperature = given.unwrap_or(1.0);
    let is_valid = (1e-6..=1e6).contains(&temperature) || (allows_greedy && temperature == 0.0);
    let or_zero = if allows_greedy { ", or 0" } else { "" };
    require(is_valid, || format!("options: temperature is {temperature}; expected 1e-6 to 1e6{or_zero}"))?;
    Ok(temperature)
}

/// The policies that every trainer has. No snapshot may take one of these names.
pub(crate) const BUILT_IN_POLICIES: [(&str, Policy); 3] =
    [("current", Policy::Current), ("initial", Policy::Initial), ("base", Policy::Base)];

/// Finds the policy that the option `key` names.
pub(crate) fn find_policy(key: &str, name: &str, info: &TrainerInfo) -> Result<Policy> {
    let snapshots = info.snapshots.iter().enumerate().map(|(index, name)| (name.as_str(), Policy::Snapshot(index)));
    let policies: Vec<_> = BUILT_IN_POLICIES.into_iter().chain(snapshots).collect();
    policies.iter().find(|(known, _)| *known == name).map(|(_, policy)| *policy).ok_or_else(|| {
        let names: Vec<_> = policies.iter().map(|(name, _)| *name).collect();
        let expected = format!("one of {}, or take a snapshot of that name first", names.join(", "));
        bad_argument(format!("options: {key} is {name:?}; expected {expected}"))
    })
}

/// Returns the policy that the option `policy` names, which is the current one by default.
pub(crate) fn checked_policy(given: Option<String>, info: &TrainerInfo) -> Result<Policy> {
    given.map_or(Ok(Policy::Current), |name| find_policy("policy", &name, info))
}

/// The options of `log_probs`, with their defaults filled in.
pub(crate) struct LogProbsOptions {
    pub temperature: f32,
    pub policy: Policy,
}

pub(crate) fn parse_log_probs_options(text: &str, info: &TrainerInfo) -> Result<LogProbsOptions> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        temperature: Option<f32>,
        policy: Option<String>,
    }
    let given: Options = parse_options(text)?;
    let temperature = checked_temperature(given.temperature, false)?;
    Ok(LogProbsOptions { temperature, policy: checked_policy(given.policy, info)? })
}

/// Parses the options of `forward_backward`, of which the temperature is the only one.
pub(crate) fn parse_training_temperature(text: &str) -> Result<f32> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        temperature: Option<f32>,
    }
    let given: Options = parse_options(text)?;
    checked_temperature(given.temperature, false)
}

pub(crate) fn parse_sampling_options(text: &str, info: &TrainerInfo) -> Result<SamplingOptions> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a text or a token id")]
    enum Stop {
        Id(u32),
        Text(String),
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        max_new_tokens: Option<usize>,
        temperature: Option<f32>,
        top_k: Option<i64>,
        top_p: Option<f32>,
        seed: Option<u64>,
        policy: Option<String>,
        stop: Option<Vec<Stop>>,
    }
    let given: Options = parse_options(text)?;
    let top_k = given.top_k.unwrap_or(0);
    let top_p = given.top_p.unwrap_or(1.0);
    require(given.max_new_tokens != Some(0), || "options: max_new_tokens is 0; expected at least 1".to_owned())?;
    require(top_k >= -1, || format!("options: top_k is {top_k}; expected a count, or 0 or -1 for no limit"))?;
    require(top_p > 0.0 && top_p <= 1.0, || format!("options: top_p is {top_p}; expected above 0, and at most 1"))?;

    let mut stop_ids = Vec::new();
    let mut stop_texts = Vec::new();
    let CallLimits { stops, stop_bytes, .. } = CALL_LIMITS;
    let listed = given.stop.unwrap_or_else(|| info.stop_token_ids.iter().copied().map(Stop::Id).collect());
    require(listed.len() <= stops, || format!("options: stop has more than the limit of {stops} entries"))?;
    for (index, stop) in listed.into_iter().enumerate() {
        match stop {
            Stop::Id(id) if (id as usize) < info.vocab_size => stop_ids.push(id),
            Stop::Text(text) if (1..=stop_bytes).contains(&text.len()) => stop_texts.push(text),
            _ => {
                let expected = format!("an id below {}, or a text of 1 to {stop_bytes} bytes", info.vocab_size);
                return Err(Error {
                    index: Some(index),
                    ..bad_argument(format!("options: stop[{index}] is out of range; expected {expected}"))
                });
            }
        }
    }
    Ok(SamplingOptions {
        max_new_tokens: given.max_new_tokens.unwrap_or(usize::MAX).min(info.cutoff_len),
        temperature: checked_temperature(given.temperature, true)?,
        top_k: usize::try_from(top_k).ok().filter(|count| *count > 0),
        top_p,
        seed: given.seed,
        policy: checked_policy(given.policy, info)?,
        stop_ids,
        stop_texts,
        streams: false,
    })
}

pub(crate) fn check_adamw(adamw: &AdamWConfig) -> Result<()> {
    let AdamWConfig { learning_rate, betas: [beta1, beta2], epsilon, weight_decay, max_grad_norm } = *adamw;
    let check = |name: &str, found: f64, range: Range<f64>, expected: &str| {
        require(range.contains(&found), || format!("{name} is {found}; expected a finite number that is {expected}"))
    };
    // The optimizer computes in f32, so each value must be finite, and a positive one not zero, in that type too.
    let max = f64::from(f32::MAX);
    let min_positive = f64::from(f32::MIN_POSITIVE);
    check("learning-rate", learning_rate, 0.0..max, "at least 0")?;
    check("beta1", beta1, 0.0..1.0, "at least 0 and below 1")?;
    check("beta2", beta2, 0.0..1.0, "at least 0 and below 1")?;
    check("epsilon", epsilon, min_positive..max, "above 0")?;
    check("weight-decay", weight_decay, 0.0..max, "at least 0")?;
    if let Some(max_grad_norm) = max_grad_norm {
        check("max-grad-norm", max_grad_norm, min_positive..max, "above 0, or none")?;
    }
    Ok(())
}

/// Parses a log entry, which is a JSON object from names to numbers, texts and lists of texts.
pub(crate) fn parse_log_entry(json: &str) -> Result<GuestLogEntry> {
    #[derive(Deserialize)]
    #[serde(untagged, deny_unknown_fields, expecting = "expected a finite number, a text or a list of texts")]
    enum Logged {
        Number(f64),
        Text(LoggedText),
        /// This form can hold any text, even one of the [`NOT_FINITE_SPELLINGS`].
        Marked {
            text: String,
        },
    }
    check_length("entry", json, CALL_LIMITS.log_bytes)?;
    let values: BTreeMap<String, Logged> = parse_json(json).map_err(|cause| bad_argument(format!("entry: {cause}")))?;
    let max_keys = CALL_LIMITS.log_keys;
    let fits = values.len() <= max_keys && values.keys().all(|key| (1..=MAX_LOG_KEY).contains(&key.len()));
    require(fits, || format!("entry: expected at most {max_keys} keys, each of 1 to {MAX_LOG_KEY} bytes"))?;
    for reserved in ["current_steps", "elapsed_time"] {
        require(!values.contains_key(reserved), || format!("entry: the log has a key {reserved} of its own"))?;
    }
    if let Some(step) = values.get("step") {
        let is_whole = matches!(step, Logged::Number(step) if (0.0..1e15).contains(step) && step.fract() == 0.0);
        require(is_whole, || "entry: step is not a whole number".to_owned())?;
    }
    let mut entry = GuestLogEntry::default();
    for (name, value) in values {
        match value {
            Logged::Number(number) => _ = entry.metrics.insert(name, number),
            Logged::Text(LoggedText::One(text)) if NOT_FINITE_SPELLINGS.contains(&text.as_str()) => {
                return Err(bad_argument(format!("entry: {name} is {text}; expected a finite number")));
            }
            Logged::Text(text) => _ = entry.texts.insert(name, text),
            Logged::Marked { text } => _ = entry.texts.insert(name, LoggedText::One(text)),
        }
    }
    let texts: usize = entry.texts.values().map(|text| text.as_slice().len()).sum();
    let limit = CALL_LIMITS.log_texts;
    if texts > limit {
        let message = format!("entry: has {texts} texts, and the limit is {limit}; log them in several entries");
        return Err(Error::invalid(Reason::TooLarge, message));
    }
    Ok(entry)
}
