//! `fthost ps`: shows a tenant's jobs on a server.

use clap::Args;
use fthost_server::api::{Job, Jobs, State};
use fthost_server::limits::MAX_JOBS_PAGE;
use fthost_types::{Bytes, Result};
use reqwest::Method;
use serde_json::json;

use crate::client::{Client, ServerArguments};
use crate::display::{table, to_stdout};
use crate::flags::Flags;

/// How many of the newest jobs are shown, besides all those that have not ended.
const RECENT_JOBS: u64 = 20;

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

pub async fn execute(Arguments { ids, all, server }: Arguments, flags: &Flags) -> Result<()> {
    let client = server.connect()?;
    let mut jobs = Vec::new();
    if ids.is_empty() {
        jobs = list_jobs(&client, all).await?;
    }
    for id in ids {
        jobs.push(client.job(id).await?);
    }
    jobs.sort_by_key(|job| job.id);
    show(jobs, flags)
}

/// Fetches the newest jobs, and then page by page the older ones: all of them, or only those that have not ended.
async fn list_jobs(client: &Client, all: bool) -> Result<Vec<Job>> {
    let mut jobs = Vec::<Job>::new();
    let mut limit = RECENT_JOBS;
    loop {
        let before = jobs.last().map_or(i64::MAX as u64, |job| job.id);
        let only_active = !all && !jobs.is_empty();
        let query = json!({ "limit": limit, "before": before, "active": only_active });
        let page: Jobs = client.json(client.request(Method::GET, "jobs").query(&query)).await?;
        let is_last_page = (page.jobs.len() as u64) < limit;
        jobs.extend(page.jobs);
        if is_last_page {
            return Ok(jobs);
        }
        limit = MAX_JOBS_PAGE;
    }
}

/// Prints `jobs` as a table, or as JSON.
pub fn show(jobs: Vec<Job>, flags: &Flags) -> Result<()> {
    if flags.json {
        return to_stdout(&json!(Jobs { jobs }).to_string());
    }
    let headers = ["ID", "NAME", "STATE", "DEVICES", "BUDGET", "PEAK", "NOTE"];
    to_stdout(&table(headers, jobs.iter().map(table_row)))
}

fn table_row(job: &Job) -> [String; 7] {
    let peak_bytes = job.activity.peak_bytes;
    [
        job.id.to_string(),
        job.name.clone(),
        job.state.name().to_owned(),
        job.devices.join(","),
        Bytes(job.memory_bytes).to_string(),
        if peak_bytes > 0 { Bytes(peak_bytes).to_string() } else { String::new() },
        note(job),
    ]
}

/// Returns the most useful thing to say about a job: why it waits, why it failed, or how far it has come.
fn note(job: &Job) -> String {
    if let Some(reason) = &job.waiting {
        reason.clone()
    } else if let Some(error) = &job.error {
        error.message.lines().next().unwrap_or_default().to_owned()
    } else if let Some(code) = job.exit_code
        && job.state == State::Failed
    {
        format!("exit code {code}")
    } else if let Some(step) = job.activity.step {
        let total = job.activity.total_steps.map(|total| format!("/{total}")).unwrap_or_default();
        let loss = job.activity.loss.map(|loss| format!(", loss {loss:.4}")).unwrap_or_default();
        format!("step {step}{total}{loss}")
    } else {
        String::new()
    }
}
