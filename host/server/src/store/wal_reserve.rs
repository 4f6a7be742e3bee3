//! Disk space that is set aside for the database, so that it opens and takes changes on a full disk.
//!
//! SQLite appends each change to its write-ahead log, and starts again at the log's beginning after a checkpoint.
//! So a log whose blocks are already allocated needs no more. SQLite takes a log of zeros for an empty one.

use std::fs::File;
use std::path::{Path, PathBuf};

use fthost_types::Bytes;
use rustix::fs::{FallocateFlags, fallocate};

/// The size of the write-ahead log, which holds about 500 pages.
const WAL_SIZE: Bytes = Bytes::mib(2);
/// The size of the first block of the log's index, which covers about 4,000 pages.
const WAL_INDEX_SIZE: Bytes = Bytes(32 << 10);
/// SQLite checkpoints the log once it holds this many pages. The rest of the log takes further changes while a
/// checkpoint has no room to grow the database.
pub const CHECKPOINT_PAGES: u32 = 64;

/// A guard that keeps the log's blocks allocated. SQLite deletes the log and its index when the last connection closes,
/// so dropping the guard puts empty ones in their place.
///
/// It must be dropped after the connection, since closing the index releases all of this process's locks on it.
pub struct WalReserve {
    database: PathBuf,
}

impl WalReserve {
    /// Allocates the log of `database`. The database must be open, so that SQLite keeps the log.
    pub fn new(database: &Path) -> Self {
        let reserve = Self { database: database.to_owned() };
        reserve.allocate("-wal", WAL_SIZE);
        reserve
    }

    /// Allocates the first `size` bytes of the file whose name is the database's plus `suffix`.
    ///
    /// This changes no byte that the file already has, so it is safe while another process uses the database.
    fn allocate(&self, suffix: &str, size: Bytes) {
        let mut path = self.database.clone().into_os_string();
        path.push(suffix);
        // Failures are ignored. The disk may be full already or lack `fallocate`, and the database works without it.
        if let Ok(file) = File::options().write(true).create(true).truncate(false).open(path) {
            let _ = fallocate(&file, FallocateFlags::empty(), 0, size.0);
        }
    }
}

impl Drop for WalReserve {
    fn drop(&mut self) {
        self.allocate("-shm", WAL_INDEX_SIZE);
        self.allocate("-wal", WAL_SIZE);
    }
}
