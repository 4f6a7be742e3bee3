//! Turns local files and folders into request bodies, which are streamed and never held in memory.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use fthost_server::api::{RESULTS, SAVES};
use fthost_server::bodies::stream_from_writer;
use fthost_types::{Error, Reason, Result};
use reqwest::Body;
use walkdir::{DirEntry, WalkDir};

use crate::display::to_stderr;

/// The entries of a project's folder that no job reads. Uploading `.` skips them, and hidden entries too.
const GENERATED_FOLDERS: [&str; 5] = [RESULTS, SAVES, "node_modules", "target", "__pycache__"];

/// A file or a folder that goes into an archive.
struct ArchiveEntry {
    name_in_archive: PathBuf,
    local_path: PathBuf,
}

/// Returns a body with the contents of the file at `path`.
pub fn file(path: &Path) -> Result<Body> {
    let mut file = File::open(path).map_err(|cause| Error::io(path.display(), &cause))?;
    Ok(Body::wrap_stream(stream_from_writer(move |out| io::copy(&mut file, out).map(drop))))
}

/// Returns a body with a tar archive of the folder at `path`.
pub fn folder(path: &Path) -> Result<Body> {
    // The folder is walked before the upload starts, so that a fault in it gets a message of its own.
    let entries = list_entries(path)?;
    Ok(Body::wrap_stream(stream_from_writer(move |out| {
        let mut archive = tar::Builder::new(out);
        archive.sparse(false);
        for entry in &entries {
            archive.append_path_with_name(&entry.local_path, &entry.name_in_archive)?;
        }
        archive.finish()
    })))
}

/// Lists what to upload from `folder`, and checks that all of it can be read. It follows links, as a local run would.
fn list_entries(folder: &Path) -> Result<Vec<ArchiveEntry>> {
    if !folder.metadata().map_err(|cause| Error::io(folder.display(), &cause))?.is_dir() {
        return Err(Error::invalid(Reason::BadFile, format!("{}: is not a folder", folder.display())));
    }
    let is_project = folder == Path::new(".");
    let mut skipped = Vec::new();
    let is_wanted = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        if is_project && entry.depth() == 1 && (name.starts_with('.') || GENERATED_FOLDERS.contains(&&*name)) {
            skipped.push(name.into_owned());
            return false;
        }
        true
    };

    let mut entries = Vec::new();
    let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(is_wanted) {
        let entry = entry.map_err(|cause| Error::invalid(Reason::BadFile, cause.to_string()))?;
        let path = entry.path();
        if entry.file_type().is_file() {
            File::open(path).map_err(|cause| Error::io(path.display(), &cause))?;
        } else if !entry.file_type().is_dir() {
            let message = format!("{}: is a pipe, a socket or a device, which cannot be uploaded", path.display());
            return Err(Error::invalid(Reason::BadFile, message));
        }
        let name_in_archive = path.strip_prefix(folder).unwrap_or(path).to_owned();
        entries.push(ArchiveEntry { name_in_archive, local_path: entry.into_path() });
    }
    if !skipped.is_empty() {
        to_stderr(&format!("notice: not uploaded unless it is named itself: {}", skipped.join(", ")));
    }
    Ok(entries)
}
