//! Disk space that is set aside for the database, so that it opens and takes changes on a full disk.
//!
//! SQLite appends each change to its write-ahead log, and starts again at the log's beginning after a checkpoint.
//! So a log whose blocks are already allocated needs no more. SQLite takes a log of zeros for an empty one.

use std::fs::File;
use std::path::{Path, PathBuf};

use fthost_types::Bytes;
use rustix::fs::{FallocateFlags, fallocate};

/// Room for about 500 pages.
const LOG: Bytes = Bytes::mib(2);
/// The log's index, whose first block covers about 4,000 pages.
const INDEX: Bytes = Bytes(32 << 10);
/// A checkpoint follows so many pages. The rest of the log serves while a checkpoint has no room to grow the database.
pub const CHECKPOINT_PAGES: u32 = 64;

/// SQLite deletes the log and its index when the last connection closes. Dropping this puts empty ones in their place.
///
/// It must be dropped after the connection, since closing the index releases all of this process's locks on it.
pub struct WalReserve {
    database: PathBuf,
}

impl WalReserve {
    /// `database` must be open, so that SQLite keeps its log.
    pub fn new(database: &Path) -> Self {
        let reserve = Self { database: database.to_owned() };
        reserve.allocate("-wal", LOG);
        reserve
    }

    /// Changes no byte that the file already has, so it is safe while another process uses the database.
    fn allocate(&self, suffix: &str, size: Bytes) {
        let mut path = self.database.clone().into_os_string();
        path.push(suffix);
        // The database works without a reserve, where the disk is already full or its file system keeps none.
        if let Ok(file) = File::options().write(true).create(true).truncate(false).open(path) {
            let _ = fallocate(&file, FallocateFlags::empty(), 0, size.0);
        }
    }
}

impl Drop for WalReserve {
    fn drop(&mut self) {
        self.allocate("-shm", INDEX);
        self.allocate("-wal", LOG);
    }
}
