//! The routes. Each is declared once, for the router and for the OpenAPI document.

mod auth;
mod files;
mod jobs;
mod listen;
mod metrics;
mod page;
mod response;
mod status;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::routing::get;
use axum::{Json, Router, middleware};
pub use listen::{Listener, Security};
use tower_http::timeout::RequestBodyTimeoutLayer;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::{App, bodies, limits};

type AppState = axum::extract::State<Arc<App>>;

#[derive(OpenApi)]
#[openapi(info(title = "fthost"), security(("token" = [])), components(schemas(crate::api::Stream)))]
struct Document;

pub fn router(app: &Arc<App>) -> Router {
    let mut document = Document::openapi();
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let (router, document) = OpenApiRouter::with_openapi(document)
        .routes(routes!(jobs::list, jobs::submit))
        // The quota is the limit.
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::map_request(bodies::pause_before_end))
        .routes(routes!(jobs::show))
        .routes(routes!(jobs::cancel))
        .routes(routes!(jobs::logs))
        .routes(routes!(files::list))
        .routes(routes!(files::pull, files::push, files::remove))
        .routes(routes!(files::download))
        .routes(routes!(status::status))
        .routes(routes!(status::health))
        .routes(routes!(metrics::metrics))
        .split_for_parts();
    router
        .route("/openapi.json", get(Json(document)))
        .route("/", get(page::index))
        .route("/page/{name}", get(page::file))
        .layer(RequestBodyTimeoutLayer::new(limits::STALL_TIMEOUT))
        .layer(middleware::from_fn(response::finish))
        .with_state(Arc::clone(app))
}
