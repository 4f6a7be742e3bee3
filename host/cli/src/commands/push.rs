//! `fthost push`: uploads a file or a folder to a tenant's lasting folder on a server.

use std::path::PathBuf;

use clap::Args;
use fthost_server::api::TAR;
use fthost_server::archive::safe_relative_path;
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
        Some(target) => Some(target),
        // A local path that is absolute or leads upwards cannot be used on the server, so only its name is kept.
        None => safe_relative_path(&local).ok().or(name),
    };
    let target = target.ok_or_else(|| {
        Error::invalid(Reason::Usage, format!("{}: has no name; give it one on the server", local.display()))
    })?;
    let path = target.to_string_lossy();
    let (content_type, body) = if local.is_dir() {
        (TAR, upload::folder(&local)?)
    } else {
        ("application/octet-stream", upload::file(&local)?)
    };
    let request = client.request(Method::PUT, "files").query(&[("path", &path)]);
    client.send(request.header(CONTENT_TYPE, content_type).body(body)).await?;

    let shown = if path.is_empty() { "." } else { &path };
    if flags.json {
        to_stdout(&json!({ "path": shown }).to_string())
    } else {
        to_stdout(&escape_control(&format!("Your jobs find it as {shown}")))
    }
}
