//! Converts between the host's types and the WIT's.

use fthost_broker::{Broker, Report, Usage};
use fthost_types::{
    AdamWConfig, Completion, EncodedRow, Error, ErrorCode, LossReport, PlanReport, Rollout, SoftExample, TokenScores,
    WeightedExample, WeightedPair,
};
use serde_json::json;

use crate::bindings::{budget, runs, training, types};

/// The result of a host call. The guest gets the inner error, and the outer one is a trap.
pub type CallResult<T> = wasmtime::Result<Result<T, types::Error>>;

/// Converts a result of the broker's, value or error, for the guest. It never traps.
pub fn to_guest<T: Into<U>, U>(result: fthost_types::Result<T>) -> CallResult<U> {
    Ok(result.map(Into::into).map_err(Into::into))
}

/// Converts a result that holds a list, item by item, as [`to_guest`] does.
pub fn list_to_guest<T: Into<U>, U>(result: fthost_types::Result<Vec<T>>) -> CallResult<Vec<U>> {
    to_guest(result.map(|items| items.into_iter().map(Into::into).collect::<Vec<_>>()))
}

pub fn list_from_guest<T: Into<U>, U>(items: Vec<T>) -> Vec<U> {
    items.into_iter().map(Into::into).collect()
}

impl From<training::Example> for WeightedExample {
    fn from(training::Example { tokens, weights }: training::Example) -> Self {
        Self { tokens, weights }
    }
}

impl From<training::SoftExample> for SoftExample {
    fn from(training::SoftExample { tokens, targets_per_token, targets, weights }: training::SoftExample) -> Self {
        Self { tokens, targets_per_token: targets_per_token as usize, targets, weights }
    }
}

impl From<training::PreferencePair> for WeightedPair {
    fn from(training::PreferencePair { chosen, rejected }: training::PreferencePair) -> Self {
        Self { chosen: chosen.into(), rejected: rejected.into() }
    }
}

impl From<training::Rollout> for Rollout {
    fn from(training::Rollout { example, old_log_probs, advantages }: training::Rollout) -> Self {
        Self { example: example.into(), old_log_probs, advantages }
    }
}

impl From<Error> for types::Error {
    fn from(error: Error) -> Self {
        let problem = || types::Problem {
            message: error.message.clone(),
            details: json!({ "reason": error.reason, "checkpoint": error.checkpoint, "index": error.index })
                .to_string(),
        };
        match (error.code, &error.shortfall) {
            (ErrorCode::OverBudget, Some(shortfall)) => {
                let mut details = json!(shortfall.plan);
                details["reason"] = json!(error.reason);
                Self::OverBudget(types::Shortfall {
                    needed_bytes: shortfall.needed_bytes.0,
                    available_bytes: shortfall.available_bytes.0,
                    advice: shortfall.plan.advice_text(),
                    details: details.to_string(),
                })
            }
            (ErrorCode::Invalid, _) => Self::Invalid(problem()),
            (ErrorCode::Denied, _) => Self::Denied(problem()),
            (ErrorCode::Cancelled, _) => Self::Cancelled(problem()),
            (ErrorCode::Failed | ErrorCode::OverBudget, _) => Self::Failed(problem()),
        }
    }
}

/// Converts a run's report. It fails only if the report's histories cannot be read back.
pub fn report_to_guest(report: Report) -> fthost_types::Result<runs::Report> {
    let details = serde_json::to_string(&report).map_err(|cause| Error::io("the run's report", &cause.into()))?;
    let outcome = report.outcome;
    Ok(runs::Report {
        steps: outcome.steps,
        train_loss: outcome.train_loss,
        eval_loss: outcome.eval_loss,
        planned_bytes: outcome.planned_bytes.0,
        peak_bytes: outcome.peak_bytes.0,
        output_dir: outcome.output_dir,
        details,
    })
}

impl From<PlanReport> for runs::MemoryPlan {
    fn from(plan: PlanReport) -> Self {
        Self { fits: plan.fits, planned_bytes: plan.planned_bytes.0, details: json!(plan).to_string() }
    }
}

impl From<EncodedRow> for training::Row {
    fn from(EncodedRow { example: WeightedExample { tokens, weights }, details }: EncodedRow) -> Self {
        Self {
            example: training::Example { tokens, weights },
            details: serde_json::to_string(&details).unwrap_or_default(),
        }
    }
}

impl From<Vec<f32>> for training::Scores {
    fn from(log_probs: Vec<f32>) -> Self {
        Self { log_probs, details: "{}".to_owned() }
    }
}

impl From<TokenScores> for training::TokenScores {
    fn from(TokenScores { log_probs, top_ids, top_log_probs }: TokenScores) -> Self {
        Self {
            log_probs: log_probs.into_iter().map(f32::from).collect(),
            top_tokens: top_ids,
            top_log_probs: top_log_probs.into_iter().map(f32::from).collect(),
            details: "{}".to_owned(),
        }
    }
}

impl From<LossReport> for training::LossReport {
    fn from(LossReport { loss, mut metrics, scores }: LossReport) -> Self {
        // JSON has no number for a NaN or an infinity.
        metrics.retain(|_, value| value.is_finite());
        let scores = scores.into_iter().map(Into::into).collect();
        Self { loss, metrics: json!(metrics).to_string(), scores, details: "{}".to_owned() }
    }
}

impl From<Completion> for training::Completion {
    fn from(Completion { tokens, text, log_probs, stopped }: Completion) -> Self {
        let log_probs = log_probs.into_iter().map(f32::from).collect();
        let finish_reason = if stopped { "stop" } else { "length" };
        Self { tokens, text, log_probs, finish_reason: finish_reason.to_owned(), details: "{}".to_owned() }
    }
}

impl From<training::Adamw> for AdamWConfig {
    fn from(adamw: training::Adamw) -> Self {
        let training::Adamw { learning_rate, beta1, beta2, epsilon, weight_decay, max_grad_norm } = adamw;
        Self { learning_rate, betas: [beta1, beta2], epsilon, weight_decay, max_grad_norm }
    }
}

/// Describes the experiment's budget. The limit and the held bytes are those of the device on which most is held,
/// the peak is the highest of any device, and `details` lists every device.
pub fn usage_to_guest(broker: &Broker) -> budget::Usage {
    let devices = broker.usage();
    let mut details = Vec::new();
    for (name, Usage { limit, held, peak }) in &devices {
        details.push(json!({ "name": name, "limit_bytes": limit, "held_bytes": held, "peak_bytes": peak }));
    }
    // `max_by_key` returns the last among equals, so the search runs backwards to prefer the first device.
    let fullest = devices.iter().rev().map(|(_, usage)| usage).max_by_key(|usage| usage.held);
    budget::Usage {
        limit_bytes: fullest.map_or(0, |usage| usage.limit.0),
        held_bytes: fullest.map_or(0, |usage| usage.held.0),
        peak_bytes: devices.iter().map(|(_, usage)| usage.peak.0).max().unwrap_or(0),
        details: json!({ "devices": details }).to_string(),
    }
}
