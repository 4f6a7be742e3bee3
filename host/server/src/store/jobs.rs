use fthost_types::{Bytes, Error, Reason, Result};
use rusqlite::{OptionalExtension, Row, TransactionBehavior, params};
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::{JobId, Json, Store, TenantId, now};
use crate::api::{Job, JobRequest, Kind, State};
use crate::scheduler_policy::ResourceRequest;
use crate::ticket::Ending;

/// A job that is queued or running.
#[derive(Clone)]
pub struct ActiveJob {
    pub id: JobId,
    pub tenant: TenantId,
    pub state: State,
    /// Whether that has been asked for.
    pub cancelled: bool,
    pub resources: ResourceRequest,
    pub devices: Vec<String>,
    pub starts: u64,
    pub disk: Bytes,
}

/// How a job's start has ended.
#[derive(Clone)]
pub enum AttemptOutcome {
    Requeue,
    Final(State, Ending),
}

fn named<T: DeserializeOwned>(row: &Row, column: &str) -> rusqlite::Result<T> {
    let name: String = row.get(column)?;
    T::deserialize(name.into_deserializer())
        .map_err(|cause: value::Error| rusqlite::Error::ToSqlConversionFailure(cause.into()))
}

fn job(row: &Row) -> rusqlite::Result<Job> {
    Ok(Job {
        id: row.get("id")?,
        name: row.get("name")?,
        kind: named(row, "kind")?,
        state: named(row, "state")?,
        waiting: None,
        memory_bytes: row.get::<_, Json<ResourceRequest>>("demand")?.0.memory.0,
        devices: row.get::<_, Json<_>>("devices")?.0,
        submitted_at: row.get("submitted_at")?,
        started_at: row.get("started_at")?,
        finished_at: row.get("finished_at")?,
        starts: row.get("starts")?,
        exit_code: row.get("exit_code")?,
        error: row.get::<_, Json<_>>("error")?.0,
        activity: row.get::<_, Json<_>>("activity")?.0,
        disk_bytes: row.get("disk_bytes")?,
    })
}

const SHOWN: &str = "SELECT id, name, kind, state, demand, devices, submitted_at, started_at, finished_at, starts, exit_code, error, activity, disk_bytes FROM jobs";

impl Store {
    /// The job exists only if `place`, which puts its files under its id, succeeds.
    pub(crate) fn add_job(
        &self,
        tenant: TenantId,
        request: &JobRequest,
        resources: &ResourceRequest,
        disk: Bytes,
        place: impl FnOnce(JobId) -> Result<()>,
    ) -> Result<JobId> {
        let sql = "INSERT INTO jobs (tenant, name, kind, demand, submitted_at, disk_bytes, request) VALUES (?, ?, ?, ?, ?, ?, ?)";
        let kind = if request.kind == Kind::Guest { "guest" } else { "config" };
        self.write(|db| {
            let change = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            change
                .execute(sql, params![tenant.0, request.name, kind, Json(resources), now(), disk.0, Json(request)])?;
            let id = JobId(change.last_insert_rowid());
            match place(id) {
                Ok(()) => change.commit().map(|()| Ok(id)),
                Err(error) => Ok(Err(error)),
            }
        })?
    }

    /// Another tenant's job is as absent as one that never was.
    pub(crate) fn job(&self, tenant: TenantId, id: JobId) -> Result<Job> {
        let sql = format!("{SHOWN} WHERE tenant = ? AND id = ?");
        let found = self.read(|db| db.prepare_cached(&sql)?.query_row([tenant.0, id.0], job).optional())?;
        found.ok_or_else(|| Error::invalid(Reason::NotFound, format!("you have no job {id}")))
    }

    /// The newest first.
    pub(crate) fn jobs(&self, tenant: TenantId, before: JobId, limit: u64, only_active: bool) -> Result<Vec<Job>> {
        let filter = if only_active { "INDEXED BY active_jobs WHERE finished_at IS NULL AND" } else { "WHERE" };
        let sql = format!("{SHOWN} {filter} tenant = ? AND id < ? ORDER BY id DESC LIMIT ?");
        self.read(|db| db.prepare_cached(&sql)?.query_map(params![tenant.0, before.0, limit], job)?.collect())
    }

    /// The oldest first.
    pub(crate) fn active(&self) -> Result<Vec<ActiveJob>> {
        let sql =
            "SELECT id, tenant, state, cancelled, demand, devices, starts, disk_bytes FROM jobs INDEXED BY active_jobs
                   WHERE finished_at IS NULL ORDER BY id";
        let active = |row: &Row| {
            Ok(ActiveJob {
                id: JobId(row.get("id")?),
                tenant: TenantId(row.get("tenant")?),
                state: named(row, "state")?,
                cancelled: row.get("cancelled")?,
                resources: row.get::<_, Json<_>>("demand")?.0,
                devices: row.get::<_, Json<_>>("devices")?.0,
                starts: row.get("starts")?,
                disk: Bytes(row.get("disk_bytes")?),
            })
        };
        self.read(|db| db.prepare_cached(sql)?.query_map([], active)?.collect())
    }

    pub(crate) fn request(&self, id: JobId) -> Result<JobRequest> {
        self.read(|db| db.query_row("SELECT request FROM jobs WHERE id = ?", [id.0], |row| row.get::<_, Json<_>>(0)))
            .map(|json| json.0)
    }

    pub(crate) fn start_job(&self, job: &ActiveJob) -> Result<()> {
        let sql = "UPDATE jobs SET state = 'running', demand = ?, devices = ?, started_at = ?, starts = starts + 1 WHERE id = ?";
        self.change(sql, params![Json(&job.resources), Json(&job.devices), now(), job.id.0])
    }

    /// Deferred on a full disk.
    pub(crate) fn ask_to_cancel(&self, id: JobId) -> Result<()> {
        let sql = "UPDATE jobs SET cancelled = 1 WHERE id = ? AND finished_at IS NULL AND NOT cancelled";
        self.change_or_defer(move |db| db.execute(sql, [id.0]))
    }

    /// Deferred on a full disk.
    pub(crate) fn record_outcome(&self, id: JobId, outcome: &AttemptOutcome, disk: Bytes) -> Result<()> {
        match outcome.clone() {
            AttemptOutcome::Requeue => {
                let sql = "UPDATE jobs SET state = 'queued', devices = '[]', disk_bytes = ? WHERE id = ?";
                self.change_or_defer(move |db| db.execute(sql, params![disk.0, id.0]))
            }
            AttemptOutcome::Final(state, Ending { exit_code, error, activity }) => {
                let sql =
                    "UPDATE jobs SET state = ?, finished_at = ?, exit_code = ?, error = ?, activity = ?, disk_bytes = ?
                           WHERE id = ?";
                let finished_at = now();
                self.change_or_defer(move |db| {
                    let error = Json(&error);
                    let activity = Json(activity);
                    db.execute(sql, params![state.name(), finished_at, exit_code, error, activity, disk.0, id.0])
                })
            }
        }
    }

    /// Deferred on a full disk.
    pub(crate) fn set_job_bytes(&self, id: JobId, disk: Bytes) -> Result<()> {
        let sql = "UPDATE jobs SET disk_bytes = ?1 WHERE id = ?2 AND disk_bytes != ?1";
        self.change_or_defer(move |db| db.execute(sql, params![disk.0, id.0]))
    }

    /// Deferred on a full disk.
    pub(crate) fn forget_job(&self, id: JobId) -> Result<()> {
        self.change_or_defer(move |db| db.execute("DELETE FROM jobs WHERE id = ?", [id.0]))
    }
}
