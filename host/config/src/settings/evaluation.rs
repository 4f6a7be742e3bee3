//! The keys for evaluation, for choosing the best checkpoint, and for early stopping.

use fthost_types::{Error, Reason, Result};

use super::MAX_COUNT;
use super::interval::Interval;
use crate::fields::Fields;

/// When a run computes the loss of its evaluation rows, and what follows from the result.
#[derive(Clone, Debug, PartialEq)]
pub struct EvalSettings {
    /// Whether `do_eval`, `eval_strategy` or `eval_on_start` asks for evaluation. The config then needs rows to
    /// evaluate.
    pub asked: bool,
    /// Whether the final result is evaluated. It is if `asked` is set, and otherwise if there are rows to evaluate and
    /// `do_eval` is absent.
    pub at_end: bool,
    /// Whether to evaluate before the first step (`eval_on_start`).
    pub on_start: bool,
    /// How often to evaluate during training (`eval_strategy` and `eval_steps`, default never).
    pub every: Interval,
    /// How long to train before the first of those evaluations (`eval_delay`, default 0). It counts epochs if `every`
    /// is `Epoch`, and steps otherwise.
    pub delay: f64,
    /// Whether the adapter with the lowest evaluation loss becomes the result (`load_best_model_at_end`).
    pub load_best: bool,
    /// The number of evaluations in a row without a new best loss that ends the run (`early_stopping_steps`).
    pub early_stopping_patience: Option<u64>,
}

impl EvalSettings {
    pub(super) fn read(fields: &mut Fields, has_eval_rows: bool, logging: Interval) -> Result<Self> {
        let every = read_interval(fields, logging)?;
        fields.choice("metric_for_best_model", &[("loss", ()), ("eval_loss", ())])?;
        if fields.flag("greater_is_better")? {
            return Err(Error::unsupported("greater_is_better: true is not supported; the best loss is the lowest"));
        }

        for key in ["do_predict", "predict_with_generate", "compute_accuracy", "eval_on_each_dataset"] {
            fields.flag(key)?;
        }
        let do_eval = fields.switch("do_eval")?;
        let on_start = fields.flag("eval_on_start")?;
        let asked = do_eval == Some(true) || every != Interval::Never || on_start;
        let settings = Self {
            asked,
            at_end: asked || (has_eval_rows && do_eval.is_none()),
            on_start,
            every,
            delay: fields.non_negative("eval_delay")?.unwrap_or(0.0),
            load_best: fields.flag("load_best_model_at_end")?,
            early_stopping_patience: fields.whole("early_stopping_steps", 1..=MAX_COUNT)?,
        };
        if every == Interval::Never && (settings.load_best || settings.early_stopping_patience.is_some()) {
            let message = "load_best_model_at_end and early_stopping_steps need an eval_strategy of steps or epoch";
            return Err(Error::invalid(Reason::MissingKey, message));
        }
        Ok(settings)
    }
}

/// Reads `eval_strategy` and `eval_steps`. Without `eval_steps`, the strategy `steps` takes the `logging` interval.
fn read_interval(fields: &mut Fields, logging: Interval) -> Result<Interval> {
    let eval_steps = Interval::read(fields, "eval_steps")?.filter(|steps| *steps != Interval::Never);
    let logging_steps = matches!(logging, Interval::Steps(_) | Interval::Ratio(_)).then_some(logging);
    let strategies =
        [("no", Some(Interval::Never)), ("steps", eval_steps.or(logging_steps)), ("epoch", Some(Interval::Epoch))];
    match fields.choice("eval_strategy", &strategies)? {
        None => Ok(Interval::Never),
        Some(Some(interval)) => Ok(interval),
        Some(None) => {
            Err(Error::invalid(Reason::MissingKey, "eval_steps is missing, and `eval_strategy: steps` needs it"))
        }
    }
}
