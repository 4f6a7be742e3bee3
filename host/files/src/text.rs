use std::io::Read;

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use fthost_types::{Bytes, Error, Reason, Result};

use crate::refuse_lfs_pointer;

/// `bytes` without a byte-order mark, and as UTF-8 if the mark said UTF-16 or, without one, from `encoding`.
/// Other bytes that are not UTF-8 pass through, so that their reader can refuse them.
pub fn decoded(bytes: impl Read, encoding: Option<&'static Encoding>) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes)
}

/// Reads a whole text file of at most `limit`.
pub fn read_text(file: impl Read, name: &str, limit: Bytes) -> Result<String> {
    let mut bytes = Vec::new();
    decoded(file, None).take(limit.0 + 1).read_to_end(&mut bytes).map_err(|cause| Error::io(name, &cause))?;
    if Bytes::from(bytes.len()) > limit {
        return Err(Error::invalid(Reason::TooLarge, format!("{name}: is larger than the limit of {limit}")));
    }
    refuse_lfs_pointer(&bytes, name)?;
    String::from_utf8(bytes)
        .map_err(|cause| Error::invalid(Reason::BadFile, format!("{name}: is not UTF-8 ({cause}); save it as UTF-8")))
}
