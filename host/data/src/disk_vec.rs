//! A vector on disk, for anything that has one entry for each row of a dataset.

use std::fs::File;
use std::os::unix::fs::FileExt;

use fthost_types::Result;

use crate::scratch_error;

/// A vector of entries of `N` numbers each. It lives in an unlinked file, which costs no memory and vanishes with the
/// process.
pub(crate) struct DiskVec<const N: usize> {
    file: File,
    len: u64,
}

impl DiskVec<1> {
    /// Returns the indices `0..len`, ready to be shuffled.
    pub fn identity(len: u64) -> Result<Self> {
        let mut indices = Self::new()?;
        for index in 0..len {
            indices.push([index])?;
        }
        Ok(indices)
    }
}

impl<const N: usize> DiskVec<N> {
    const ENTRY_BYTES: u64 = size_of::<[u64; N]>() as u64;

    pub fn new() -> Result<Self> {
        Self::zeroed(0)
    }

    /// Returns `len` entries of zeros. The file is sparse, so they take no disk space until they are set.
    pub fn zeroed(len: u64) -> Result<Self> {
        let file = tempfile::tempfile().map_err(scratch_error)?;
        file.set_len(len * Self::ENTRY_BYTES).map_err(scratch_error)?;
        Ok(Self { file, len })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn get(&self, index: u64) -> Result<[u64; N]> {
        let mut entry = [0; N];
        self.file
            .read_exact_at(bytemuck::cast_slice_mut(&mut entry), index * Self::ENTRY_BYTES)
            .map_err(scratch_error)?;
        Ok(entry)
    }

    pub fn set(&self, index: u64, entry: [u64; N]) -> Result<()> {
        self.file.write_all_at(bytemuck::cast_slice(&entry), index * Self::ENTRY_BYTES).map_err(scratch_error)
    }

    pub fn push(&mut self, entry: [u64; N]) -> Result<()> {
        self.len += 1;
        self.set(self.len - 1, entry)
    }

    pub fn swap(&self, a: u64, b: u64) -> Result<()> {
        let first = self.get(a)?;
        let second = self.get(b)?;
        self.set(a, second)?;
        self.set(b, first)
    }
}
