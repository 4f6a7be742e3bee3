use std::path::PathBuf;

use clap::Args;
use fthost_server::api::TAR;
use fthost_server::archive::plain;
use fthost_types::{Error, Reason, Result};
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde_json::json;

use crate::client::{ServerArguments, upload};
use crate::display::{escape_control, to_stdout};
use crate::flags::Flags;

#[derive(Args)]
pub struct Arguments {
    /// A file or a folder
    local: PathBuf,
    /// Its path in your lasting folder [default: the same path, or its name if that leads upwards]
    #[arg(value_name = "REMOTE")]
    target: Option<PathBuf>,
    #[command(flatten)]
    server: ServerArguments,
}

pub async fn execute(Arguments { local, target, server }: Arguments, flags: &Flags) -> Result<()> {
    let client = server.connect()?;
    let name = local.file_name().map(PathBuf::from);
    let target = match target {
        Some(folder) if folder.to_string_lossy().ends_with('/') && !local.is_dir() => {
            Some(folder.join(name.unwrap_or_default()))
        }
        given => given.or(plain(&local).ok()).or(name),
    };
    let target = target.ok_or_else(|| {
        Error::invalid(Reason::Usage, format!("{}: has no name; give it one on the server", local.display()))
    })?;
    let path = target.to_string_lossy();
    let (kind, body) = if local.is_dir() {
        (TAR, upload::folder(&local)?)
    } else {
        ("application/octet-stream", upload::file(&local)?)
    };
    client
        .send(client.request(Method::PUT, "files").query(&[("path", &path)]).header(CONTENT_TYPE, kind).body(body))
        .await?;
    let shown = if path.is_empty() { "." } else { &path };
    to_stdout(&if flags.json {
        json!({ "path": shown }).to_string()
    } else {
        escape_control(&format!("Your jobs find it as {shown}"))
    })
}
