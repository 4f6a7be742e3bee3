//! `fthost train`: trains once from a config, with no guest, and prints the result.

use fthost_broker::{Broker, Report};
use fthost_protocol::{Outcome, Task};
use fthost_types::{Grants, Reason, Result};

use crate::display::{Display, escape_control, json_to_stdout, to_stdout};
use crate::flags::{ConfigArguments, Flags};
use crate::interrupt::Interrupts;

pub async fn execute(arguments: &ConfigArguments, flags: &Flags) -> Result<()> {
    let config = arguments.read()?;
    let display = Display::new(false);
    let broker = flags.broker(Grants::Everything, display.clone(), Task::Train).await?;
    supervise(&broker, config, &display, &mut Interrupts::new(flags.timeout)?, flags.json).await
}

/// Trains until the run ends or is interrupted, and prints the report. No worker is left afterwards.
pub async fn supervise(
    broker: &Broker,
    config: String,
    display: &Display,
    interrupts: &mut Interrupts,
    as_json: bool,
) -> Result<()> {
    let mut run = std::pin::pin!(broker.run_exp(config));
    let mut ended = interrupts.guard(&mut run).await;
    if ended.as_ref().is_err_and(|interrupt| display.on_interrupt(interrupt)) {
        let stop_and_wait = async {
            let ((), result) = tokio::join!(broker.stop(), run);
            result
        };
        // A run that saved and stopped is reported as interrupted. It may instead finish, or fail to save.
        match interrupts.guard(stop_and_wait).await {
            Ok(Err(error)) if error.reason == Reason::Cancelled => {}
            other => ended = other,
        }
    }
    if ended.is_err() {
        broker.close().await;
    }
    let report = ended.map_err(|interrupt| display.interrupt_error(interrupt))??;
    if as_json { json_to_stdout(&report) } else { to_stdout(&escape_control(&summary(&report))) }
}

/// Describes a run's result in a few sentences.
fn summary(report: &Report) -> String {
    let outcome = &report.outcome;
    let Outcome { steps, tokens, peak_bytes, planned_bytes, output_dir, .. } = outcome;
    let has_trained = *steps > 0;
    let mut lines = Vec::new();
    if has_trained {
        let loss = outcome.train_loss.map(|loss| format!(", mean loss {loss:.4}")).unwrap_or_default();
        let speed = outcome.tokens_per_second.map(|speed| format!(", {speed:.0} tokens/s")).unwrap_or_default();
        lines.push(format!("Trained {steps} steps on {tokens} tokens{loss}{speed}."));
    }
    if outcome.stopped_early {
        lines.push("The evaluations stopped improving, so the run ended early.".to_owned());
    }
    if let Some(step) = outcome.best_step {
        lines.push(format!("The adapter of step {step} was the best, and is the result."));
    }
    if let Some(loss) = outcome.eval_loss {
        lines.push(format!("The evaluation loss is {loss:.4}."));
    }
    lines.extend(metric_lines(outcome, "eval_"));
    if let Some(path) = &outcome.predictions {
        lines.push(format!("The predictions are in {path}."));
    }
    lines.extend(metric_lines(outcome, "predict_"));
    lines.push(format!("Memory peaked at {peak_bytes} of the {planned_bytes} planned."));
    if has_trained {
        lines.push(format!("The adapter is in {output_dir}."));
    }
    if outcome.stopped
        && let Some(path) = &report.checkpoint
    {
        lines.push(format!("The run is paused, and can go on from {path}."));
    }
    lines.join("\n")
}

/// Returns an indented line for each final metric whose name starts with `prefix`. `eval_loss` has a sentence instead.
fn metric_lines(outcome: &Outcome, prefix: &str) -> Vec<String> {
    let shown = || outcome.metrics.iter().filter(|(name, _)| name.starts_with(prefix) && *name != "eval_loss");
    let width = shown().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    shown().map(|(name, value)| format!("  {name:width$} {value:9.4}")).collect()
}
