//! `fthost pull`: downloads a file or a folder from a server.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use clap::Args;
use fthost_server::api::TAR;
use fthost_server::archive::{safe_relative_path, unpack};
use fthost_server::{bodies, disk};
use fthost_types::{Error, Reason, Result};
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde_json::json;
use tempfile::TempDir;

use crate::client::ServerArguments;
use crate::display::{escape_control, to_stdout};
use crate::flags::Flags;

#[derive(Args)]
pub struct Arguments {
    /// A file or a folder in your lasting folder, or among a job's results under jobs/ID
    #[arg(value_name = "REMOTE")]
    path: String,
    /// Where it goes, or with a closing / the folder that it goes into [default: the same path]
    local: Option<PathBuf>,
    /// Replace local files of the same names
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    server: ServerArguments,
}

/// Downloads into a staging folder first, so that nothing appears at the destination until all of it has arrived.
pub async fn execute(Arguments { path, local, force, server }: Arguments, flags: &Flags) -> Result<()> {
    let client = server.connect()?;
    let remote_path = safe_relative_path(path.as_ref())?;
    let name = PathBuf::from(remote_path.file_name().unwrap_or("files".as_ref()));
    let response = client.send(client.request(Method::GET, "files").query(&[("path", &path)])).await?;
    let is_folder = response.headers().get(CONTENT_TYPE).is_some_and(|content_type| content_type == TAR);
    let destination = match local {
        Some(local) if names_parent_folder(&local, is_folder) => local.join(&name),
        Some(local) => local,
        None => remote_path.with_file_name(&name),
    };
    let shown = destination.display().to_string();
    if is_occupied(&destination) && !force {
        let message = format!("{shown}: exists; name another place, or add --force");
        return Err(Error::invalid(Reason::OutputExists, message));
    }

    let parent = Path::new(".").join(destination.parent().unwrap_or(&destination));
    let staging = fs::create_dir_all(&parent).and_then(|()| TempDir::with_prefix_in("fthost-partial-", &parent));
    let staging = staging.map_err(|cause| Error::io(&shown, &cause))?;
    let staging_path = staging.path().to_owned();
    let mut body = bodies::reader(Box::pin(response.bytes_stream()));
    let receive = move || {
        let io_error = |cause| Error::io(destination.display(), &cause);
        let staged = staging_path.join(&name);
        if is_folder {
            unpack(body, &staging_path, &mut |_| Ok(()))?;
        } else {
            let mut file = File::create(&staged).map_err(io_error)?;
            io::copy(&mut body, &mut file).map_err(io_error)?;
        }
        disk::merge(&staged, &destination).map_err(io_error)
    };
    tokio::task::spawn_blocking(receive)
        .await
        .map_err(|cause| Error::failed(Reason::Internal, cause.to_string()))??;

    if flags.json {
        to_stdout(&json!({ "path": shown }).to_string())
    } else {
        to_stdout(&escape_control(&format!("It is in {shown}")))
    }
}

/// Returns whether `local` names the folder that the download goes into, and not the download itself.
fn names_parent_folder(local: &Path, download_is_folder: bool) -> bool {
    local.file_name().is_none() || local.to_string_lossy().ends_with('/') || (local.is_dir() && !download_is_folder)
}

/// Returns whether `path` is a file, or a folder that is not empty.
fn is_occupied(path: &Path) -> bool {
    match path.read_dir() {
        Ok(mut entries) => entries.next().is_some(),
        Err(_) => path.exists(),
    }
}
