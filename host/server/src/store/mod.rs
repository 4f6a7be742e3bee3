//! The SQLite database of tenants and jobs. Apart from files, it holds everything that must survive a restart.

mod deferred;
mod jobs;
mod tenants;
mod wal_reserve;

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use fthost_types::{Error, Reason, Result};
pub use jobs::{ActiveJob, AttemptOutcome};
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, ErrorCode, ToSql, TransactionBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use tenants::Tenant;

use self::deferred::{Database, is_refused_write};
use self::wal_reserve::{CHECKPOINT_PAGES, WalReserve};

/// The schema migrations. A database's format version is the number of them that it has applied, so add new ones at the
/// end and never edit one.
const MIGRATIONS: [&str; 1] = [include_str!("1.sql")];

/// A column that holds JSON.
struct Json<T>(T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        let text =
            serde_json::to_string(&self.0).map_err(|cause| rusqlite::Error::ToSqlConversionFailure(cause.into()))?;
        text.to_sql(column)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let text = value.as_str_or_null()?.unwrap_or("null");
        serde_json::from_str(text).map(Self).map_err(FromSqlError::other)
    }
}

/// Returns the time in seconds since 1970.
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// A connection to the database, which several processes may have open.
///
/// A change is on the disk when its method returns, unless the method says that it is deferred on a full disk.
pub struct Store {
    database: Mutex<Database>,
    /// This field must come after `database`, so that it is dropped after the connection.
    _reserve: WalReserve,
}

fn database_error(cause: rusqlite::Error) -> Error {
    let remedy = if cause.sqlite_error_code() == Some(ErrorCode::DiskFull) { "; free some space" } else { "" };
    Error::failed(Reason::Database, format!("the server's database: {cause}{remedy}"))
}

/// Opens the database in SQLite's `locking_mode`, and migrates it. Also returns the format version from before that.
fn connect(path: &Path, locking_mode: &str) -> rusqlite::Result<(Connection, usize)> {
    let mut db = Connection::open(path)?;
    db.busy_timeout(Duration::from_secs(30))?;
    db.pragma_update(None, "locking_mode", locking_mode)?;
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")?;
    db.pragma_update(None, "wal_autocheckpoint", CHECKPOINT_PAGES)?;
    let read_version = |db: &Connection| db.pragma_query_value(None, "user_version", |row| row.get::<_, usize>(0));
    let version = read_version(&db)?;
    if version < MIGRATIONS.len() {
        let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Another process may have migrated it meanwhile.
        let applied = read_version(&transaction)?;
        for (index, migration) in MIGRATIONS.iter().enumerate().skip(applied) {
            transaction.execute_batch(migration)?;
            transaction.pragma_update(None, "user_version", index + 1)?;
        }
        transaction.commit()?;
    }
    Ok((db, version))
}

impl Store {
    /// Opens the database, and creates or migrates it if necessary.
    pub fn open(path: &Path) -> Result<Self> {
        let connected = match connect(path, "NORMAL") {
            // Sharing the database takes an index file, and the disk has no room for one.
            Err(cause) if is_refused_write(&cause) => {
                tracing::warn!(
                    "the disk is full, so the database is opened for this server alone; \
                     `fthost tenant` works again once the server is restarted with free space"
                );
                connect(path, "EXCLUSIVE")
            }
            connected => connected,
        };
        let (connection, version) = connected.map_err(database_error)?;
        if version > MIGRATIONS.len() {
            return Err(Error::unsupported(format!(
                "{}: has format version {version}; upgrade fthost to open it",
                path.display()
            )));
        }
        Ok(Self { database: Mutex::new(Database::new(connection)), _reserve: WalReserve::new(path) })
    }

    fn database(&self) -> MutexGuard<'_, Database> {
        self.database.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a query, which sees deferred changes too.
    fn read<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        work(&self.database().connection).map_err(database_error)
    }

    /// Makes a change that must either reach the disk or not happen. Deferred changes are committed first.
    fn write<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut database = self.database();
        database.commit_deferred().map_err(database_error)?;
        work(&mut database.connection).map_err(database_error)
    }

    /// Runs one statement through [`write`](Self::write).
    fn execute(&self, sql: &str, values: impl rusqlite::Params) -> Result<()> {
        self.write(|db| db.prepare_cached(sql)?.execute(values).map(drop))
    }

    /// Makes a change that takes effect at once, and that reaches the disk when the disk has room.
    fn write_or_defer(&self, change: impl Fn(&Connection) -> rusqlite::Result<usize> + Send + 'static) -> Result<()> {
        self.database().apply(Box::new(change)).map_err(database_error)
    }

    /// Commits the deferred changes, and fails if the disk still refuses them.
    pub(crate) fn commit_deferred(&self) -> Result<()> {
        self.database().commit_deferred().map_err(database_error)
    }
}
