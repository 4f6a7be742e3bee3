//! Serves the web page, whose files in `page/` are embedded in the binary.

use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use rust_embed::Embed;

#[derive(Embed)]
#[folder = "page"]
struct Assets;

pub async fn index() -> Response {
    file(Path("index.html".to_owned())).await
}

pub async fn file(Path(name): Path<String>) -> Response {
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "application/octet-stream",
    };
    match Assets::get(&name) {
        Some(asset) => ([(header::CONTENT_TYPE, content_type)], asset.data).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
