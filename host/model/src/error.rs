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
