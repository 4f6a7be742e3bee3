//! The database: all that must outlive the server's process, but for files.

mod jobs;
mod tenants;

use std::fmt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use fthost_protocol::{Error, Result};
pub use jobs::{Active, Verdict};
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, ToSql, TransactionBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use tenants::Tenant;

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

/// Several processes may have it open. A change is on the disk when its method returns.
pub struct Store(Mutex<Connection>);

fn failure(cause: rusqlite::Error) -> Error {
    Error::failed("database", format!("the server's database: {cause}"))
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let store = Self(Mutex::new(Connection::open(path).map_err(failure)?));
        let version = store.with(|db| {
            db.busy_timeout(Duration::from_secs(30))?;
            db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")?;
            let change = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let version: usize = change.pragma_query_value(None, "user_version", |row| row.get(0))?;
            for (done, migration) in MIGRATIONS.iter().enumerate().skip(version) {
                change.execute_batch(migration)?;
                change.pragma_update(None, "user_version", done + 1)?;
            }
            change.commit().map(|()| version)
        })?;
        if version > MIGRATIONS.len() {
            return Err(Error::unsupported(format!(
                "{}: has format version {version}; upgrade fthost to open it",
                path.display()
            )));
        }
        Ok(store)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner)).map_err(failure)
    }

    fn change(&self, sql: &str, values: impl rusqlite::Params) -> Result<()> {
        self.with(|db| db.prepare_cached(sql)?.execute(values).map(drop))
    }
}
