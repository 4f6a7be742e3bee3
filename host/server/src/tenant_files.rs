//! A tenant's files: its lasting folder, and under `jobs/` its jobs' results.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cap_std::ambient_authority;
use cap_std::fs::Dir;
use fthost_types::{Bytes, Error, Reason, Result};

use crate::api::{Entry, Listing, RESULTS, SAVES};
use crate::store::{JobId, TenantId};
use crate::transfer::Transfer;
use crate::{App, SlowTask, archive, disk, limits};

/// A path as a tenant names it. Results may hold links that a guest made, so all is opened through `root`.
pub struct TenantPath {
    pub shown: PathBuf,
    root: Dir,
    rest: PathBuf,
    in_results: bool,
}

pub enum Content {
    File(File, u64),
    /// Its parent, and its name there.
    Folder(Dir, PathBuf),
}

impl TenantPath {
    pub fn find(app: &App, tenant: TenantId, path: &str) -> Result<Self> {
        let shown = archive::plain(path.as_ref())?;
        let (root, rest, in_results) = match shown.strip_prefix(RESULTS) {
            Ok(rest) => (app.layout.results(tenant), rest.to_owned(), true),
            Err(_) => (app.layout.files(tenant), shown.clone(), false),
        };
        let root = fs::create_dir_all(&root).and_then(|()| Dir::open_ambient_dir(root, ambient_authority()));
        Ok(Self { root: root.map_err(|cause| Error::io("your folder", &cause))?, rest, shown, in_results })
    }

    fn io_error(&self, cause: io::Error) -> Error {
        Error::io(format_args!("{:?}", self.shown), &cause)
    }

    fn parent_and_name(&self) -> io::Result<(Dir, PathBuf)> {
        let parent = Path::new(".").join(self.rest.parent().unwrap_or(&self.rest));
        Ok((self.root.open_dir(parent)?, self.rest.file_name().unwrap_or(".".as_ref()).into()))
    }

    pub fn content(&self) -> Result<Content> {
        let open = || {
            let (parent, name) = self.parent_and_name()?;
            match parent.symlink_metadata(&name)? {
                found if found.is_dir() => Ok(Content::Folder(parent, name)),
                found if found.is_file() => archive::open_file(&parent, &name)
                    .and_then(|file| Ok((file.metadata()?.len(), file)))
                    .map(|(len, file)| Content::File(file, len)),
                _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "is a link, which is not followed")),
            }
        };
        open().map_err(|cause| self.io_error(cause))
    }

    pub fn list(&self) -> Result<Listing> {
        let (parent, name) = match self.content()? {
            Content::Folder(parent, name) => (parent, name),
            Content::File(_, len) => {
                return Ok(Listing { entries: vec![Entry { name: self.name(), bytes: Some(len) }], truncated: false });
            }
        };
        let describe = |entry: cap_std::fs::DirEntry| {
            let found = entry.metadata().ok().filter(|found| !found.is_symlink())?;
            Some(Entry {
                name: entry.file_name().to_string_lossy().into_owned(),
                bytes: found.is_file().then(|| found.len()),
            })
        };
        let found = parent.read_dir(name).map_err(|cause| self.io_error(cause))?.flatten().filter_map(describe);
        let results = self.shown.as_os_str().is_empty().then(|| Entry { name: RESULTS.to_owned(), bytes: None });
        let mut entries: Vec<_> = results.into_iter().chain(found).take(limits::MAX_LISTING_ENTRIES + 1).collect();
        let truncated = entries.drain(limits::MAX_LISTING_ENTRIES.min(entries.len())..).count() > 0;
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Listing { entries, truncated })
    }

    pub fn name(&self) -> String {
        self.shown.file_name().map_or("files".into(), |name| name.to_string_lossy()).into_owned()
    }

    /// Adds a file, or an archive's files, once all of it has arrived.
    pub fn store(
        &self,
        app: &App,
        tenant: TenantId,
        transfer: &mut Transfer,
        body: impl Read,
        is_folder: bool,
    ) -> Result<()> {
        let reserved = || {
            Error::invalid(
                Reason::BadPath,
                format!("{RESULTS}/ and {SAVES}/ are for your jobs' results; push to another name"),
            )
        };
        if self.in_results || self.rest.starts_with(SAVES) {
            return Err(reserved());
        } else if self.rest.as_os_str().is_empty() && !is_folder {
            return Err(Error::invalid(Reason::BadPath, "a file needs a name"));
        }
        let staging = transfer.staging()?;
        let staged = staging.join(&self.rest);
        let admit = &mut |bytes| transfer.admit(bytes);
        admit(Bytes(limits::MIN_ENTRY_SIZE.0 * self.rest.components().count() as u64))?;
        fs::create_dir_all(if is_folder { &staged } else { staged.parent().unwrap_or(&staging) })
            .map_err(|cause| self.io_error(cause))?;
        if is_folder {
            archive::unpack(body, &staged, admit)
        } else {
            archive::receive(body, &staged, admit).map(drop)
        }?;
        if [RESULTS, SAVES].iter().any(|name| staging.join(name).exists()) {
            return Err(reserved());
        }
        // No job can write the lasting folder, so it holds no links.
        let merged = disk::merge(&staging, &app.layout.files(tenant)).map_err(|cause| self.io_error(cause));
        measure(app, tenant).and(merged)
    }

    /// `jobs/ID` is the whole job, with its logs and its entry.
    pub fn remove(&self, app: &App, tenant: TenantId) -> Result<()> {
        let Some(first) = self.rest.iter().next() else {
            return Err(Error::invalid(Reason::BadPath, "name what is to be removed"));
        };
        let number = first.to_str().and_then(|name| name.parse().ok().filter(|id: &i64| id.to_string() == name));
        let job = self
            .in_results
            .then(|| number.map(JobId).ok_or_else(|| self.io_error(io::ErrorKind::NotFound.into())))
            .transpose()?;
        if let Some(id) = job
            && !app.store.job(tenant, id)?.state.is_final()
        {
            return Err(Error::invalid(Reason::JobActive, format!("job {id} has not ended; cancel it first")));
        }

        let whole_job = job.filter(|_| self.rest == first);
        let removed = match whole_job {
            Some(id) => app.layout.job(tenant, id).both().into_iter().try_for_each(disk::remove),
            None => self.discard(app),
        };
        removed.map_err(|cause| self.io_error(cause))?;
        match (job, whole_job) {
            (_, Some(id)) => app.store.forget_job(id),
            (Some(id), None) => app.store.set_job_bytes(id, disk::billed_usage(app.layout.job(tenant, id).both())),
            (None, None) => measure(app, tenant),
        }
    }

    /// Moves the entry aside first, so that nobody sees a part of it. A full disk has no room for that.
    fn discard(&self, app: &App) -> io::Result<()> {
        let (parent, name) = self.parent_and_name()?;
        parent.symlink_metadata(&name)?;
        let move_aside = || {
            let bin = app.layout.staging_folder()?;
            parent.rename(&name, &Dir::open_ambient_dir(&bin, ambient_authority())?, "removed")?;
            Ok::<_, io::Error>(bin)
        };
        match move_aside() {
            Ok(bin) => disk::remove(bin.path()),
            Err(cause) if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
                disk::remove_entry(&parent, &name)
            }
            Err(cause) => Err(cause),
        }
    }
}

/// Brings the database's figure for a lasting folder up to date.
pub fn measure(app: &App, tenant: TenantId) -> Result<()> {
    // So that an older measurement is never stored over a newer one.
    app.one_at_a_time(tenant, SlowTask::Measuring, || {
        let used = disk::billed_usage([app.layout.files(tenant).as_path()]);
        app.store.set_files_bytes(tenant, used - limits::MIN_ENTRY_SIZE)
    })
}
