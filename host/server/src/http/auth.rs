//! Authenticates tenants by their bearer tokens.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::header;
use axum::http::request::Parts;
use fthost_types::{Error, ErrorCode, Reason};

use super::response::ApiResult;
use crate::api::Refusal;
use crate::app::App;
use crate::store::Tenant;

/// Returns the tenant that `token` belongs to.
///
/// Every call queries the database, so a token that is rotated or removed stops working at once.
pub async fn authenticate(app: &Arc<App>, token: String) -> ApiResult<Tenant> {
    let Some(tenant) = app.blocking(move |app| app.store.authenticate(token.trim())).await? else {
        let message =
            "the token is missing or wrong; the server's operator gives one out, and the client reads FTHOST_TOKEN";
        return Err(Error::new(ErrorCode::Denied, Reason::BadToken, message).into());
    };
    Ok(tenant)
}

/// A handler requires authentication by taking a [`Tenant`] as an argument.
impl FromRequestParts<Arc<App>> for Tenant {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> ApiResult<Self> {
        let token = bearer_token(parts).unwrap_or_default();
        authenticate(app, token.to_owned()).await
    }
}

fn bearer_token(parts: &Parts) -> Option<&str> {
    let authorization = parts.headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}
