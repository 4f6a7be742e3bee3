//! Lists, reads, stores and removes a tenant's files.
//!
//! A tenant sees one tree. Its root is the tenant's lasting folder, and `jobs/ID` holds the results of each job.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cap_std::ambient_authority;
use cap_std::fs::{Dir, DirEntry};
use fthost_types::{Bytes, Error, Reason, Result};

use crate::api::{Entry, Listing, RESULTS, SAVES};
use crate::app::{App, SlowTask};
use crate::ids::{JobId, TenantId};
use crate::transfer::Transfer;
use crate::{archive, disk, limits};

/// A path in a tenant's tree.
pub struct TenantPath {
    /// The path as the tenant names it.
    visible: PathBuf,
    /// The lasting folder, or the parent of the jobs' results. Results may hold links that a guest made, so everything
    /// is opened through this handle, which no link can lead out of.
    root: Dir,
    /// The path relative to `root`.
    relative: PathBuf,
    /// Whether the path is `jobs`, or lies under it.
    in_results: bool,
}

/// An opened file or folder.
pub enum Content {
    File { file: File, len: u64 },
    Folder { parent: Dir, name: PathBuf },
}

impl TenantPath {
    /// Validates `path` and opens the root that it lies under. The path itself need not exist.
    pub fn resolve(app: &App, tenant: TenantId, path: &str) -> Result<Self> {
        let visible = archive::safe_relative_path(path.as_ref())?;
        let in_results = visible.starts_with(RESULTS);
        let relative = visible.strip_prefix(RESULTS).unwrap_or(&visible).to_owned();
        let root_path = if in_results { app.layout.results(tenant) } else { app.layout.files(tenant) };

        let io_error = |cause| Error::io("your folder", &cause);
        fs::create_dir_all(&root_path).map_err(io_error)?;
        let root = Dir::open_ambient_dir(root_path, ambient_authority()).map_err(io_error)?;
        Ok(Self { visible, root, relative, in_results })
    }

    /// Returns the last component of the path, or `files` for the root of the tree.
    pub fn name(&self) -> String {
        match self.visible.file_name() {
            Some(name) => name.to_string_lossy().into_owned(),
            None => "files".to_owned(),
        }
    }

    fn io_error(&self, cause: io::Error) -> Error {
        Error::io(format_args!("{:?}", self.visible), &cause)
    }

    /// Opens the folder that holds this path, and returns it with the path's name in it.
    fn parent_and_name(&self) -> io::Result<(Dir, PathBuf)> {
        let parent_path = Path::new(".").join(self.relative.parent().unwrap_or(&self.relative));
        let parent = self.root.open_dir(parent_path)?;
        let name = self.relative.file_name().unwrap_or(".".as_ref());
        Ok((parent, name.into()))
    }

    /// Opens the file or the folder. A link is refused.
    pub fn open(&self) -> Result<Content> {
        let open = || {
            let (parent, name) = self.parent_and_name()?;
            let metadata = parent.symlink_metadata(&name)?;
            if metadata.is_dir() {
                Ok(Content::Folder { parent, name })
            } else if metadata.is_file() {
                let file = archive::open_no_follow(&parent, &name)?;
                let len = file.metadata()?.len();
                Ok(Content::File { file, len })
            } else {
                Err(io::Error::new(io::ErrorKind::InvalidInput, "is a link, which is not followed"))
            }
        };
        open().map_err(|cause| self.io_error(cause))
    }

    /// Lists a folder's entries by name, without its links. A file lists itself.
    pub fn list(&self) -> Result<Listing> {
        let (parent, name) = match self.open()? {
            Content::Folder { parent, name } => (parent, name),
            Content::File { len, .. } => {
                return Ok(Listing { entries: vec![Entry { name: self.name(), bytes: Some(len) }], truncated: false });
            }
        };
        let on_disk = parent.read_dir(name).map_err(|cause| self.io_error(cause))?.flatten().filter_map(listing_entry);

        let mut entries = Vec::new();
        if self.visible.as_os_str().is_empty() {
            entries.push(Entry { name: RESULTS.to_owned(), bytes: None });
        }
        // Reading one entry past the limit shows whether there are more.
        let wanted = limits::MAX_LISTING_ENTRIES + 1 - entries.len();
        entries.extend(on_disk.take(wanted));
        let truncated = entries.len() > limits::MAX_LISTING_ENTRIES;
        entries.truncate(limits::MAX_LISTING_ENTRIES);
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Listing { entries, truncated })
    }

    /// Stores an uploaded file, or the files of an uploaded tar archive. Nothing appears until all of it has arrived.
    pub fn store(
        &self,
        app: &App,
        tenant: TenantId,
        transfer: &mut Transfer,
        body: impl Read,
        is_archive: bool,
    ) -> Result<()> {
        if self.in_results || self.relative.starts_with(SAVES) {
            return Err(reserved_name_error());
        }
        if self.relative.as_os_str().is_empty() && !is_archive {
            return Err(Error::invalid(Reason::BadPath, "a file needs a name"));
        }

        let staging = transfer.create_staging_folder()?;
        let staged = staging.join(&self.relative);
        let charge_quota = &mut |bytes| transfer.charge_quota(bytes);
        // Each component of the path may become a new folder.
        charge_quota(Bytes(limits::MIN_ENTRY_SIZE.0 * self.relative.components().count() as u64))?;
        if is_archive {
            fs::create_dir_all(&staged).map_err(|cause| self.io_error(cause))?;
            archive::unpack(body, &staged, charge_quota)?;
        } else {
            fs::create_dir_all(staged.parent().unwrap_or(&staging)).map_err(|cause| self.io_error(cause))?;
            archive::receive_file(body, &staged, charge_quota)?;
        }
        // An archive that is pushed to the root can hold the reserved names too.
        if staging.join(RESULTS).exists() || staging.join(SAVES).exists() {
            return Err(reserved_name_error());
        }

        // No job can write the lasting folder, so it holds no links, and plain paths are safe here.
        let merged = disk::merge(&staging, &app.layout.files(tenant)).map_err(|cause| self.io_error(cause));
        // A merge that failed may still have moved some files.
        update_disk_usage(app, tenant)?;
        merged
    }

    /// Removes a file or a folder. Removing `jobs/ID` removes the whole job, with its logs and its row in the database.
    pub fn remove(&self, app: &App, tenant: TenantId) -> Result<()> {
        let Some(first_component) = self.relative.iter().next() else {
            return Err(Error::invalid(Reason::BadPath, "name what is to be removed"));
        };
        if !self.in_results {
            self.remove_from_disk(app).map_err(|cause| self.io_error(cause))?;
            return update_disk_usage(app, tenant);
        }

        let Some(id) = first_component.to_str().and_then(parse_job_id) else {
            return Err(self.io_error(io::ErrorKind::NotFound.into()));
        };
        if !app.store.job(tenant, id)?.state.is_final() {
            return Err(Error::invalid(Reason::JobActive, format!("job {id} has not ended; cancel it first")));
        }
        let folders = app.layout.job(tenant, id);
        let is_whole_job = self.relative == first_component;
        if is_whole_job {
            for folder in folders.both() {
                disk::remove(folder).map_err(|cause| self.io_error(cause))?;
            }
            app.store.delete_job(id)
        } else {
            self.remove_from_disk(app).map_err(|cause| self.io_error(cause))?;
            app.store.set_job_bytes(id, disk::billed_usage(folders.both()))
        }
    }

    /// Moves the entry to a staging folder and removes it there, so that nobody sees it half removed. A full disk has
    /// no room for a staging folder, so there the entry is removed in place.
    fn remove_from_disk(&self, app: &App) -> io::Result<()> {
        let (parent, name) = self.parent_and_name()?;
        // This fails if the entry does not exist.
        parent.symlink_metadata(&name)?;
        let move_aside = || -> io::Result<_> {
            let trash = app.layout.create_staging_folder()?;
            parent.rename(&name, &Dir::open_ambient_dir(&trash, ambient_authority())?, "removed")?;
            Ok(trash)
        };
        match move_aside() {
            Ok(trash) => disk::remove(trash.path()),
            Err(cause) if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
                disk::remove_entry(&parent, &name)
            }
            Err(cause) => Err(cause),
        }
    }
}

/// Describes one entry of a folder. A link, or an entry that cannot be read, gives `None`.
fn listing_entry(entry: DirEntry) -> Option<Entry> {
    let metadata = entry.metadata().ok()?;
    if metadata.is_symlink() {
        return None;
    }
    let name = entry.file_name().to_string_lossy().into_owned();
    Some(Entry { name, bytes: metadata.is_file().then(|| metadata.len()) })
}

/// Parses the name of a job's folder. Other spellings of the number, such as `007`, name no folder.
fn parse_job_id(name: &str) -> Option<JobId> {
    let id = JobId(name.parse().ok()?);
    (id.to_string() == name).then_some(id)
}

fn reserved_name_error() -> Error {
    Error::invalid(Reason::BadPath, format!("{RESULTS}/ and {SAVES}/ are for your jobs' results; push to another name"))
}

/// Measures a tenant's lasting folder, and stores its size in the database.
pub fn update_disk_usage(app: &App, tenant: TenantId) -> Result<()> {
    // Measurements run one at a time, so that an older one is never stored over a newer one.
    app.one_at_a_time(tenant, SlowTask::MeasureFiles, || {
        let used = disk::billed_usage([app.layout.files(tenant).as_path()]);
        // The tenant is not charged for the lasting folder's own entry.
        app.store.set_files_bytes(tenant, used - limits::MIN_ENTRY_SIZE)
    })
}
