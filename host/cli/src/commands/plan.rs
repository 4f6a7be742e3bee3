//! `fthost plan`: shows where a config's memory would go, and whether it fits.

use fthost_protocol::Task;
use fthost_types::{Bytes, Grants, PlanReport, Result};
use indicatif::HumanCount;
use serde_json::json;

use crate::display::{Display, to_stdout};
use crate::flags::{ConfigArguments, Flags};
use crate::interrupt::Interrupts;

pub async fn execute(arguments: &ConfigArguments, flags: &Flags) -> Result<()> {
    let config = arguments.read()?;
    let broker = flags.broker(Grants::Everything, Display::new(false), Task::Plan).await?;
    let plan = Interrupts::new(flags.timeout)?.guard_and_close(&broker, broker.plan(config)).await?;
    to_stdout(&if flags.json { json!(plan).to_string() } else { format_plan(&plan) })
}

fn format_plan(plan: &PlanReport) -> String {
    let PlanReport { planned_bytes, layers, strategy, .. } = plan;
    let mut lines = vec![
        format!(
            "{} parameters, and {} in the adapter",
            HumanCount(plan.parameters),
            HumanCount(plan.trainable_parameters)
        ),
        String::new(),
    ];
    for part in &plan.parts {
        let share = part.bytes.0 as f64 / planned_bytes.0 as f64;
        let bar = "█".repeat((30.0 * share).round() as usize);
        lines.push(
            format!("  {:<16}{:>12} {:>4.0}%  {bar}", part.name, part.bytes, 100.0 * share).trim_end().to_owned(),
        );
    }
    lines.push(format!("  {:<16}{planned_bytes:>12}\n", "total"));
    lines.push(format!(
        "Micro-batches hold up to {} tokens, and {} of {layers} layers keep their activations.",
        strategy.micro_batch_tokens, strategy.kept_layers
    ));
    lines.push(verdict(plan));

    let has_several_devices = plan.device.contains(',');
    if has_several_devices {
        lines.push(format!("That is on each of {}.", plan.device));
    } else if plan.host_bytes > Bytes::ZERO {
        lines.push(format!("That is on {}.", plan.device));
    }
    let subject = if has_several_devices { "Each" } else { "The run" };
    if plan.host_bytes > Bytes::ZERO {
        lines.push(format!("{subject} also takes up to {} of the host's memory.", plan.host_bytes));
    }
    if plan.disk_bytes > Bytes::ZERO {
        lines.push(format!("{subject} also takes up to {} of disk, for offloading.", plan.disk_bytes));
    }
    lines.join("\n")
}

/// Says whether the plan fits, and otherwise what is in the way or what to change.
fn verdict(plan: &PlanReport) -> String {
    let PlanReport { leanest_bytes, available_bytes, .. } = plan;
    if plan.fits {
        format!("It fits in the {available_bytes} available. The leanest plan needs {leanest_bytes}.")
    } else if let Some(obstacle) = &plan.obstacle {
        format!("This is the leanest plan, and it does not fit: {obstacle}.")
    } else {
        let advice = plan.advice_text();
        format!("This is the leanest plan, and it does not fit in the {available_bytes} available.\n{advice}")
    }
}
