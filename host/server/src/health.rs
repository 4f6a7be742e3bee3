//! The health check: whether the server's disks would let a job run now.

use std::io::Write;
use std::path::Path;

use fthost_types::{Bytes, Error, Reason, Result};

use crate::app::App;

/// A disk with less free space than this counts as full.
const MIN_FREE_SPACE: Bytes = Bytes::mib(1);

/// Fails if the database, the state folder or `TMPDIR` refuses writes. Anyone may read the error, so it names no
/// tenant.
pub fn check(app: &App) -> Result<()> {
    check_writable("the server's state folder", app.layout.root())?;
    check_writable("the server's TMPDIR", &std::env::temp_dir())?;
    app.store.commit_deferred()
}

fn check_writable(name: &str, folder: &Path) -> Result<()> {
    let disk = rustix::fs::statvfs(folder).map_err(|cause| Error::io(name, &cause.into()))?;
    let free = Bytes(disk.f_bavail.saturating_mul(disk.f_frsize));
    // Some network and FUSE file systems report no size at all.
    if disk.f_blocks > 0 && free < MIN_FREE_SPACE {
        return Err(Error::failed(
            Reason::DiskFull,
            format!("{name}: no room on the disk: {free} is free; free some space"),
        ));
    }
    // Only a write reveals a used-up quota, a lack of inodes, or a disk that has become read-only.
    let io_error = |cause| Error::io(name, &cause);
    let mut file = tempfile::tempfile_in(folder).map_err(io_error)?;
    file.write_all(&[0; 4096]).map_err(io_error)
}
