//! Changes that the server must know of even while the disk refuses them, such as the end of a job.
//!
//! Such changes wait in an open transaction. The server's reads see them at once, and they are committed when the disk
//! takes writes again.

use rusqlite::{Connection, ErrorCode};

/// Runs a statement, and returns how many rows it changed. It may be run again after a rollback.
pub type Change = Box<dyn Fn(&Connection) -> rusqlite::Result<usize> + Send>;

pub struct Database {
    pub connection: Connection,
    /// The changes that are not yet on the disk, in their order.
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
        if change(&self.connection)? > 0 {
            self.deferred.push(change);
        }
        Ok(())
    }

    /// If it succeeds, every change so far is on the disk, and no transaction is open.
    pub fn commit_deferred(&mut self) -> rusqlite::Result<()> {
        if self.deferred.is_empty() && self.connection.is_autocommit() {
            return Ok(());
        }
        self.open_transaction()?;
        let committed = self.connection.execute_batch("COMMIT");
        match committed {
            Ok(()) => self.deferred.clear(),
            // SQLite has rolled the changes back.
            Err(_) => self.open_transaction()?,
        }
        committed
    }

    /// Opens the transaction that holds the deferred changes, unless it is open.
    fn open_transaction(&mut self) -> rusqlite::Result<()> {
        if !self.connection.is_autocommit() {
            return Ok(());
        }
        self.connection.execute_batch("BEGIN IMMEDIATE")?;
        let replayed = self.deferred.iter().try_for_each(|change| change(&self.connection).map(drop));
        if replayed.is_err() && !self.connection.is_autocommit() {
            self.connection.execute_batch("ROLLBACK")?;
        }
        replayed
    }
}
