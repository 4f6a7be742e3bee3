//! Local files and folders as request bodies.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use fthost_server::api::{RESULTS, SAVES};
use fthost_server::bodies::streamed;
use fthost_types::{Error, Reason, Result};
use reqwest::Body;
use walkdir::{DirEntry, WalkDir};

use crate::display::to_stderr;

/// What a project's own folder holds that no job reads. Hidden entries are left out of it too.
const GENERATED_FOLDERS: [&str; 5] = [RESULTS, SAVES, "node_modules", "target", "__pycache__"];

pub fn file(path: &Path) -> Result<Body> {
    let mut file = File::open(path).map_err(|cause| Error::io(path.display(), &cause))?;
    Ok(Body::wrap_stream(streamed(move |out| io::copy(&mut file, out).map(drop))))
}

/// Links are followed, as a local run would follow them. The folder is walked first, so that its faults have their own message.
pub fn folder(path: &Path) -> Result<Body> {
    if !path.metadata().map_err(|cause| Error::io(path.display(), &cause))?.is_dir() {
        return Err(Error::invalid(Reason::BadFile, format!("{}: is not a folder", path.display())));
    }
    let is_project = path == Path::new(".");
    let mut left_out = Vec::new();
    let mut entries = Vec::<(PathBuf, PathBuf)>::new();
    let is_wanted = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_built =
            is_project && entry.depth() == 1 && (name.starts_with('.') || GENERATED_FOLDERS.contains(&&*name));
        left_out.extend(is_built.then(|| name.into_owned()));
        !is_built
    };
    for entry in
        WalkDir::new(path).min_depth(1).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_wanted)
    {
        let entry = entry.map_err(|cause| Error::invalid(Reason::BadFile, cause.to_string()))?;
        if entry.file_type().is_file() {
            File::open(entry.path()).map_err(|cause| Error::io(entry.path().display(), &cause))?;
        } else if !entry.file_type().is_dir() {
            return Err(Error::invalid(
                Reason::BadFile,
                format!("{}: is a pipe, a socket or a device, which cannot be uploaded", entry.path().display()),
            ));
        }
        entries.push((entry.path().strip_prefix(path).unwrap_or(entry.path()).to_owned(), entry.into_path()));
    }
    if !left_out.is_empty() {
        to_stderr(&format!("notice: not uploaded unless it is named itself: {}", left_out.join(", ")));
    }
    Ok(Body::wrap_stream(streamed(move |out| {
        let mut archive = tar::Builder::new(out);
        archive.sparse(false);
        entries.iter().try_for_each(|(name, path)| archive.append_path_with_name(path, name))?;
        archive.finish()
    })))
}
