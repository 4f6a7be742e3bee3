//! The residual stream, whose sum y = x + block(x) is left to the next norm.

use std::ops::Range;

use fthost_backend::{Buf, Device, Result};

/// The residual stream at one point of a model.
///
/// A block writes only its own output. The norm that reads the stream next adds the block's input to it, in the same
/// pass over memory (see [`RmsNorm::forward_residual`](super::RmsNorm::forward_residual)). Until then, that input must
/// stay as it is.
#[derive(Clone, Copy)]
pub(crate) struct Residual {
    /// The buffer holds the stream once nothing is pending.
    pub buf: Buf, // [tokens, hidden]
    /// What has still to be added to `buf`.
    pub pending: Option<Buf>, // [tokens, hidden]
}

impl Residual {
    /// The stream that `buf` holds already.
    pub fn complete(buf: Buf) -> Self {
        Self { buf, pending: None }
    }

    /// The stream after a block that has read this one through its norm, and has written `output`.
    pub fn plus(self, output: Buf) -> Self {
        Self { buf: output, pending: Some(self.buf) }
    }

    pub fn slice(self, rows: Range<usize>) -> Self {
        Self { buf: self.buf.slice(rows.clone()), pending: self.pending.map(|pending| pending.slice(rows)) }
    }

    /// Completes the sum in a pass of its own, for a reader that is no norm.
    pub fn finish(self, device: &mut Device) -> Result<Buf> {
        if let Some(pending) = self.pending {
            device.add(self.buf, pending)?;
        }
        Ok(self.buf)
    }
}
