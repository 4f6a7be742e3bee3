//! The names of a run's metrics, which follow from its config alone.

use fthost_config::Settings;
use fthost_protocol::EvalEntry;
use fthost_types::{Error, Reason, Result};

use super::stages;
use crate::metrics::SIMILARITY_METRICS;

/// Returns what comes before the names of the metrics of all rows, and then of each dataset that has its own.
fn eval_prefixes(settings: &Settings) -> Vec<String> {
    let datasets = settings.data.eval_datasets.iter().filter(|_| settings.evaluation.on_each_dataset);
    std::iter::once("eval_".to_owned()).chain(datasets.map(|name| format!("eval_{name}_"))).collect()
}

fn with_each_prefix(settings: &Settings, metrics: &[&str]) -> Vec<String> {
    let mut names = Vec::new();
    for prefix in eval_prefixes(settings) {
        names.extend(metrics.iter().map(|metric| format!("{prefix}{metric}")));
    }
    names
}

/// Returns the names of all that an evaluation measures, without its timings.
fn of_evaluations(settings: &Settings) -> Vec<String> {
    let mut metrics = vec!["loss"];
    metrics.extend(stages::metric_names(settings).evaluation);
    if settings.evaluation.generates_in_evaluations {
        metrics.extend(SIMILARITY_METRICS);
    }
    with_each_prefix(settings, &metrics)
}

/// Returns the metrics that `plot_loss` draws: those that LLaMA-Factory draws, and the one that chooses the best.
pub fn plotted(settings: &Settings) -> Vec<String> {
    let mut names = with_each_prefix(settings, &["loss", "accuracy"]);
    names.push("loss".to_owned());
    names.push(settings.evaluation.best_metric.name.clone());
    names.extend(stages::metric_names(settings).plotted.into_iter().map(str::to_owned));
    names
}

/// Whether an evaluation has all that the config asks for. One from a checkpoint may be older than some keys.
pub fn has_all_asked(settings: &Settings, entry: &EvalEntry) -> bool {
    let asked = &settings.evaluation;
    let has = |name: &str| entry.metrics.contains_key(name);
    let has_own_loss = |dataset: &String| has(&format!("eval_{dataset}_loss"));
    (!asked.computes_accuracy || has("eval_accuracy"))
        && (!asked.generates_in_evaluations || has("eval_exact_match"))
        && (!asked.on_each_dataset || settings.data.eval_datasets.iter().any(has_own_loss))
}

/// Refuses a `metric_for_best_model` that the run will not produce.
pub fn check_best_metric(settings: &Settings) -> Result<()> {
    let name = &settings.evaluation.best_metric.name;
    let produced = of_evaluations(settings);
    if !settings.trains() || produced.contains(name) {
        return Ok(());
    }
    if !settings.evaluation.at_end {
        let remedy = "remove the key, or set eval_strategy and either val_size or eval_dataset";
        let message = format!("metric_for_best_model: the run does not evaluate, so it has no {name}; {remedy}");
        return Err(Error::invalid(Reason::BadValue, message));
    }
    let mut remedy = "choose one of those".to_owned();
    if let Some(metric) = name.strip_prefix("eval_predict_")
        && let Some(keys) = keys_that_add(settings, &format!("eval_{metric}")).filter(|keys| !keys.is_empty())
    {
        remedy = format!("{remedy}, or set `metric_for_best_model: {metric}` and {keys}");
    } else if let Some(keys) = keys_that_add(settings, name) {
        remedy = format!("{remedy}, or set {keys}");
    }
    let found = format!("metric_for_best_model: the evaluations of this run have no {name}");
    Err(Error::invalid(Reason::BadValue, format!("{found}, only {}; {remedy}", produced.join(", "))))
}

/// Returns the keys that would make the run produce the metric `name`, if there are any.
fn keys_that_add(settings: &Settings, name: &str) -> Option<String> {
    let stage = settings.data.stage;
    let mut with_all = settings.clone();
    with_all.evaluation.computes_accuracy = stage.has_token_accuracy();
    with_all.evaluation.generates_in_evaluations = stage.can_generate();
    with_all.evaluation.on_each_dataset = true;
    let has_metric = |settings: &Settings| of_evaluations(settings).iter().any(|produced| produced == name);
    if !has_metric(&with_all) {
        return None;
    }

    let is_needed = |switch_off: fn(&mut Settings)| {
        let mut without = with_all.clone();
        switch_off(&mut without);
        !has_metric(&without)
    };
    let keys = [
        ("compute_accuracy", is_needed(|settings| settings.evaluation.computes_accuracy = false)),
        ("predict_with_generate", is_needed(|settings| settings.evaluation.generates_in_evaluations = false)),
        ("eval_on_each_dataset", is_needed(|settings| settings.evaluation.on_each_dataset = false)),
    ];
    let needed = keys.into_iter().filter(|(_, is_needed)| *is_needed);
    Some(needed.map(|(key, _)| format!("`{key}: true`")).collect::<Vec<_>>().join(" and "))
}
