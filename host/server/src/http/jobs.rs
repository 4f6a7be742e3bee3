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
use crate::api::{Job, JobRequest, Jobs, Refusal, Stream};
use crate::bodies::reader;
use crate::store::{JobId, Tenant, TenantId};
use crate::submission::PendingJob;
use crate::transfer::Transfer;
use crate::{App, archive, bad_request, limits};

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
pub async fn list(State(app): AppState, tenant: Tenant, Query(page): Query<ListParams>) -> ApiResult<Json<Jobs>> {
    let before = JobId(page.before.unwrap_or(i64::MAX));
    let limit = page.limit.unwrap_or(50);
    if limit > limits::JOBS_PAGE {
        return Err(bad_request(format!("limit is {limit}; expected at most {}", limits::JOBS_PAGE)).into());
    }
    let read = move |app: &Arc<App>| {
        let scheduler = app.scheduler();
        let jobs = app.store.jobs(tenant.id, before, limit, page.active == Some(true))?;
        Ok(jobs.into_iter().map(|job| scheduler.complete(tenant.id, job)).collect())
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

/// The next part, which must have this name.
fn part<'a>(parts: &'a mut Multipart, name: &str) -> Result<Option<Field<'a>>> {
    let next = Handle::current()
        .block_on(parts.next_field())
        .map_err(|cause| archive::broken(name, &io::Error::other(cause.body_text())))?;
    match next {
        Some(part) if part.name() != Some(name) => {
            Err(bad_request(format!("found the part {:?}; expected {name}", part.name().unwrap_or(""))))
        }
        next => Ok(next),
    }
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
    // This future is dropped when its connection closes.
    let connected = Arc::new(());
    let client = Arc::downgrade(&connected);
    let receive = move |app: &Arc<App>| {
        let transfer = Transfer::begin(app, &tenant)?;
        let missing = |name| bad_request(format!("the part {name} is missing"));
        let request = reader(part(&mut parts, "request")?.ok_or_else(|| missing("request"))?);
        let request = fthost_files::read_text(request, "the request", limits::MAX_REQUEST_SIZE)?;
        let request = serde_json::from_str(&request).map_err(|cause| bad_request(format!("the request: {cause}")))?;
        let mut pending = PendingJob::begin(app, &tenant, transfer, request)?;
        pending.add_program(reader(part(&mut parts, "program")?.ok_or_else(|| missing("program"))?))?;
        while let Some(archive) = part(&mut parts, "dir")? {
            pending.add_dir(reader(archive))?;
        }
        pending.accept(|| client.strong_count() > 0)
    };
    Ok((StatusCode::CREATED, Json(app.blocking(receive).await?)))
}

async fn find(app: &Arc<App>, tenant: TenantId, id: i64) -> Result<Job> {
    app.blocking(move |app| Ok(app.scheduler().complete(tenant, app.store.job(tenant, JobId(id))?))).await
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
    Ok(Json(find(&app, tenant.id, id).await?))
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
    let mut job = find(&app, tenant.id, id).await?;
    app.blocking(move |app| app.store.ask_to_cancel(JobId(id))).await?;
    app.changed.notify_one();
    for _ in 0..500 {
        if job.state.is_final() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
        job = find(&app, tenant.id, id).await?;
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
    Query(from): Query<LogParams>,
) -> ApiResult<impl IntoResponse> {
    let read = move |app: &Arc<App>| {
        // What a flood has written past the limit is about to be taken back.
        let is_settled = app.store.job(tenant.id, JobId(id))?.state.is_final() || stream == Stream::Curves;
        let most = if is_settled { u64::MAX } else { app.options.log_limit.0 };
        let mut bytes = Vec::new();
        let offset = from.offset.unwrap_or(0);
        let Ok(mut file) = File::open(app.layout.job(tenant.id, JobId(id)).private.join(stream.name())) else {
            return Ok((0, 0, bytes));
        };
        let read = || {
            let size = file.metadata()?.len().min(most);
            let start = u64::try_from(offset)
                .map_or_else(|_| size.saturating_sub(offset.unsigned_abs()), |start| start.min(size));
            file.seek(SeekFrom::Start(start))?;
            let count = file.take(limits::MAX_LOG_PAGE.0.min(size - start)).read_to_end(&mut bytes)?;
            Ok((start + count as u64, size, bytes))
        };
        read().map_err(|cause| Error::io("the log", &cause))
    };
    let (next, size, bytes) = app.blocking(read).await?;
    Ok(([("fthost-offset", next), ("fthost-size", size)], [(header::CONTENT_TYPE, "application/octet-stream")], bytes))
}
