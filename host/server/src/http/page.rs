use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use rust_embed::Embed;

#[derive(Embed)]
#[folder = "page"]
struct Page;

pub async fn index() -> Response {
    file(Path("index.html".to_owned())).await
}

pub async fn file(Path(name): Path<String>) -> Response {
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "application/octet-stream",
    };
    Page::get(&name)
        .map(|file| ([(header::CONTENT_TYPE, kind)], file.data))
        .ok_or(StatusCode::NOT_FOUND)
        .into_response()
}
