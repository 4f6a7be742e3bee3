//! The errors for a cancelled run, and for a worker's message of the wrong kind.

use fthost_types::{Error, ErrorCode, Reason};

pub(crate) fn cancelled() -> Error {
    Error::new(ErrorCode::Cancelled, Reason::Cancelled, "the run was cancelled")
}

/// The error for a message that the protocol does not allow at this point. It means a bug in fthost.
pub(crate) fn unexpected_message() -> Error {
    Error::failed(Reason::Internal, "the worker spoke out of turn")
}

/// Unpacks a message that must match the pattern, or gives [`unexpected_message`].
macro_rules! expect_message {
    ($message:expr, $kind:pat => $contents:expr) => {
        if let $kind = $message { Ok($contents) } else { Err($crate::errors::unexpected_message()) }
    };
}
pub(crate) use expect_message;

/// Unpacks a list of messages, one from each rank, which must all match the pattern.
macro_rules! expect_messages {
    ($messages:expr, $kind:pat => $contents:expr) => {
        $messages
            .into_iter()
            .map(|message| $crate::errors::expect_message!(message, $kind => $contents))
            .collect::<fthost_types::Result<Vec<_>>>()
    };
}
pub(crate) use expect_messages;
