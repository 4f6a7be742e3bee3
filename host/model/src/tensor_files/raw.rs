//! Tensors that are copied as they are stored, whatever their type.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use fthost_backend::chunk_ranges;
use fthost_files::InputFile;
use safetensors::Dtype;

use super::layout::{Axis, gather};

/// The number of bytes that are copied at a time. Gathering them takes up to 16 times as much memory.
const CHUNK_BYTES: usize = 1 << 18;

/// Where a tensor's bytes are stored.
#[derive(Clone, Debug)]
pub(super) struct RawLayout {
    pub dtype: Dtype,
    /// The position of the first element in the file, in bytes.
    pub offset: u64,
    /// The size of all the elements together.
    pub bytes: usize,
    /// A contiguous tensor has no axes here.
    pub axes: Option<Vec<Axis>>,
}

/// A tensor in an open file, whose elements are never interpreted.
pub struct RawTensor<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub(super) file: &'a InputFile,
    pub(super) layout: &'a RawLayout,
}

impl RawTensor<'_> {
    pub fn dtype(&self) -> Dtype {
        self.layout.dtype
    }

    /// Writes the stored elements in row-major order.
    pub fn copy_to(&self, out: &mut dyn Write) -> io::Result<()> {
        let RawLayout { dtype, offset, bytes, axes } = self.layout;
        let mut chunk = Vec::new();
        for range in chunk_ranges(0..*bytes, CHUNK_BYTES) {
            chunk.resize(range.len(), 0);
            match axes {
                None => self.file.file.read_exact_at(&mut chunk, offset + range.start as u64)?,
                Some(axes) => {
                    let size = dtype.bitsize() / 8;
                    gather(&self.file.file, *offset, size, axes, range.start / size, &mut chunk)?;
                }
            }
            out.write_all(&chunk)?;
        }
        Ok(())
    }
}
