use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::header;
use axum::http::request::Parts;
use fthost_types::{Error, ErrorCode, Reason};

use super::response::ApiResult;
use crate::App;
use crate::api::Refusal;
use crate::store::Tenant;

/// The database is asked every time, so a token that is rotated or removed stops at once.
pub async fn authenticate(app: &Arc<App>, token: String) -> ApiResult<Tenant> {
    let message =
        "the token is missing or wrong; the server's operator gives one out, and the client reads FTHOST_TOKEN";
    let found = app.blocking(move |app| app.store.authenticate(token.trim())).await?;
    Ok(found.ok_or_else(|| Error::new(ErrorCode::Denied, Reason::BadToken, message))?)
}

impl FromRequestParts<Arc<App>> for Tenant {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> ApiResult<Self> {
        let given = parts.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token);
        authenticate(app, token.to_owned()).await
    }
}
