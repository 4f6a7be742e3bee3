//! The errors of this crate, as the user sees them.

use fthost_types::{Error, Reason};

/// Converts a backend's failure into the error that the user sees.
pub fn device_error(cause: fthost_backend::Error) -> Error {
    use fthost_backend::Error::{Commit, OffloadFile, Pin};
    let reason = match &cause {
        Commit { .. } | Pin(_) => Reason::OutOfMemory,
        OffloadFile(inner) if Error::io("", inner).reason == Reason::DiskFull => Reason::DiskFull,
        _ => Reason::Device,
    };
    Error::failed(reason, cause.to_string())
}

/// Reports a fault in the files of a model or an adapter.
pub(crate) fn bad_model(message: String) -> Error {
    Error::invalid(Reason::BadModel, message)
}

/// Refuses the `model_type` that was `found`, and lists the `supported` ones.
pub(crate) fn unsupported_model_type(found: &str, supported: impl Iterator<Item = &'static str>) -> Error {
    let supported: Vec<_> = supported.collect();
    let listed = match &supported[..] {
        [others @ .., last] if !others.is_empty() => format!("{} and {last} are", others.join(", ")),
        only => format!("{} is", only.concat()),
    };
    Error::unsupported(format!("model_type {found:?} is not supported; {listed}"))
}
