use clap::Args;
use fthost_types::Result;
use reqwest::Method;

use crate::client::Remote;

#[derive(Args)]
pub struct Arguments {
    /// Files or whole folders; jobs/ID is a job that has ended, with its results and logs
    #[arg(value_name = "REMOTE", required = true)]
    paths: Vec<String>,
    #[command(flatten)]
    remote: Remote,
}

pub async fn execute(Arguments { paths, remote }: Arguments) -> Result<()> {
    let client = remote.connect()?;
    for path in paths {
        client.send(client.request(Method::DELETE, "files").query(&[("path", path)])).await?;
    }
    Ok(())
}
