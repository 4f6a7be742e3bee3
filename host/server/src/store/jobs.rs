//! The queries on the table `jobs`.

use fthost_types::{Bytes, Error, Reason, Result};
use rusqlite::{OptionalExtension, Row, TransactionBehavior, params};
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::{Json, Store, now};
use crate::api::{Job, JobRequest, Kind, State};
use crate::ids::{JobId, TenantId};
use crate::job_protocol::JobExit;
use crate::scheduler_policy::ResourceRequest;

/// A job that is queued or running.
#[derive(Clone)]
pub struct ActiveJob {
    pub id: JobId,
    pub tenant: TenantId,
    pub state: State,
    pub cancel_requested: bool,
    pub resources: ResourceRequest,
    /// The names of the job's devices, which are empty while it is queued.
    pub devices: Vec<String>,
    /// How many attempts have started.
    pub starts: u64,
    /// The job's disk usage, as it was last measured.
    pub disk: Bytes,
}

/// What becomes of a job when an attempt ends, or when it is stopped while it is queued.
#[derive(Clone)]
pub enum AttemptOutcome {
    /// The job goes back to the queue.
    Requeue,
    /// The job has ended for good.
    Final(State, JobExit),
}

/// Reads a column that holds the serde name of an enum's variant.
fn enum_column<T: DeserializeOwned>(row: &Row, column: &str) -> rusqlite::Result<T> {
    let name: String = row.get(column)?;
    T::deserialize(name.into_deserializer())
        .map_err(|cause: value::Error| rusqlite::Error::ToSqlConversionFailure(cause.into()))
}

fn json_column<T: DeserializeOwned>(row: &Row, column: &str) -> rusqlite::Result<T> {
    let Json(value) = row.get(column)?;
    Ok(value)
}

/// Reads a row of [`SELECT_JOB`].
fn job_from_row(row: &Row) -> rusqlite::Result<Job> {
    Ok(Job {
        id: row.get("id")?,
        name: row.get("name")?,
        kind: enum_column(row, "kind")?,
        state: enum_column(row, "state")?,
        waiting: None,
        memory_bytes: json_column::<ResourceRequest>(row, "demand")?.memory.0,
        devices: json_column(row, "devices")?,
        submitted_at: row.get("submitted_at")?,
        started_at: row.get("started_at")?,
        finished_at: row.get("finished_at")?,
        starts: row.get("starts")?,
        exit_code: row.get("exit_code")?,
        error: json_column(row, "error")?,
        activity: json_column(row, "activity")?,
        disk_bytes: row.get("disk_bytes")?,
    })
}

fn active_job_from_row(row: &Row) -> rusqlite::Result<ActiveJob> {
    Ok(ActiveJob {
        id: JobId(row.get("id")?),
        tenant: TenantId(row.get("tenant")?),
        state: enum_column(row, "state")?,
        cancel_requested: row.get("cancelled")?,
        resources: json_column(row, "demand")?,
        devices: json_column(row, "devices")?,
        starts: row.get("starts")?,
        disk: Bytes(row.get("disk_bytes")?),
    })
}

/// Selects the columns that the API shows of a job.
const SELECT_JOB: &str = "SELECT id, name, kind, state, demand, devices, submitted_at, started_at, finished_at, starts, exit_code, error, activity, disk_bytes FROM jobs";

impl Store {
    /// Inserts a queued job. The insert is committed only if `move_files`, which puts the job's files under its id,
    /// succeeds.
    pub(crate) fn add_job(
        &self,
        tenant: TenantId,
        request: &JobRequest,
        resources: &ResourceRequest,
        disk: Bytes,
        move_files: impl FnOnce(JobId) -> Result<()>,
    ) -> Result<JobId> {
        let sql = "INSERT INTO jobs (tenant, name, kind, demand, submitted_at, disk_bytes, request) VALUES (?, ?, ?, ?, ?, ?, ?)";
        let kind = if request.kind == Kind::Guest { "guest" } else { "config" };
        self.write(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let values = params![tenant.0, request.name, kind, Json(resources), now(), disk.0, Json(request)];
            transaction.execute(sql, values)?;
            let id = JobId(transaction.last_insert_rowid());
            if let Err(error) = move_files(id) {
                // Dropping the transaction rolls the insert back. The outer `Result` is for the database's own errors.
                return Ok(Err(error));
            }
            transaction.commit()?;
            Ok(Ok(id))
        })?
    }

    /// Returns one of a tenant's jobs. Another tenant's job gives the same error as a job that does not exist.
    pub(crate) fn job(&self, tenant: TenantId, id: JobId) -> Result<Job> {
        let sql = format!("{SELECT_JOB} WHERE tenant = ? AND id = ?");
        let found = self.read(|db| db.prepare_cached(&sql)?.query_row([tenant.0, id.0], job_from_row).optional())?;
        found.ok_or_else(|| Error::invalid(Reason::NotFound, format!("you have no job {id}")))
    }

    /// Returns up to `limit` of a tenant's jobs whose ids are lower than `before`, newest first.
    pub(crate) fn jobs(&self, tenant: TenantId, before: JobId, limit: u64, only_active: bool) -> Result<Vec<Job>> {
        let filter = if only_active { "INDEXED BY active_jobs WHERE finished_at IS NULL AND" } else { "WHERE" };
        let sql = format!("{SELECT_JOB} {filter} tenant = ? AND id < ? ORDER BY id DESC LIMIT ?");
        self.read(|db| db.prepare_cached(&sql)?.query_map(params![tenant.0, before.0, limit], job_from_row)?.collect())
    }

    /// Returns all tenants' queued and running jobs, oldest first.
    pub(crate) fn active_jobs(&self) -> Result<Vec<ActiveJob>> {
        let sql =
            "SELECT id, tenant, state, cancelled, demand, devices, starts, disk_bytes FROM jobs INDEXED BY active_jobs
                   WHERE finished_at IS NULL ORDER BY id";
        self.read(|db| db.prepare_cached(sql)?.query_map([], active_job_from_row)?.collect())
    }

    /// Returns the request that a job was submitted with.
    pub(crate) fn request(&self, id: JobId) -> Result<JobRequest> {
        let sql = "SELECT request FROM jobs WHERE id = ?";
        self.read(|db| db.query_row(sql, [id.0], |row| json_column(row, "request")))
    }

    /// Marks a job as running, with its devices and the resources that it starts with.
    pub(crate) fn record_start(&self, job: &ActiveJob) -> Result<()> {
        let sql = "UPDATE jobs SET state = 'running', demand = ?, devices = ?, started_at = ?, starts = starts + 1 WHERE id = ?";
        self.execute(sql, params![Json(&job.resources), Json(&job.devices), now(), job.id.0])
    }

    /// Flags a job for the dispatcher to cancel. The change is deferred on a full disk.
    pub(crate) fn request_cancel(&self, id: JobId) -> Result<()> {
        let sql = "UPDATE jobs SET cancelled = 1 WHERE id = ? AND finished_at IS NULL AND NOT cancelled";
        self.write_or_defer(move |db| db.execute(sql, [id.0]))
    }

    /// Stores a job's outcome and its disk usage. The change is deferred on a full disk.
    pub(crate) fn record_outcome(&self, id: JobId, outcome: &AttemptOutcome, disk: Bytes) -> Result<()> {
        match outcome.clone() {
            AttemptOutcome::Requeue => {
                let sql = "UPDATE jobs SET state = 'queued', devices = '[]', disk_bytes = ? WHERE id = ?";
                self.write_or_defer(move |db| db.execute(sql, params![disk.0, id.0]))
            }
            AttemptOutcome::Final(state, JobExit { exit_code, error, activity }) => {
                let sql =
                    "UPDATE jobs SET state = ?, finished_at = ?, exit_code = ?, error = ?, activity = ?, disk_bytes = ?
                           WHERE id = ?";
                let finished_at = now();
                self.write_or_defer(move |db| {
                    let error = Json(&error);
                    let activity = Json(activity);
                    db.execute(sql, params![state.name(), finished_at, exit_code, error, activity, disk.0, id.0])
                })
            }
        }
    }

    /// Stores a job's disk usage. The change is deferred on a full disk.
    pub(crate) fn set_job_bytes(&self, id: JobId, disk: Bytes) -> Result<()> {
        let sql = "UPDATE jobs SET disk_bytes = ?1 WHERE id = ?2 AND disk_bytes != ?1";
        self.write_or_defer(move |db| db.execute(sql, params![disk.0, id.0]))
    }

    /// Deletes a job's row. The change is deferred on a full disk.
    pub(crate) fn delete_job(&self, id: JobId) -> Result<()> {
        self.write_or_defer(move |db| db.execute("DELETE FROM jobs WHERE id = ?", [id.0]))
    }
}
