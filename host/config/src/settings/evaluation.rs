use fthost_types::{Error, Reason, Result};

use super::{Interval, MAX_COUNT};
use crate::fields::Fields;

#[derive(Clone, Debug, PartialEq)]
pub struct EvalSettings {
    /// Whether a key asks for evaluation, which then needs rows.
    pub asked: bool,
    pub at_end: bool,
    pub on_start: bool,
    pub every: Interval,
    /// In steps or in epochs, as `every` is.
    pub delay: f64,
    pub load_best: bool,
    /// `early_stopping_steps`: so many evaluations in a row without a new best end the run.
    pub early_stopping_patience: Option<u64>,
}

impl EvalSettings {
    pub(super) fn read(fields: &mut Fields, has_rows: bool, logging: Interval) -> Result<Self> {
        let steps = Interval::read(fields, "eval_steps")?.filter(|steps| *steps != Interval::Never);
        let usual =
            steps.or(Some(logging).filter(|logging| matches!(logging, Interval::Steps(_) | Interval::Ratio(_))));
        let strategies = [("no", Some(Interval::Never)), ("steps", usual), ("epoch", Some(Interval::Epoch))];
        let Some(every) = fields.choice("eval_strategy", &strategies)?.unwrap_or(Some(Interval::Never)) else {
            return Err(Error::invalid(
                Reason::MissingKey,
                "eval_steps is missing, and `eval_strategy: steps` needs it",
            ));
        };
        fields.choice("metric_for_best_model", &[("loss", ()), ("eval_loss", ())])?;
        if fields.flag("greater_is_better")? {
            return Err(Error::unsupported("greater_is_better: true is not supported; the best loss is the lowest"));
        }

        let do_eval = fields.switch("do_eval")?;
        let on_start = fields.flag("eval_on_start")?;
        let asked = do_eval == Some(true) || every != Interval::Never || on_start;
        let settings = Self {
            asked,
            at_end: asked || (has_rows && do_eval.is_none()),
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
