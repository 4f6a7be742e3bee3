//! Changes that the server must know of even while the disk refuses them, such as the end of a job.
//!
//! Such changes wait in an open transaction. The server's reads see them at once, and they are committed when the disk
//! takes writes again.

use rusqlite::{Connection, ErrorCode};

/// A function that runs a statement and returns how many rows it changed. It may be run again after a rollback.
pub type Change = Box<dyn Fn(&Connection) -> rusqlite::Result<usize> + Send>;

/// A connection, with the changes that the disk has refused so far.
pub struct Database {
    pub connection: Connection,
    /// The changes that are not yet on the disk, oldest first.
    deferred: Vec<Change>,
}

/// Whether the disk refused a write. SQLite reports a used-up quota or a limit on file sizes as an I/O error.
pub fn is_refused_write(cause: &rusqlite::Error) -> bool {
    matches!(cause.sqlite_error_code(), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
}

impl Database {
    pub fn new(connection: Connection) -> Self {
        Self { connection, deferred: Vec::new() }
    }

    /// Commits `change` if the disk allows, and defers it otherwise.
    pub fn apply(&mut self, change: Change) -> rusqlite::Result<()> {
        if self.commit_deferred().is_ok() {
            match change(&self.connection) {
                Err(cause) if is_refused_write(&cause) => {}
                outcome => return outcome.map(drop),
            }
        }
        self.open_transaction()?;
        let changed_rows = change(&self.connection)?;
        if changed_rows > 0 {
            self.deferred.push(change);
        }
        Ok(())
    }

    /// Commits the deferred changes. On success, every change so far is on the disk, and no transaction is open.
    pub fn commit_deferred(&mut self) -> rusqlite::Result<()> {
        if self.deferred.is_empty() && !self.in_transaction() {
            return Ok(());
        }
        self.open_transaction()?;
        let committed = self.connection.execute_batch("COMMIT");
        match committed {
            Ok(()) => self.deferred.clear(),
            // SQLite has rolled the changes back, so they are replayed for reads to see.
            Err(_) => self.open_transaction()?,
        }
        committed
    }

    fn in_transaction(&self) -> bool {
        !self.connection.is_autocommit()
    }

    /// Opens a transaction and replays the deferred changes in it, unless that transaction is open already.
    fn open_transaction(&mut self) -> rusqlite::Result<()> {
        if self.in_transaction() {
            return Ok(());
        }
        self.connection.execute_batch("BEGIN IMMEDIATE")?;
        let replayed = self.deferred.iter().try_for_each(|change| change(&self.connection).map(drop));
        if replayed.is_err() && self.in_transaction() {
            self.connection.execute_batch("ROLLBACK")?;
        }
        replayed
    }
}
