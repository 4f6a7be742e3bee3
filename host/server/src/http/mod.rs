//! The HTTP routes. Each is declared once, for both the router and the OpenAPI document.
//!
//! A handler's name is its default operation id in that document. The `///` comments of handlers, of the fields of
//! their parameters and of their bodies' types are published there too. Notes that are only for readers of the code use
//! `//`.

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
pub use listen::Listener;
use tower_http::timeout::RequestBodyTimeoutLayer;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::app::App;
use crate::{bodies, limits};

/// The extractor through which a handler gets the [`App`].
type AppState = axum::extract::State<Arc<App>>;

#[derive(OpenApi)]
#[openapi(info(title = "fthost"), security(("token" = [])), components(schemas(crate::api::Stream)))]
struct ApiDoc;

/// Builds the router for the API, its OpenAPI document and the web page.
pub fn router(app: &Arc<App>) -> Router {
    let mut document = ApiDoc::openapi();
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let (router, document) = OpenApiRouter::with_openapi(document)
        .routes(routes!(jobs::list, jobs::submit))
        // These two layers apply only to the routes above them. The tenant's disk quota limits a submission's size.
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::map_request(bodies::yield_before_end))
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
        .layer(middleware::from_fn(response::finalize))
        .with_state(Arc::clone(app))
}
