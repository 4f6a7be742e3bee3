//! The routes that list, download, upload and remove a tenant's files.

use std::io::{self, Read};
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Form, Json};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::response::ApiResult;
use super::{AppState, auth};
use crate::api::{Listing, Refusal, TAR};
use crate::app::App;
use crate::archive;
use crate::bodies::{reader, stream_from_writer};
use crate::store::Tenant;
use crate::tenant_files::{Content, TenantPath};
use crate::transfer::Transfer;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct PathParams {
    /// In your lasting folder, or under `jobs/ID`. By default the top.
    #[serde(default)]
    #[param(required = false)]
    path: String,
}

/// List a folder
#[utoipa::path(
    get,
    path = "/v1/listing",
    operation_id = "list_files",
    params(PathParams),
    responses(
        (status = 200, description = "Success", body = Listing),
        (status = "4XX", description = "Refused", body = Refusal),
    ),
)]
pub async fn list(
    State(app): AppState,
    tenant: Tenant,
    Query(PathParams { path }): Query<PathParams>,
) -> ApiResult<Json<Listing>> {
    Ok(Json(app.blocking(move |app| TenantPath::resolve(app, tenant.id, &path)?.list()).await?))
}

/// Download a file, or a folder as a tar archive
#[utoipa::path(
    get,
    path = "/v1/files",
    params(PathParams),
    responses(
        (status = 200, description = "Success", content(("application/octet-stream"), ("application/x-tar"))),
        (status = "4XX", description = "Refused", body = Refusal),
    ),
)]
pub async fn pull(
    State(app): AppState,
    tenant: Tenant,
    Query(PathParams { path }): Query<PathParams>,
) -> ApiResult<Response> {
    Ok(app.blocking(move |app| start_download(app, &tenant, &path)).await?)
}

/// Opens `path`, and returns a response that streams it as an attachment.
fn start_download(app: &Arc<App>, tenant: &Tenant, path: &str) -> fthost_types::Result<Response> {
    let transfer = Transfer::begin(app, tenant)?;
    let path = TenantPath::resolve(app, tenant.id, path)?;
    let content = path.open()?;
    let name = path.name();
    let (content_type, file_name) = match content {
        Content::Folder { .. } => (TAR, format!("{name}.tar")),
        Content::File { .. } => ("application/octet-stream", name.clone()),
    };
    let body = stream_from_writer(move |out| {
        // The transfer counts against the tenant's limit until the last byte is written.
        let _transfer = transfer;
        match content {
            Content::File { file, len } => io::copy(&mut file.take(len), out).map(drop),
            Content::Folder { parent, name: name_on_disk } => archive::pack(&parent, &name_on_disk, name.as_ref(), out),
        }
    });
    let disposition = format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(&file_name, NON_ALPHANUMERIC));
    let headers = [(header::CONTENT_TYPE, content_type.to_owned()), (header::CONTENT_DISPOSITION, disposition)];
    Ok((headers, Body::from_stream(body)).into_response())
}

// The form that the web page posts to download a file. A form cannot send a header, so the token is a field.
#[derive(Deserialize, ToSchema)]
pub struct Download {
    #[serde(default)]
    token: String,
    #[serde(default)]
    path: String,
}

/// The same for a browser, which can stream to the disk only what a form asks for
#[utoipa::path(
    post,
    path = "/v1/download",
    security(()),
    request_body(content = Download, content_type = "application/x-www-form-urlencoded"),
    responses(
        (status = 200, description = "Success", content(("application/octet-stream"), ("application/x-tar"))),
        (status = "4XX", description = "Refused", body = Refusal),
    ),
)]
pub async fn download(State(app): AppState, Form(Download { token, path }): Form<Download>) -> ApiResult<Response> {
    let tenant = auth::authenticate(&app, token).await?;
    pull(State(app), tenant, Query(PathParams { path })).await
}

/// Upload a file, or a folder's contents as a tar archive
///
/// Files of the same name are replaced, and others stay.
#[utoipa::path(
    put,
    path = "/v1/files",
    params(PathParams),
    request_body(content(("application/octet-stream"), ("application/x-tar"))),
    responses((status = 204, description = "Done"), (status = "4XX", description = "Refused", body = Refusal)),
)]
pub async fn push(
    State(app): AppState,
    tenant: Tenant,
    Query(PathParams { path }): Query<PathParams>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<StatusCode> {
    let is_archive = headers.get(header::CONTENT_TYPE).is_some_and(|content_type| content_type == TAR);
    let store = move |app: &Arc<App>| {
        let mut transfer = Transfer::begin(app, &tenant)?;
        let destination = TenantPath::resolve(app, tenant.id, &path)?;
        destination.store(app, tenant.id, &mut transfer, reader(body.into_data_stream()), is_archive)
    };
    app.blocking(store).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Remove a file or a folder, or with `jobs/ID` a job that has ended
#[utoipa::path(
    delete,
    path = "/v1/files",
    params(PathParams),
    responses((status = 204, description = "Done"), (status = "4XX", description = "Refused", body = Refusal)),
)]
pub async fn remove(
    State(app): AppState,
    tenant: Tenant,
    Query(PathParams { path }): Query<PathParams>,
) -> ApiResult<StatusCode> {
    let remove = move |app: &Arc<App>| {
        let _transfer = Transfer::begin(app, &tenant)?;
        TenantPath::resolve(app, tenant.id, &path)?.remove(app, tenant.id)
    };
    app.blocking(remove).await?;
    // The freed disk quota may let a queued job start.
    app.wake_dispatcher.notify_one();
    Ok(StatusCode::NO_CONTENT)
}
