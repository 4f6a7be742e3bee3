//! Checks a trainer's arguments whole, before any part of them reaches its worker.

use std::collections::BTreeMap;

use fthost_protocol::TrainerInfo;
use fthost_types::{AdamWConfig, Bytes, Error, Policy, Reason, Result, SamplingOptions, WeightedExample};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What one call may hold. Field names are keys of `limits` in `trainer.info`.
#[derive(Clone, Copy, Serialize)]
pub struct CallLimits {
    /// Of all its arguments, and of the rows that `examples` returns.
    pub call_bytes: usize,
    /// Of a text or a chat to encode.
    pub text_bytes: usize,
    pub decode_tokens: usize,
    /// The most that one call of `sample` could give.
    pub sample_tokens: usize,
    pub stops: usize,
    pub stop_bytes: usize,
    pub log_keys: usize,
}

pub const CALL_LIMITS: CallLimits = CallLimits {
    call_bytes: 128 << 20,
    text_bytes: 1 << 20,
    decode_tokens: 1 << 17,
    sample_tokens: 1 << 24,
    stops: 64,
    stop_bytes: 256,
    log_keys: 64,
};

/// Of options, a log entry or a path.
const MAX_SHORT_TEXT: usize = 64 << 10;
const MAX_LOG_KEY: usize = 64;

pub(crate) fn bad_argument(message: impl Into<String>) -> Error {
    Error::invalid(Reason::BadArgument, message)
}

fn require(holds: bool, complaint: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(bad_argument(complaint())) }
}

pub(crate) fn within(what: &str, text: &str, limit: usize) -> Result<()> {
    match text.len() <= limit {
        true => Ok(()),
        false => {
            Err(Error::invalid(Reason::TooLarge, format!("{what} is longer than the limit of {}", Bytes::from(limit))))
        }
    }
}

pub(crate) fn path(dir: String) -> Result<String> {
    within("dir", &dir, MAX_SHORT_TEXT)?;
    require(!dir.is_empty(), || "dir is empty; name a folder".to_owned()).map(|()| dir)
}

/// Checks each item of a list that may not be empty, and names the first that is wrong.
fn each<T>(name: &str, items: &[T], check: impl Fn(&T) -> Result<()>) -> Result<()> {
    require(!items.is_empty(), || format!("{name} is empty"))?;
    let placed = |(index, item)| {
        check(item).map_err(|error| Error { index: Some(index), ..error.at(format_args!("{name}[{index}]")) })
    };
    items.iter().enumerate().try_for_each(placed)
}

pub(crate) fn ids(tokens: &[u32], info: &TrainerInfo) -> Result<()> {
    match tokens.iter().enumerate().find(|(_, id)| **id as usize >= info.vocab_size) {
        Some((at, id)) => Err(Error {
            index: Some(at),
            ..bad_argument(format!("tokens[{at}] is {id}; expected an id below {}", info.vocab_size))
        }),
        None => Ok(()),
    }
}

fn sequence(tokens: &[u32], info: &TrainerInfo) -> Result<()> {
    let len = tokens.len();
    let most = info.cutoff_len;
    require((1..=most).contains(&len), || format!("has {len} tokens; expected 1 to cutoff_len, which is {most}"))?;
    ids(tokens, info)
}

pub(crate) fn batch(batch: &[WeightedExample], info: &TrainerInfo) -> Result<()> {
    each("batch", batch, |WeightedExample { tokens, weights }| {
        require(tokens.len() == weights.len(), || {
            format!("has {} tokens and {} weights; expected as many of each", tokens.len(), weights.len())
        })?;
        sequence(tokens, info)?;
        match weights.iter().enumerate().find(|(at, weight)| !weight.is_finite() || (*at == 0 && **weight != 0.0)) {
            Some((0, weight)) => {
                Err(bad_argument(format!("weights[0] is {weight}; expected 0, since nothing predicts the first token")))
            }
            Some((at, weight)) => Err(bad_argument(format!("weights[{at}] is {weight}; expected a finite number"))),
            None => Ok(()),
        }
    })
}

pub(crate) fn prompts(prompts: &[Vec<u32>], info: &TrainerInfo) -> Result<()> {
    each("prompts", prompts, |tokens| sequence(tokens, info))
}

fn options<T: DeserializeOwned>(text: &str) -> Result<T> {
    within("options", text, MAX_SHORT_TEXT)?;
    let text = if text.trim().is_empty() { "{}" } else { text };
    require(text.trim_start().starts_with('{'), || "options: expected a JSON object".to_owned())?;
    whole(text).map_err(|cause| bad_argument(format!("options: {cause}")))
}

/// The error names the key that is wrong.
fn whole<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    let mut reader = serde_json::Deserializer::from_str(json);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|cause| cause.to_string())?;
    reader.end().map(|()| value).map_err(|cause| cause.to_string())
}

fn temperature(given: Option<f32>, zero_is_greedy: bool) -> Result<f32> {
    let found = given.unwrap_or(1.0);
    let valid = (1e-6..=1e6).contains(&found) || (zero_is_greedy && found == 0.0);
    require(valid, || {
        format!("options: temperature is {found}; expected 1e-6 to 1e6{}", if zero_is_greedy { ", or 0" } else { "" })
    })?;
    Ok(found)
}

pub(crate) fn scoring(text: &str) -> Result<(f32, Policy)> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        temperature: Option<f32>,
        policy: Option<Policy>,
    }
    let given: Options = options(text)?;
    Ok((temperature(given.temperature, false)?, given.policy.unwrap_or_default()))
}

pub(crate) fn training(text: &str) -> Result<f32> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        temperature: Option<f32>,
    }
    temperature(options::<Options>(text)?.temperature, false)
}

pub(crate) fn sampling(text: &str, info: &TrainerInfo) -> Result<SamplingOptions> {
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
        policy: Option<Policy>,
        stop: Option<Vec<Stop>>,
    }
    let given: Options = options(text)?;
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
    for (at, stop) in listed.into_iter().enumerate() {
        match stop {
            Stop::Id(id) if (id as usize) < info.vocab_size => stop_ids.push(id),
            Stop::Text(text) if (1..=stop_bytes).contains(&text.len()) => stop_texts.push(text),
            _ => {
                let expected = format!("an id below {}, or a text of 1 to {stop_bytes} bytes", info.vocab_size);
                return Err(Error {
                    index: Some(at),
                    ..bad_argument(format!("options: stop[{at}] is out of range; expected {expected}"))
                });
            }
        }
    }
    Ok(SamplingOptions {
        max_new_tokens: given.max_new_tokens.unwrap_or(usize::MAX).min(info.cutoff_len),
        temperature: temperature(given.temperature, true)?,
        top_k: usize::try_from(top_k).ok().filter(|count| *count > 0),
        top_p,
        seed: given.seed,
        policy: given.policy.unwrap_or_default(),
        stop_ids,
        stop_texts,
        streams: false,
    })
}

pub(crate) fn update(update: &AdamWConfig) -> Result<()> {
    let AdamWConfig { learning_rate, betas: [beta1, beta2], epsilon, weight_decay, max_grad_norm } = *update;
    let largest = f64::from(f32::MAX);
    let least = f64::from(f32::MIN_POSITIVE);
    let fields = [
        ("learning-rate", learning_rate, 0.0..largest, "at least 0"),
        ("beta1", beta1, 0.0..1.0, "at least 0 and below 1"),
        ("beta2", beta2, 0.0..1.0, "at least 0 and below 1"),
        ("epsilon", epsilon, least..largest, "above 0"),
        ("weight-decay", weight_decay, 0.0..largest, "at least 0"),
        ("max-grad-norm", max_grad_norm.unwrap_or(1.0), least..largest, "above 0, or none"),
    ];
    fields.into_iter().try_for_each(|(name, found, range, expected)| {
        require(range.contains(&found), || format!("{name} is {found}; expected a finite number that is {expected}"))
    })
}

pub(crate) fn metrics(entry: &str) -> Result<BTreeMap<String, f64>> {
    within("entry", entry, MAX_SHORT_TEXT)?;
    let metrics: BTreeMap<String, f64> = whole(entry)
        .map_err(|cause| bad_argument(format!("entry: {cause}; expected a JSON object of finite numbers")))?;
    let most = CALL_LIMITS.log_keys;
    let fits = metrics.len() <= most && metrics.keys().all(|key| (1..=MAX_LOG_KEY).contains(&key.len()));
    require(fits, || format!("entry: expected at most {most} keys, each of 1 to {MAX_LOG_KEY} bytes"))?;
    let taken = ["current_steps", "elapsed_time"].into_iter().find(|key| metrics.contains_key(*key));
    require(taken.is_none(), || format!("entry: the log has a key {} of its own", taken.unwrap_or_default()))?;
    let whole = |step: &f64| (0.0..1e15).contains(step) && step.fract() == 0.0;
    require(metrics.get("step").is_none_or(whole), || "entry: step is not a whole number".to_owned()).map(|()| metrics)
}
