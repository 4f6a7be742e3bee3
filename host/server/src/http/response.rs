//! Converts errors to HTTP statuses, and adds what all responses have in common.

use std::time::Instant;

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use fthost_types::{Error, ErrorCode, Reason};

use crate::api::{Refusal, bad_request};

/// What a handler returns. `?` turns an [`Error`] into the error response.
pub type ApiResult<T> = Result<T, Refusal>;

const CONTENT_SECURITY_POLICY: &str =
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

/// The middleware around every route. It makes each client error JSON, logs the request, and sets the security headers.
pub async fn finalize(request: Request, next: Next) -> Response {
    let method = request.method().clone();
    let path = request.uri().path().to_owned();
    let started = Instant::now();
    let mut response = next.run(request).await;
    let status = response.status();
    // axum's own rejections are plain text.
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|value| value == "application/json");
    if status.is_client_error() && !is_json {
        let text = axum::body::to_bytes(response.into_body(), 1 << 16).await.unwrap_or_default();
        let error = bad_request(format!("{method} {path}: {status} {}", String::from_utf8_lossy(&text)).trim_end());
        response = (status, Json(Refusal { error })).into_response();
    }
    // Successful reads are not logged. The web page and clients that follow a job poll, and would bury everything else.
    if !(method.is_safe() && status.is_success()) {
        tracing::info!(%method, path, status = status.as_u16(), ms = started.elapsed().as_millis() as u64, "request");
    }
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(CONTENT_SECURITY_POLICY));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
