//! What the header of a file says about its tensors, whatever the file's format.

use fthost_types::Bytes;

use super::layout::Layout;
use super::raw::RawLayout;

/// The most header text in all of a model's files together. A model of 400B parameters has a tenth of this.
pub(super) const MAX_HEADERS: Bytes = Bytes::mib(2);

pub(super) struct Header {
    /// The size of the header in bytes.
    pub len: u64,
    /// Each tensor, with its name.
    pub entries: Vec<(String, Entry)>,
}

pub(super) struct Entry {
    /// Where the tensor lies, or else why it cannot be read. That is an error only if the model needs the tensor.
    pub layout: Result<Layout, String>,
    /// Where the tensor's bytes lie, for copying them. A PyTorch tensor has none if safetensors lacks its type.
    pub raw: Option<RawLayout>,
    pub shape: Vec<usize>,
}
