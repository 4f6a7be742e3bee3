//! `fthost export`: merges adapters into their base model, in a worker on the CPU.

use fthost_config::Settings;
use fthost_protocol::{Outcome, Task};
use fthost_types::Result;
use serde_json::json;

use crate::display::{escape_control, to_stderr, to_stdout};
use crate::flags::{ConfigArguments, Flags};

pub async fn execute(arguments: &ConfigArguments, flags: &Flags) -> Result<()> {
    let config = arguments.read_or_open_folder()?;
    let settings = Settings::parse(&config)?;
    let unused_result = arguments.unused_result_notice(&settings);
    if let Some(notice) = &unused_result {
        to_stderr(&format!("notice: {notice}"));
    }
    let dir = settings.export.dir.unwrap_or_default().display().to_string();
    let mut report = flags.run_one_shot_task(Task::Export, config).await?;
    report.notices.extend(unused_result);
    let Outcome { planned_bytes, peak_bytes, .. } = report.outcome;
    if flags.json {
        let result = json!({
            "export_dir": dir,
            "planned_bytes": planned_bytes,
            "peak_bytes": peak_bytes,
            "notices": report.notices,
        });
        to_stdout(&result.to_string())
    } else {
        let summary = format!("The model is in {dir}. Memory peaked at {peak_bytes} of the {planned_bytes} planned.");
        to_stdout(&escape_control(&summary))
    }
}
