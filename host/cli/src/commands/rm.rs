//! `fthost rm`: removes a tenant's files, or jobs that have ended, from a server.

use clap::Args;
use fthost_types::Result;
use reqwest::Method;

use crate::client::ServerArguments;

#[derive(Args)]
pub struct Arguments {
    /// Files or whole folders; jobs/ID is a job that has ended, with its results and logs
    #[arg(value_name = "REMOTE", required = true)]
    paths: Vec<String>,
    #[command(flatten)]
    server: ServerArguments,
}

pub async fn execute(Arguments { paths, server }: Arguments) -> Result<()> {
    let client = server.connect()?;
    for path in paths {
        client.send(client.request(Method::DELETE, "files").query(&[("path", path)])).await?;
    }
    Ok(())
}
