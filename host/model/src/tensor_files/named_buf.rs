//! A buffer together with the name and the shape that a file gives it.

use fthost_backend::Buf;

/// A device's buffer that is saved to a file, or is filled from one.
#[derive(Clone)]
pub struct NamedBuf {
    pub name: String,
    /// The shape in the file. A buffer always has two dimensions, but a vector is stored with one.
    pub shape: Vec<usize>,
    pub buf: Buf,
}
