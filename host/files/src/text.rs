//! Reads text in the encodings that editors save it in.

use std::io::Read;

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use fthost_types::{Bytes, Error, Reason, Result};

use crate::lfs::refuse_lfs_pointer;

/// Returns a reader that converts `bytes` to UTF-8, and strips any byte-order mark.
///
/// A byte-order mark decides the source encoding, and without one `encoding` does. Other bytes that are not UTF-8 pass
/// through unchanged, so that the caller can refuse them.
pub fn decoded(bytes: impl Read, encoding: Option<&'static Encoding>) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes)
}

/// Reads a whole text file, and refuses one that is larger than `limit`, is not UTF-8 once decoded, or is a Git LFS
/// pointer. Error messages call the file `name`.
pub fn read_text(file: impl Read, name: &str, limit: Bytes) -> Result<String> {
    let mut bytes = Vec::new();
    // One byte past the limit shows that the file is too large.
    decoded(file, None).take(limit.0 + 1).read_to_end(&mut bytes).map_err(|cause| Error::io(name, &cause))?;
    if Bytes::from(bytes.len()) > limit {
        return Err(Error::invalid(Reason::TooLarge, format!("{name}: is larger than the limit of {limit}")));
    }
    refuse_lfs_pointer(&bytes, name)?;
    String::from_utf8(bytes)
        .map_err(|cause| Error::invalid(Reason::BadFile, format!("{name}: is not UTF-8 ({cause}); save it as UTF-8")))
}
