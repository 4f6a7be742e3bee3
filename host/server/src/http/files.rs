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
use crate::bodies::{reader, streamed};
use crate::store::Tenant;
use crate::tenant_files::{Content, TenantPath};
use crate::transfer::Transfer;
use crate::{App, archive};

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
    Ok(Json(app.blocking(move |app| TenantPath::find(app, tenant.id, &path)?.list()).await?))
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
    let open = move |app: &Arc<App>| {
        let transfer = Transfer::begin(app, &tenant)?;
        let place = TenantPath::find(app, tenant.id, &path)?;
        let content = place.content()?;
        let name = place.name();
        let (kind, saved_as) = if matches!(content, Content::Folder(..)) {
            (TAR, format!("{name}.tar"))
        } else {
            ("application/octet-stream", name.clone())
        };
        let body = streamed(move |out| {
            let _under_way = transfer;
            match content {
                Content::File(file, len) => io::copy(&mut file.take(len), out).map(drop),
                Content::Folder(parent, folder) => archive::pack(&parent, &folder, name.as_ref(), out),
            }
        });
        let disposition = format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(&saved_as, NON_ALPHANUMERIC));
        Ok((
            [(header::CONTENT_TYPE, kind.to_owned()), (header::CONTENT_DISPOSITION, disposition)],
            Body::from_stream(body),
        )
            .into_response())
    };
    Ok(app.blocking(open).await?)
}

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
    let is_folder = headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind == TAR);
    let store = move |app: &Arc<App>| {
        let mut transfer = Transfer::begin(app, &tenant)?;
        let place = TenantPath::find(app, tenant.id, &path)?;
        place.store(app, tenant.id, &mut transfer, reader(body.into_data_stream()), is_folder)
    };
    Ok(app.blocking(store).await.map(|()| StatusCode::NO_CONTENT)?)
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
        let _under_way = Transfer::begin(app, &tenant)?;
        TenantPath::find(app, tenant.id, &path)?.remove(app, tenant.id)
    };
    app.blocking(remove).await?;
    app.changed.notify_one();
    Ok(StatusCode::NO_CONTENT)
}
