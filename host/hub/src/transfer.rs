//! Downloads one file into a blob. The blob gets its name only after its size and its hash are right.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use fthost_types::{Bytes, Error, Reason, Result};
use reqwest::header::CONTENT_RANGE;
use reqwest::{Response, StatusCode};

use crate::cache::{CommitCache, RepoCache, remove_if_present};
use crate::checksum::Checksum;
use crate::client::{AttemptError, Client, FileMetadata, header_text};
use crate::progress::FileProgress;
use crate::reporter::Reporter;

/// The disk space that a download leaves free for other work. On a small disk it leaves a fiftieth instead.
const DISK_RESERVE: Bytes = Bytes::mib(256);
const CHECK_DISK_EVERY: Bytes = Bytes::mib(8);
const TRY_LOCK_EVERY: Duration = Duration::from_millis(200);
/// The most times that a file is completed and hashed. The first attempt may have continued a bad partial file, so a
/// wrong hash gets one more attempt from the start.
const MAX_FULL_DOWNLOADS: usize = 2;

/// Refuses to download `needed` more bytes if they would fill the cache's disk.
pub fn check_disk(cache: &RepoCache, needed: Bytes) -> Result<()> {
    let folder = cache.folder.join("blobs");
    let disk = rustix::fs::statvfs(&folder).map_err(|cause| Error::io(folder.display(), &cause.into()))?;
    let free = Bytes(disk.f_bavail.saturating_mul(disk.f_frsize));
    let reserve = DISK_RESERVE.min(Bytes(disk.f_blocks.saturating_mul(disk.f_frsize) / 50));
    // Some network file systems report no size at all.
    if needed == Bytes::ZERO || disk.f_blocks == 0 || needed + reserve <= free {
        return Ok(());
    }
    let message = format!(
        "{}: the download needs {needed}, and the disk of {} has {free} free, of which {reserve} must stay free; free \
         some space, or set HF_HUB_CACHE to a folder on a larger disk",
        cache.repo,
        cache.folder.display()
    );
    Err(Error::failed(Reason::DiskFull, message))
}

fn file_size(path: &Path) -> Option<Bytes> {
    fs::metadata(path).ok().map(|metadata| Bytes(metadata.len()))
}

/// The download of one file.
pub struct Transfer<'a> {
    pub client: &'a Client<'a>,
    pub cache: &'a CommitCache,
    pub reporter: &'a dyn Reporter,
    /// The file's path within the repository.
    pub file: &'a str,
    pub metadata: FileMetadata,
}

impl Transfer<'_> {
    /// Returns the disk space that this transfer has yet to take.
    pub fn remaining(&self) -> Bytes {
        let FileMetadata { etag, size, .. } = &self.metadata;
        let cache = &self.cache.repo_cache;
        let present = file_size(&cache.blob(etag)).or_else(|| file_size(&cache.partial_blob(etag)));
        *size - present.unwrap_or_default()
    }

    /// Returns whether the file at `path` has the size that the hub gave, and also the hash if the hub gave one.
    pub fn is_intact(&self, path: &Path) -> Result<bool> {
        if file_size(path) != Some(self.metadata.size) {
            return Ok(false);
        }
        let Some(checksum) = Checksum::of_etag(&self.metadata.etag) else { return Ok(true) };
        let mut progress = FileProgress::new(self.reporter, format!("checking {}", self.label()), Bytes::ZERO);
        checksum
            .matches(path, || progress.report_if_due(Bytes::ZERO))
            .map_err(|cause| Error::io(path.display(), &cause))
    }

    /// Downloads the file and links it into its snapshot. `queued_bytes` is the disk space that the transfers after
    /// this one need.
    pub fn run(&self, queued_bytes: Bytes) -> Result<()> {
        let etag = &self.metadata.etag;
        let _lock = self.lock()?;
        // Another process or another commit may have downloaded the blob, and an older client may have corrupted it.
        let blob = self.cache.repo_cache.blob(etag);
        if !self.is_intact(&blob)? {
            remove_if_present(&blob)?;
            let partial = self.cache.repo_cache.partial_blob(etag);
            let downloaded = self.download(&partial, queued_bytes);
            if downloaded.as_ref().is_err_and(|error| error.reason == Reason::DiskFull) {
                remove_if_present(&partial)?;
            }
            downloaded?;
            fs::rename(&partial, &blob).map_err(|cause| Error::io(blob.display(), &cause))?;
        }
        self.cache.link(self.file, etag)
    }

    fn label(&self) -> String {
        format!("{}/{}", self.cache.repo_cache.repo, self.file)
    }

    /// Waits until no other process is downloading this blob. The lock is held until the returned file is dropped.
    fn lock(&self) -> Result<File> {
        let lock = self.cache.repo_cache.open_lock(&self.metadata.etag)?;
        let mut progress = FileProgress::new(self.reporter, format!("waiting for {}", self.label()), Bytes::ZERO);
        let mut has_notified = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::Error(cause)) => return Err(Error::io(format!("locking {}", self.label()), &cause)),
                Err(TryLockError::WouldBlock) => {}
            }
            if !has_notified {
                self.reporter.notice(format!("waiting for another process that is downloading {}", self.label()));
                has_notified = true;
            }
            progress.report(Bytes::ZERO);
            std::thread::sleep(TRY_LOCK_EVERY);
        }
    }

    /// Downloads into the file at `path`, resuming after the bytes that it holds, until it is intact and synced.
    fn download(&self, path: &Path, queued_bytes: Bytes) -> Result<()> {
        // Without a hash, nothing could show that an earlier run's bytes are the right ones.
        if Checksum::of_etag(&self.metadata.etag).is_none() {
            remove_if_present(path)?;
        }
        for _ in 0..MAX_FULL_DOWNLOADS {
            let mut partial = PartialFile::open(path)?;
            let mut furthest = partial.len;
            while partial.len < self.metadata.size {
                // A connection that got further than any before it uses up no retry, however it ended.
                self.client.with_retries(self.file, || match self.append(&mut partial, queued_bytes) {
                    Err(AttemptError::Transient { retry_after: None, .. }) if partial.len > furthest => Ok(()),
                    result => result,
                })?;
                furthest = partial.len;
            }
            if self.is_intact(path)? {
                return partial.file.sync_all().map_err(|cause| partial.error(&cause));
            }
            remove_if_present(path)?;
        }
        let cause = format!("what arrived does not have the hash {}, so it was not kept", self.metadata.etag);
        Err(self.client.failed(self.file, &cause))
    }

    /// Makes one request for the rest of the file, and appends what arrives.
    fn append(&self, partial: &mut PartialFile, queued_bytes: Bytes) -> Result<(), AttemptError> {
        let size = self.metadata.size;
        let mut response = self.client.get_file(&self.cache.commit, self.file, partial.len)?;
        if [StatusCode::PARTIAL_CONTENT, StatusCode::RANGE_NOT_SATISFIABLE].contains(&response.status()) {
            if range_start(&response) != Some(partial.len) {
                partial.clear()?;
                return Err(AttemptError::transient("the hub did not send the part of the file that was asked for"));
            }
        } else if let Some(length) = response.content_length().map(Bytes).filter(|length| *length != size) {
            return Err(AttemptError::transient(format!("the hub sent {} bytes for a file of {}", length.0, size.0)));
        } else {
            // A server that ignores Range sends the file from its start.
            partial.clear()?;
        }

        let mut progress = FileProgress::new(self.reporter, self.label(), size);
        progress.report(partial.len);
        let mut disk_checked_at = partial.len;
        let mut write = |chunk: &[u8]| {
            if partial.len + Bytes::from(chunk.len()) > size {
                partial.clear()?;
                return Err(AttemptError::transient(format!("the hub sent more than the file's {} bytes", size.0)));
            }
            partial.append(chunk)?;
            progress.report_if_due(partial.len);
            // Other downloads and jobs may be taking the space that was free at the start.
            if partial.len - disk_checked_at >= CHECK_DISK_EVERY {
                disk_checked_at = partial.len;
                check_disk(&self.cache.repo_cache, size - partial.len + queued_bytes)?;
            }
            Ok(())
        };
        while self.client.read_chunk(&mut response, &mut write)? {}
        if partial.len < size {
            return Err(AttemptError::transient(format!("the hub sent only {} of {} bytes", partial.len.0, size.0)));
        }
        Ok(())
    }
}

/// Returns the first number in the header `Content-Range: bytes 100-199/200`.
fn range_start(response: &Response) -> Option<Bytes> {
    let range = header_text(response.headers(), CONTENT_RANGE.as_str())?.strip_prefix("bytes ")?;
    range.split_once('-')?.0.parse().ok().map(Bytes)
}

/// A blob that is being downloaded, open for appending.
struct PartialFile<'a> {
    path: &'a Path,
    file: File,
    len: Bytes,
}

impl<'a> PartialFile<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let io_error = |cause| Error::io(path.display(), &cause);
        let file = File::options().create(true).append(true).open(path).map_err(io_error)?;
        let len = Bytes(file.metadata().map_err(io_error)?.len());
        Ok(Self { path, file, len })
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|cause| self.error(&cause))?;
        self.len += Bytes::from(bytes.len());
        Ok(())
    }

    fn clear(&mut self) -> Result<()> {
        self.len = Bytes::ZERO;
        self.file.set_len(0).map_err(|cause| self.error(&cause))
    }

    fn error(&self, cause: &io::Error) -> Error {
        Error::io(self.path.display(), cause)
    }
}
