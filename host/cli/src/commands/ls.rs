//! `fthost ls`: lists a tenant's files on a server.

use clap::Args;
use fthost_server::api::{Entry, Listing};
use fthost_types::{Bytes, Result};
use reqwest::Method;
use serde_json::json;

use crate::client::ServerArguments;
use crate::display::{table, to_stderr, to_stdout};
use crate::flags::Flags;

#[derive(Args)]
pub struct Arguments {
    /// A path in your lasting folder, or under jobs/ID [default: the top]
    #[arg(value_name = "REMOTE")]
    path: Option<String>,
    #[command(flatten)]
    server: ServerArguments,
}

pub async fn execute(Arguments { path, server }: Arguments, flags: &Flags) -> Result<()> {
    let client = server.connect()?;
    let listing: Listing = client.json(client.request(Method::GET, "listing").query(&[("path", path)])).await?;
    if listing.truncated {
        to_stderr(&format!("notice: the folder has more than the {} entries shown", listing.entries.len()));
    }
    if flags.json {
        to_stdout(&json!(listing).to_string())
    } else {
        to_stdout(&table(["NAME", "SIZE"], listing.entries.iter().map(table_row)))
    }
}

fn table_row(Entry { name, bytes }: &Entry) -> [String; 2] {
    match bytes {
        Some(bytes) => [name.clone(), Bytes(*bytes).to_string()],
        // An entry without a size is a folder.
        None => [format!("{name}/"), String::new()],
    }
}
