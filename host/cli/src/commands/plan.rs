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
    to_stdout(&if flags.json { json!(plan).to_string() } else { table(&plan) })
}

fn table(plan: &PlanReport) -> String {
    let PlanReport { planned_bytes, leanest_bytes, available_bytes, layers, strategy, .. } = plan;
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
    lines.extend([
        format!("  {:<16}{planned_bytes:>12}\n", "total"),
        format!(
            "Micro-batches hold up to {} tokens, and {} of {layers} layers keep their activations.",
            strategy.micro_batch_tokens, strategy.kept_layers
        ),
        match (plan.fits, &plan.obstacle) {
            (true, _) => format!("It fits in the {available_bytes} available. The leanest plan needs {leanest_bytes}."),
            (false, Some(obstacle)) => format!("This is the leanest plan, and it does not fit: {obstacle}."),
            (false, None) => format!(
                "This is the leanest plan, and it does not fit in the {available_bytes} available.\n{}",
                plan.advice_text()
            ),
        },
    ]);
    let (each, it) = if plan.device.contains(',') { ("each of ", "Each") } else { ("", "The run") };
    if plan.host_bytes > Bytes::ZERO || !each.is_empty() {
        lines.push(format!("That is on {each}{}.", plan.device));
    }
    for (bytes, kind) in [(plan.host_bytes, "the host's memory"), (plan.disk_bytes, "disk, for offloading")] {
        lines.extend((bytes > Bytes::ZERO).then(|| format!("{it} also takes up to {bytes} of {kind}.")));
    }
    lines.join("\n")
}
