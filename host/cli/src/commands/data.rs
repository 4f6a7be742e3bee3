//! `fthost data`: shows a config's rows as they will be trained. A worker sends them, and the display prints them.

use clap::Args;
use fthost_protocol::Task;
use fthost_types::Result;

use crate::flags::{ConfigArguments, Flags};

const DEFAULT_ROWS: u64 = 3;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigArguments,
    /// How many rows to show [default: 3, or all with --json]
    #[arg(long, value_name = "COUNT")]
    rows: Option<u64>,
}

pub async fn execute(arguments: Arguments, flags: &Flags) -> Result<()> {
    let rows = arguments.rows.unwrap_or(if flags.json { u64::MAX } else { DEFAULT_ROWS });
    let task = Task::Data { rows, as_text: !flags.json };
    flags.run_one_shot_task(task, arguments.config.read()?).await?;
    Ok(())
}
