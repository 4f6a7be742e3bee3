//! The database: all that must outlive the server's process, but for files.

mod deferred;
mod jobs;
mod reserve;
mod tenants;

use std::fmt;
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
use self::reserve::{CHECKPOINT_PAGES, WalReserve};

/// The format's version is the count of these that have been applied. Add to them, and never edit one.
const MIGRATIONS: [&str; 1] = [include_str!("1.sql")];

macro_rules! id {
    ($name:ident) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub i64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}
id!(TenantId);
id!(JobId);

/// A column that holds JSON.
struct Json<T>(T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        serde_json::to_string(&self.0)
            .map_err(|cause| rusqlite::Error::ToSqlConversionFailure(cause.into()))?
            .to_sql(column)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str_or_null()?.unwrap_or("null")).map(Self).map_err(FromSqlError::other)
    }
}

pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Several processes may have it open. A change is on the disk when its method returns, unless the method says that
/// it is deferred on a full disk.
pub struct Store {
    database: Mutex<Database>,
    /// It follows `database`, so that it is dropped after the connection.
    _reserve: WalReserve,
}

fn failure(cause: rusqlite::Error) -> Error {
    let remedy = if cause.sqlite_error_code() == Some(ErrorCode::DiskFull) { "; free some space" } else { "" };
    Error::failed(Reason::Database, format!("the server's database: {cause}{remedy}"))
}

/// Opens the database in SQLite's `locking_mode`, and migrates it. Also returns the format version that it found.
fn connect(path: &Path, locking_mode: &str) -> rusqlite::Result<(Connection, usize)> {
    let mut db = Connection::open(path)?;
    db.busy_timeout(Duration::from_secs(30))?;
    db.pragma_update(None, "locking_mode", locking_mode)?;
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")?;
    db.pragma_update(None, "wal_autocheckpoint", CHECKPOINT_PAGES)?;
    let read_version = |db: &Connection| db.pragma_query_value(None, "user_version", |row| row.get::<_, usize>(0));
    let version = read_version(&db)?;
    if version < MIGRATIONS.len() {
        let change = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Another process may have migrated it meanwhile.
        for (done, migration) in MIGRATIONS.iter().enumerate().skip(read_version(&change)?) {
            change.execute_batch(migration)?;
            change.pragma_update(None, "user_version", done + 1)?;
        }
        change.commit()?;
    }
    Ok((db, version))
}

impl Store {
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
        let (connection, version) = connected.map_err(failure)?;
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

    /// Reads see deferred changes too.
    fn read<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        work(&self.database().connection).map_err(failure)
    }

    /// For changes that must be on the disk, or else not happen.
    fn write<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut database = self.database();
        database.commit_deferred().and_then(|()| work(&mut database.connection)).map_err(failure)
    }

    fn change(&self, sql: &str, values: impl rusqlite::Params) -> Result<()> {
        self.write(|db| db.prepare_cached(sql)?.execute(values).map(drop))
    }

    /// For changes that take effect at once, and reach the disk when it has room.
    fn change_or_defer(&self, change: impl Fn(&Connection) -> rusqlite::Result<usize> + Send + 'static) -> Result<()> {
        self.database().apply(Box::new(change)).map_err(failure)
    }

    /// Fails if the disk still refuses the changes that were deferred.
    pub(crate) fn commit_deferred(&self) -> Result<()> {
        self.database().commit_deferred().map_err(failure)
    }
}
