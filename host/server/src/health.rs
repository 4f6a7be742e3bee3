//! Whether a job could run now, as far as the server's disks decide that.

use std::io::Write;
use std::path::Path;

use fthost_types::{Bytes, Error, Reason, Result};

use crate::App;

/// A disk with less free than this counts as full.
const LEAST_FREE: Bytes = Bytes::mib(1);

/// Fails if the database, the state folder or `TMPDIR` takes no writes. Anyone may read the error, so it names no
/// tenant.
pub fn check(app: &App) -> Result<()> {
    check_folder("the server's state folder", app.layout.root())?;
    check_folder("the server's TMPDIR", &std::env::temp_dir())?;
    app.store.commit_deferred()
}

fn check_folder(name: &str, folder: &Path) -> Result<()> {
    let disk = rustix::fs::statvfs(folder).map_err(|cause| Error::io(name, &cause.into()))?;
    let free = Bytes(disk.f_bavail.saturating_mul(disk.f_frsize));
    // Some network and FUSE file systems report no size at all.
    if disk.f_blocks > 0 && free < LEAST_FREE {
        return Err(Error::failed(
            Reason::DiskFull,
            format!("{name}: no room on the disk: {free} is free; free some space"),
        ));
    }
    // Only a write shows a used-up quota, a lack of inodes, or a disk that has become read-only.
    let written = tempfile::tempfile_in(folder).and_then(|mut file| file.write_all(&[0; 4096]));
    written.map_err(|cause| Error::io(name, &cause))
}
