//! Gives the tensors of a new adapter the values of the frozen weights that they replace.

use std::io;
use std::ops::Range;

use fthost_backend::{Buf, DType, Device, chunk_ranges};

use super::{TrainedModules, TrainedTensor};
use crate::base::BaseModel;
use crate::tensor_files::Tensor;

/// The number of elements that are read at a time.
const CHUNK_ELEMENTS: usize = 1 << 16;

impl TrainedModules {
    /// Fills the f32 buffer of each tensor, which `buf` returns for its index. A dry run reads nothing.
    ///
    /// The values come from the files, because a device may hold a weight rounded, shifted by one, or offloaded.
    pub fn upload_first_values(
        &self,
        device: &mut Device,
        base: &BaseModel,
        buf: impl Fn(usize) -> Buf,
    ) -> fthost_backend::Result {
        for (index, trained) in self.tensors.iter().enumerate() {
            let frozen = base.tensor(&format!("{}.weight", trained.module), &trained.frozen_shape);
            let mut elements_done = 0;
            device.upload(buf(index), &mut |piece| {
                if self.has_placeholder_ids {
                    return Err(io::Error::other("the trained tokens were planned for, but never chosen"));
                }
                let frozen = frozen.as_ref().map_err(|error| io::Error::other(error.message.clone()))?;
                let frozen = frozen.as_ref().ok_or_else(|| io::Error::other("the model has no weight files"))?;
                let elements = elements_done..elements_done + piece.len() / size_of::<f32>();
                elements_done = elements.end;
                trained.read(frozen, base.kept_as(frozen), elements, piece)
            })?;
        }
        Ok(())
    }
}

impl TrainedTensor {
    /// Fills `into` with a range of this tensor's first values, as f32. They are rounded to `kept_as`, as the frozen
    /// weight is once an adapter has been merged into it.
    fn read(&self, frozen: &Tensor, kept_as: DType, elements: Range<usize>, mut into: &mut [u8]) -> io::Result<()> {
        for source in self.frozen_ranges(elements) {
            let (filled, rest) = into.split_at_mut(source.len() * size_of::<f32>());
            kept_as.convert(&frozen.bytes(source, kept_as)?, DType::F32, filled);
            into = rest;
        }
        Ok(())
    }

    /// Lists, in order, the ranges of the frozen weight that a range of this tensor's elements replaces.
    fn frozen_ranges(&self, elements: Range<usize>) -> Vec<Range<usize>> {
        let Some(ids) = &self.token_ids else { return chunk_ranges(elements, CHUNK_ELEMENTS).collect() };
        let width = self.shape[1];
        let in_frozen = |row: usize| {
            let first_column = elements.start.saturating_sub(row * width);
            let end_column = width.min(elements.end - row * width);
            let row_start = ids[row] as usize * width;
            row_start + first_column..row_start + end_column
        };
        (elements.start / width..elements.end.div_ceil(width)).map(in_frozen).collect()
    }
}
