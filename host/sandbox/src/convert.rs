//! The one place where the host's values become the contract's.

use fthost_broker::{Broker, Usage};
use fthost_protocol::{Error, ErrorCode, PlanReport, Report};
use serde_json::json;

use crate::bindings::{budget, runs, types};

impl From<Error> for types::Error {
    fn from(error: Error) -> Self {
        let problem = || types::Problem {
            message: error.message.clone(),
            details: json!({ "reason": error.reason, "checkpoint": error.checkpoint }).to_string(),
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

impl From<Report> for runs::Report {
    fn from(report: Report) -> Self {
        let (details, outcome) = (json!(report).to_string(), report.outcome);
        Self {
            steps: outcome.steps,
            train_loss: outcome.train_loss,
            eval_loss: outcome.eval_loss,
            planned_bytes: outcome.planned_bytes.0,
            peak_bytes: outcome.peak_bytes.0,
            output_dir: outcome.output_dir,
            details,
        }
    }
}

impl From<PlanReport> for runs::MemoryPlan {
    fn from(plan: PlanReport) -> Self {
        Self { fits: plan.fits, planned_bytes: plan.planned_bytes.0, details: json!(plan).to_string() }
    }
}

pub fn usage(broker: &Broker) -> budget::Usage {
    let Usage { limit, held, peak } = broker.usage();
    let device =
        json!({ "name": broker.device().to_string(), "limit_bytes": limit, "held_bytes": held, "peak_bytes": peak });
    budget::Usage {
        limit_bytes: limit.0,
        held_bytes: held.0,
        peak_bytes: peak.0,
        details: json!({ "devices": [device] }).to_string(),
    }
}
