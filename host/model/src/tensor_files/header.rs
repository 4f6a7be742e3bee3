//! What the header of a file says about its tensors, whatever the file's format.

use fthost_types::Bytes;
use safetensors::Dtype;

use super::layout::Axis;

/// The most header text in all of a model's files together. It is read as a stream, and is never held whole.
pub(super) const MAX_HEADERS: Bytes = Bytes::mib(32);

/// All that describes a stored tensor but its name and its place. Many of a model's tensors have the same form.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Form {
    /// The type of the elements, or else PyTorch's name for a type that safetensors lacks.
    pub dtype: Result<Dtype, String>,
    pub shape: Vec<usize>,
    /// A contiguous tensor has no axes here. PyTorch saves a transposed or sliced view as it lies in memory.
    pub axes: Option<Vec<Axis>>,
}

pub(super) struct Entry {
    pub form: Form,
    /// The position of the first element in the file, in bytes.
    pub offset: u64,
}

/// A callback that gets each tensor of a header, with its name. An error is a phrase to follow the file's name.
pub(super) type EntrySink<'a> = &'a mut dyn FnMut(&str, Entry) -> Result<(), String>;
