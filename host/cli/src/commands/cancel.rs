//! `fthost cancel`: cancels jobs on a server, and shows their states afterwards.

use clap::Args;
use fthost_types::Result;
use reqwest::Method;

use super::ps;
use crate::client::ServerArguments;
use crate::flags::Flags;

#[derive(Args)]
pub struct Arguments {
    /// The jobs to cancel
    #[arg(value_name = "ID", required = true)]
    ids: Vec<u64>,
    #[command(flatten)]
    server: ServerArguments,
}

pub async fn execute(Arguments { mut ids, server }: Arguments, flags: &Flags) -> Result<()> {
    let client = server.connect()?;
    let mut jobs = Vec::new();
    // The newest job is cancelled first, so that no queued one starts in the memory that an older one frees.
    ids.sort_unstable();
    for id in ids.into_iter().rev() {
        jobs.insert(0, client.json(client.request(Method::POST, &format!("jobs/{id}/cancel"))).await?);
    }
    ps::show(jobs, flags)
}
