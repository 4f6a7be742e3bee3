//! The routes that submit, list, show and cancel jobs, and that read their logs.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::multipart::Field;
use axum::extract::{Multipart, Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use fthost_types::{Error, Result};
use serde::Deserialize;
use tokio::runtime::Handle;
use utoipa::{IntoParams, ToSchema};

use super::AppState;
use super::response::ApiResult;
use crate::api::{Job, JobRequest, Jobs, Refusal, Stream, bad_request};
use crate::app::App;
use crate::bodies::reader;
use crate::ids::{JobId, TenantId};
use crate::store::Tenant;
use crate::submission::PendingJob;
use crate::transfer::Transfer;
use crate::{archive, limits};

/// After a cancel request, the job's state is polled this many times, at this interval, before the server responds
/// anyway.
const CANCEL_POLLS: usize = 500;
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ListParams {
    /// 50 by default, and at most 1,000.
    limit: Option<u64>,
    /// Only jobs with a lower id.
    before: Option<i64>,
    /// Only queued and running jobs.
    active: Option<bool>,
}

/// Your jobs
#[utoipa::path(
    get,
    path = "/v1/jobs",
    operation_id = "list_jobs",
    params(ListParams),
    responses(
        (status = 200, description = "Success", body = Jobs),
        (status = "4XX", description = "Refused", body = Refusal),
    ),
)]
pub async fn list(State(app): AppState, tenant: Tenant, Query(params): Query<ListParams>) -> ApiResult<Json<Jobs>> {
    let before = JobId(params.before.unwrap_or(i64::MAX));
    let limit = params.limit.unwrap_or(50);
    if limit > limits::MAX_JOBS_PAGE {
        return Err(bad_request(format!("limit is {limit}; expected at most {}", limits::MAX_JOBS_PAGE)).into());
    }
    let read = move |app: &Arc<App>| {
        let scheduler = app.scheduler();
        let jobs = app.store.jobs(tenant.id, before, limit, params.active == Some(true))?;
        Ok(jobs.into_iter().map(|job| scheduler.with_live_status(tenant.id, job)).collect())
    };
    Ok(Json(Jobs { jobs: app.blocking(read).await? }))
}

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it only describes a part")]
struct Binary(String);

/// The parts, in this order.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the body, which is streamed")]
struct Submission {
    request: JobRequest,
    /// The guest or the config.
    program: Binary,
    /// A tar archive for each of the request's `dirs`.
    dir: Option<Vec<Binary>>,
}

/// Returns the next part of the form, if there is one. It is an error if that part is not called `name`.
fn next_part<'a>(parts: &'a mut Multipart, name: &str) -> Result<Option<Field<'a>>> {
    let next = Handle::current()
        .block_on(parts.next_field())
        .map_err(|cause| archive::upload_error(name, &io::Error::other(cause.body_text())))?;
    if let Some(part) = &next
        && part.name() != Some(name)
    {
        return Err(bad_request(format!("found the part {:?}; expected {name}", part.name().unwrap_or(""))));
    }
    Ok(next)
}

/// Returns the next part of the form, which must exist and be called `name`.
fn required_part<'a>(parts: &'a mut Multipart, name: &str) -> Result<Field<'a>> {
    next_part(parts, name)?.ok_or_else(|| bad_request(format!("the part {name} is missing")))
}

/// Reads the part that holds the job's request as JSON.
fn read_request(parts: &mut Multipart) -> Result<JobRequest> {
    let body = reader(required_part(parts, "request")?);
    let json = fthost_files::read_text(body, "the request", limits::MAX_REQUEST_SIZE)?;
    serde_json::from_str(&json).map_err(|cause| bad_request(format!("the request: {cause}")))
}

/// Submit a job
///
/// Once this has answered, the job outlasts any restart.
#[utoipa::path(
    post,
    path = "/v1/jobs",
    request_body(content = Submission, content_type = "multipart/form-data"),
    responses(
        (status = 201, description = "Accepted", body = Job),
        (status = "4XX", description = "Refused", body = Refusal),
    ),
)]
pub async fn submit(State(app): AppState, tenant: Tenant, mut parts: Multipart) -> ApiResult<(StatusCode, Json<Job>)> {
    // This future is dropped when its connection closes, and `connected` with it. The blocking thread sees that through
    // the weak reference.
    let connected = Arc::new(());
    let client = Arc::downgrade(&connected);
    let receive = move |app: &Arc<App>| {
        let transfer = Transfer::begin(app, &tenant)?;
        let request = read_request(&mut parts)?;
        let mut pending = PendingJob::begin(app, &tenant, transfer, request)?;
        pending.add_program(reader(required_part(&mut parts, "program")?))?;
        while let Some(archive) = next_part(&mut parts, "dir")? {
            pending.add_dir(reader(archive))?;
        }
        pending.accept(|| client.strong_count() > 0)
    };
    Ok((StatusCode::CREATED, Json(app.blocking(receive).await?)))
}

/// Returns one of the tenant's jobs, with its live status.
async fn load_job(app: &Arc<App>, tenant: TenantId, id: i64) -> Result<Job> {
    let load = move |app: &Arc<App>| {
        let scheduler = app.scheduler();
        let job = app.store.job(tenant, JobId(id))?;
        Ok(scheduler.with_live_status(tenant, job))
    };
    app.blocking(load).await
}

/// One of your jobs
#[utoipa::path(
    get,
    path = "/v1/jobs/{id}",
    operation_id = "show_job",
    params(("id" = i64, Path)),
    responses(
        (status = 200, description = "Success", body = Job),
        (status = "4XX", description = "Refused", body = Refusal),
    ),
)]
pub async fn show(State(app): AppState, tenant: Tenant, Path(id): Path<i64>) -> ApiResult<Json<Job>> {
    Ok(Json(load_job(&app, tenant.id, id).await?))
}

/// Cancel a job
///
/// It answers once the job's memory is back, or after ten seconds. A job that has ended stays as it is.
#[utoipa::path(
    post,
    path = "/v1/jobs/{id}/cancel",
    params(("id" = i64, Path)),
    responses(
        (status = 200, description = "Success", body = Job),
        (status = "4XX", description = "Refused", body = Refusal),
    ),
)]
pub async fn cancel(State(app): AppState, tenant: Tenant, Path(id): Path<i64>) -> ApiResult<Json<Job>> {
    // This also checks that the job belongs to the tenant.
    let mut job = load_job(&app, tenant.id, id).await?;
    app.blocking(move |app| app.store.request_cancel(JobId(id))).await?;
    app.wake_dispatcher.notify_one();
    for _ in 0..CANCEL_POLLS {
        if job.state.is_final() {
            break;
        }
        tokio::time::sleep(CANCEL_POLL_INTERVAL).await;
        job = load_job(&app, tenant.id, id).await?;
    }
    Ok(Json(job))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct LogParams {
    /// In bytes. A negative one counts from the end.
    offset: Option<i64>,
}

/// Up to 1 MiB of a job's log
#[utoipa::path(
    get,
    path = "/v1/jobs/{id}/logs/{stream}",
    params(("id" = i64, Path), ("stream" = Stream, Path), LogParams),
    responses(
        (status = 200, description = "Success", content_type = "application/octet-stream", headers(
            ("fthost-offset" = u64, description = "Where the next read starts"),
            ("fthost-size" = u64, description = "The log's size now"))),
        (status = "4XX", description = "Refused", body = Refusal),
    ),
)]
pub async fn logs(
    State(app): AppState,
    tenant: Tenant,
    Path((id, stream)): Path<(i64, Stream)>,
    Query(params): Query<LogParams>,
) -> ApiResult<impl IntoResponse> {
    let read = move |app: &Arc<App>| {
        let has_ended = app.store.job(tenant.id, JobId(id))?.state.is_final();
        // A running job can briefly write past the log limit. That excess is hidden, because it is about to be cut off.
        let visible_size = if has_ended || stream == Stream::Curves { u64::MAX } else { app.options.log_limit.0 };
        let Ok(file) = File::open(app.layout.job(tenant.id, JobId(id)).private.join(stream.name())) else {
            return Ok(LogPage::default());
        };
        read_log_page(file, params.offset.unwrap_or(0), visible_size).map_err(|cause| Error::io("the log", &cause))
    };
    let page = app.blocking(read).await?;
    let position = [("fthost-offset", page.next_offset), ("fthost-size", page.log_size)];
    Ok((position, [(header::CONTENT_TYPE, "application/octet-stream")], page.bytes))
}

/// A piece of a job's log.
#[derive(Default)]
struct LogPage {
    bytes: Vec<u8>,
    /// Where the next read starts.
    next_offset: u64,
    log_size: u64,
}

/// Reads one page from `offset`, as if the log ended at `visible_size`. A negative offset counts from the end.
fn read_log_page(mut file: File, offset: i64, visible_size: u64) -> io::Result<LogPage> {
    let log_size = file.metadata()?.len().min(visible_size);
    let distance = offset.unsigned_abs();
    let start = if offset < 0 { log_size.saturating_sub(distance) } else { distance.min(log_size) };
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    let count = file.take(limits::MAX_LOG_PAGE.0.min(log_size - start)).read_to_end(&mut bytes)?;
    Ok(LogPage { bytes, next_offset: start + count as u64, log_size })
}
