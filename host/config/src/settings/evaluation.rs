//! The keys for evaluation, for choosing the best checkpoint, and for early stopping.

use fthost_types::{Error, Reason, Result};

use super::MAX_COUNT;
use super::data::{DataSettings, Stage};
use super::interval::Interval;
use crate::fields::Fields;

/// When a run evaluates, what it measures, and what follows from the result.
#[derive(Clone, Debug, PartialEq)]
pub struct EvalSettings {
    /// Whether `do_eval`, `eval_strategy` or `eval_on_start` asks for evaluation. The config then needs rows to
    /// evaluate.
    pub asked: bool,
    /// Whether the final result is evaluated. It is if `asked` is set, and otherwise if the run trains, there are rows
    /// to evaluate, and `do_eval` is absent.
    pub at_end: bool,
    /// Whether to evaluate before the first step (`eval_on_start`).
    pub on_start: bool,
    /// How often to evaluate during training (`eval_strategy` and `eval_steps`, default never).
    pub every: Interval,
    /// How long to train before the first of those evaluations (`eval_delay`, default 0). It counts epochs if `every`
    /// is `Epoch`, and steps otherwise.
    pub delay: f64,
    /// Whether the result's prediction for each evaluation row is written to a file (`do_predict`).
    pub predicts: bool,
    /// Whether every evaluation also generates a reply for each row, and scores it (`predict_with_generate`).
    pub generates_in_evaluations: bool,
    /// Whether the run generates at all, in its evaluations or for `do_predict`.
    pub generates: bool,
    /// Whether the replies in `generated_predictions.jsonl` leave out special tokens (`skip_special_tokens`, default
    /// true).
    pub skip_special_tokens: bool,
    /// Whether evaluations measure how often a label is the most likely token (`compute_accuracy`).
    pub computes_accuracy: bool,
    /// Whether each dataset of `eval_dataset` also gets metrics of its own (`eval_on_each_dataset`).
    pub on_each_dataset: bool,
    /// The metric by which evaluations are compared.
    pub best_metric: BestMetric,
    /// Whether the adapter with the best evaluation becomes the result (`load_best_model_at_end`).
    pub load_best: bool,
    /// The number of evaluations in a row without a new best that ends the run (`early_stopping_steps`).
    pub early_stopping_patience: Option<u64>,
}

/// What makes one evaluation better than another.
#[derive(Clone, Debug, PartialEq)]
pub struct BestMetric {
    /// The metric's name, which always starts with `eval_` (`metric_for_best_model`, default `eval_loss`).
    pub name: String,
    /// Whether a higher value is better (`greater_is_better`). By default it is, unless the name ends in `loss`.
    pub greater_is_better: bool,
}

impl BestMetric {
    fn read(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Self> {
        let given = fields.name("metric_for_best_model")?.unwrap_or_else(|| "loss".to_owned());
        let name = if given.starts_with("eval_") { given } else { format!("eval_{given}") };
        let direction = fields.switch("greater_is_better")?;
        if direction.is_none() && name.ends_with("perplexity") {
            notices.push(format!(
                "the highest {name} counts as the best, as in transformers; for the lowest, set \
                 `greater_is_better: false`"
            ));
        }
        Ok(Self { greater_is_better: direction.unwrap_or(!name.ends_with("loss")), name })
    }

    /// Whether `value` is strictly better than `other`.
    pub fn is_better(&self, value: f64, other: f64) -> bool {
        if self.greater_is_better { value > other } else { value < other }
    }
}

impl EvalSettings {
    pub(super) fn read(
        fields: &mut Fields,
        data: &DataSettings,
        do_train: bool,
        logging: Interval,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        let every = read_interval(fields, logging)?;
        let do_eval = fields.switch("do_eval")?;
        let on_start = fields.flag("eval_on_start")?;
        let asked = do_eval == Some(true) || every != Interval::Never || on_start;
        let predicts = read_do_predict(fields, data.stage)?;
        let only_predicts = predicts && !do_train;
        let at_end = asked || (data.has_eval_rows() && do_eval.is_none() && !only_predicts);

        let mut flag_unless = |key: &str, obstacle: Option<&str>| -> Result<bool> {
            let is_set = fields.flag(key)?;
            if let (true, Some(obstacle)) = (is_set, obstacle) {
                notices.push(format!("{key} ignored: {obstacle}"));
            }
            Ok(is_set && obstacle.is_none())
        };
        let no_evaluation = (!at_end).then_some("the run does not evaluate");
        let nothing_to_measure = no_evaluation.filter(|_| !predicts);
        let with_generate = flag_unless("predict_with_generate", nothing_to_measure)?;
        let has_no_token_accuracy = (!data.stage.has_token_accuracy()).then_some("it is for the stages sft and pt");
        let computes_accuracy = flag_unless("compute_accuracy", has_no_token_accuracy.or(no_evaluation))?;
        let has_no_datasets = data.eval_datasets.is_empty().then_some("it needs eval_dataset");
        let on_each_dataset = flag_unless("eval_on_each_dataset", has_no_datasets.or(nothing_to_measure))?;
        if with_generate && !data.stage.can_generate() {
            return Err(refuse_generation("predict_with_generate", data.stage));
        }

        let skip_special_tokens = fields.switch("skip_special_tokens")?.unwrap_or(true);
        if !skip_special_tokens && !predicts {
            notices.push("skip_special_tokens ignored: it only changes the file that do_predict writes".to_owned());
        }

        let settings = Self {
            asked,
            at_end,
            on_start,
            every,
            delay: fields.non_negative("eval_delay")?.unwrap_or(0.0),
            predicts,
            generates_in_evaluations: with_generate && at_end,
            generates: with_generate || (predicts && data.stage.can_generate()),
            skip_special_tokens,
            computes_accuracy,
            on_each_dataset,
            best_metric: BestMetric::read(fields, notices)?,
            load_best: fields.flag("load_best_model_at_end")?,
            early_stopping_patience: fields.whole("early_stopping_steps", 1..=MAX_COUNT)?,
        };
        if every == Interval::Never && (settings.load_best || settings.early_stopping_patience.is_some()) {
            let message = "load_best_model_at_end and early_stopping_steps need an eval_strategy of steps or epoch";
            return Err(Error::invalid(Reason::MissingKey, message));
        }
        let BestMetric { name, greater_is_better } = &settings.best_metric;
        if every == Interval::Never && (name != "eval_loss" || *greater_is_better) {
            let key = if name == "eval_loss" { "greater_is_better" } else { "metric_for_best_model" };
            notices.push(format!("{key} ignored: without an eval_strategy, there are no evaluations to compare"));
        }
        Ok(settings)
    }

    /// Whether the config asks for something that a run can do without training.
    pub fn has_task(&self) -> bool {
        self.asked || self.predicts
    }
}

impl Stage {
    /// Whether the stage trains a language model on rows that each have a prompt and a good reply.
    pub fn can_generate(self) -> bool {
        matches!(self, Self::Sft | Self::Dpo)
    }

    /// Whether the stage trains the model to predict each label of its rows.
    pub fn has_token_accuracy(self) -> bool {
        matches!(self, Self::Sft | Self::Pt)
    }
}

fn refuse_generation(key: &str, stage: Stage) -> Error {
    Error::unsupported(format!(
        "{key}: is not supported in `stage: {}`; remove it, and to generate, make a second run with `stage: sft` and \
         a dataset of prompts and replies",
        stage.name()
    ))
}

/// A reward model predicts rewards, and the other stages predict by generation.
fn read_do_predict(fields: &mut Fields, stage: Stage) -> Result<bool> {
    let predicts = fields.flag("do_predict")?;
    if predicts && stage != Stage::Rm && !stage.can_generate() {
        return Err(refuse_generation("do_predict", stage));
    }
    Ok(predicts)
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
