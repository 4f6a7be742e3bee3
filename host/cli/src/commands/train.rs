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

/// Trains, and shows the report. When it returns, nothing of the run is left.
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
        // The run may yet finish, or fail to save.
        match interrupts.guard(async { tokio::join!(broker.stop(), run).1 }).await {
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

fn summary(report: &Report) -> String {
    let outcome @ Outcome { steps, tokens, peak_bytes, planned_bytes, output_dir, .. } = &report.outcome;
    let loss = outcome.train_loss.map(|loss| format!(", mean loss {loss:.4}")).unwrap_or_default();
    let speed = outcome.tokens_per_second.map(|speed| format!(", {speed:.0} tokens/s")).unwrap_or_default();
    let trained = *steps > 0;
    let paused_at = report.checkpoint.as_ref().filter(|_| outcome.stopped);
    let lines = [
        trained.then(|| format!("Trained {steps} steps on {tokens} tokens{loss}{speed}.")),
        outcome.stopped_early.then(|| "The evaluation loss stopped improving, so the run ended early.".to_owned()),
        outcome.best_step.map(|step| format!("The adapter of step {step} was the best, and is the result.")),
        outcome.eval_loss.map(|loss| format!("The evaluation loss is {loss:.4}.")),
        Some(format!("Memory peaked at {peak_bytes} of the {planned_bytes} planned.")),
        trained.then(|| format!("The adapter is in {output_dir}.")),
        paused_at.map(|path| format!("The run is paused, and can go on from {path}.")),
    ];
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
