//! The one place where an error becomes a status, and what every answer has in common.

use std::time::Instant;

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use fthost_types::{Error, ErrorCode, Reason};

use crate::api::Refusal;
use crate::bad_request;

pub type ApiResult<T> = Result<T, Refusal>;

const POLICY: &str =
    "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'self'";

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match (self.error.code, &self.error.reason) {
            (_, Reason::BadToken) => {
                return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], Json(self)).into_response();
            }
            (_, Reason::NotFound) => StatusCode::NOT_FOUND,
            (_, Reason::JobActive) => StatusCode::CONFLICT,
            (_, Reason::Quota | Reason::TooLarge) => StatusCode::PAYLOAD_TOO_LARGE,
            (_, Reason::Busy | Reason::QueueFull) => StatusCode::TOO_MANY_REQUESTS,
            (ErrorCode::Invalid, _) => StatusCode::BAD_REQUEST,
            (ErrorCode::Denied, _) => StatusCode::FORBIDDEN,
            (ErrorCode::OverBudget, _) => StatusCode::UNPROCESSABLE_ENTITY,
            (ErrorCode::Cancelled | ErrorCode::Failed, _) => {
                tracing::error!(error = %self.error, "a request failed");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        (status, Json(self)).into_response()
    }
}

pub async fn finish(request: Request, next: Next) -> Response {
    let method = request.method().clone();
    let path = request.uri().path().to_owned();
    let started = Instant::now();
    let mut response = next.run(request).await;
    let status = response.status();
    // axum's own refusals are plain text.
    if status.is_client_error()
        && response.headers().get(header::CONTENT_TYPE).is_none_or(|kind| kind != "application/json")
    {
        let text = axum::body::to_bytes(response.into_body(), 1 << 16).await.unwrap_or_default();
        let error = bad_request(format!("{method} {path}: {status} {}", String::from_utf8_lossy(&text)).trim_end());
        response = (status, Json(Refusal { error })).into_response();
    }
    // Pages and followers poll, which would bury everything else.
    if !(method.is_safe() && status.is_success()) {
        tracing::info!(%method, path, status = status.as_u16(), ms = started.elapsed().as_millis() as u64, "request");
    }
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
