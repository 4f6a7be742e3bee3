use clap::Args;
use fthost_server::api::{Job, Jobs, State};
use fthost_server::limits::JOBS_PAGE;
use fthost_types::{Bytes, Result};
use reqwest::Method;
use serde_json::json;

use crate::client::{Client, ServerArguments};
use crate::display::{table, to_stdout};
use crate::flags::Flags;

/// How many of the newest are shown, besides all that have not ended.
const RECENT: u64 = 20;

#[derive(Args)]
pub struct Arguments {
    /// Show only these jobs
    #[arg(value_name = "ID")]
    ids: Vec<u64>,
    /// Show all your jobs, and not only the last twenty and those that have not ended
    #[arg(long, conflicts_with = "ids")]
    all: bool,
    #[command(flatten)]
    server: ServerArguments,
}

async fn page(client: &Client, limit: u64, before: Option<&Job>, active: bool) -> Result<Vec<Job>> {
    let query = json!({ "limit": limit, "before": before.map_or(i64::MAX as u64, |job| job.id), "active": active });
    Ok(client.json::<Jobs>(client.request(Method::GET, "jobs").query(&query)).await?.jobs)
}

pub async fn execute(Arguments { ids, all, server }: Arguments, flags: &Flags) -> Result<()> {
    let client = server.connect()?;
    let mut jobs = Vec::new();
    for id in &ids {
        jobs.push(client.job(*id).await?);
    }
    let mut limit = RECENT;
    while ids.is_empty() {
        let more = page(&client, limit, jobs.last(), !all && !jobs.is_empty()).await?;
        let is_last = (more.len() as u64) < limit;
        jobs.extend(more);
        if is_last {
            break;
        }
        limit = JOBS_PAGE;
    }
    jobs.sort_by_key(|job| job.id);
    show(jobs, flags)
}

pub fn show(jobs: Vec<Job>, flags: &Flags) -> Result<()> {
    let headers = ["ID", "NAME", "STATE", "DEVICES", "BUDGET", "PEAK", "NOTE"];
    to_stdout(&if flags.json { json!(Jobs { jobs }).to_string() } else { table(headers, jobs.into_iter().map(row)) })
}

fn row(Job { id, name, state, devices, memory_bytes, activity, waiting, error, exit_code, .. }: Job) -> [String; 7] {
    let total = activity.total_steps.map(|total| format!("/{total}")).unwrap_or_default();
    let loss = activity.loss.map(|loss| format!(", loss {loss:.4}")).unwrap_or_default();
    let exit = exit_code.filter(|_| state == State::Failed).map(|code| format!("exit code {code}"));
    let error = error.map(|error| error.message.lines().next().unwrap_or_default().to_owned());
    let note = waiting.or(error).or(exit).or(activity.step.map(|step| format!("step {step}{total}{loss}")));
    let peak = if activity.peak_bytes > 0 { Bytes(activity.peak_bytes).to_string() } else { String::new() };
    [
        id.to_string(),
        name,
        state.name().to_owned(),
        devices.join(","),
        Bytes(memory_bytes).to_string(),
        peak,
        note.unwrap_or_default(),
    ]
}
