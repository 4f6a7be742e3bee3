//! The ways in which this binary becomes a worker.

use std::ffi::OsStr;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use fthost_worker::{hear_warnings, peak_resident, worker_main};

pub fn here(arguments: &[String]) -> ExitCode {
    worker_main(arguments, Arc::new(peak_resident))
}

/// No broker on its machine measures its card, so it does that itself.
pub fn on_node(folder: &OsStr, kind: &str) -> ExitCode {
    hear_warnings();
    let (greeting, card) = fthost_broker::greet(folder.as_ref(), kind == "cuda");
    if writeln!(std::io::stdout(), "{greeting}").is_err() {
        return ExitCode::FAILURE;
    }
    match card {
        Some(card) => worker_main(&[], Arc::new(move || card.charged_to(std::process::id()).unwrap_or_default())),
        None => here(&[]),
    }
}
