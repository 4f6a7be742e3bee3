use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use clap::Args;
use fthost_server::api::TAR;
use fthost_server::archive::{plain, unpack};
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

/// Nothing appears here until all has arrived.
pub async fn execute(Arguments { path, local, force, server }: Arguments, flags: &Flags) -> Result<()> {
    let client = server.connect()?;
    let tidy = plain(path.as_ref())?;
    let name = PathBuf::from(tidy.file_name().unwrap_or("files".as_ref()));
    let response = client.send(client.request(Method::GET, "files").query(&[("path", &path)])).await?;
    let is_folder = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == TAR);
    let holds_it = |local: &Path| {
        local.file_name().is_none() || local.to_string_lossy().ends_with('/') || (local.is_dir() && !is_folder)
    };
    let local = match local {
        Some(folder) if holds_it(&folder) => folder.join(&name),
        given => given.unwrap_or_else(|| tidy.with_file_name(&name)),
    };
    let shown = local.display().to_string();
    if local.read_dir().map_or(local.exists(), |mut entries| entries.next().is_some()) && !force {
        return Err(Error::invalid(
            Reason::OutputExists,
            format!("{shown}: exists; name another place, or add --force"),
        ));
    }

    let parent = Path::new(".").join(local.parent().unwrap_or(&local));
    let staging = fs::create_dir_all(&parent).and_then(|()| TempDir::with_prefix_in("fthost-partial-", &parent));
    let staging = staging.map_err(|cause| Error::io(&shown, &cause))?;
    let mut body = bodies::reader(Box::pin(response.bytes_stream()));
    let partial = staging.path().to_owned();
    let receive = move || {
        let located = |cause| Error::io(local.display(), &cause);
        match is_folder {
            true => unpack(body, &partial, &mut |_| Ok(()))?,
            false => {
                _ = File::create(partial.join(&name))
                    .and_then(|mut file| io::copy(&mut body, &mut file))
                    .map_err(located)?
            }
        }
        disk::merge(&partial.join(&name), &local).map_err(located)
    };
    tokio::task::spawn_blocking(receive)
        .await
        .map_err(|cause| Error::failed(Reason::Internal, cause.to_string()))??;
    to_stdout(&if flags.json {
        json!({ "path": shown }).to_string()
    } else {
        escape_control(&format!("It is in {shown}"))
    })
}
