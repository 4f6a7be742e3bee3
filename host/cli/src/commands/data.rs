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
    flags.run_one_shot_task(Task::Data { rows, as_text: !flags.json }, arguments.config.read()?).await.map(drop)
}
