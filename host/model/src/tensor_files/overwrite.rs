//! What a merged adapter puts in place of a tensor's values as they are read: all of them, or the rows of some tokens.

use std::collections::BTreeMap;

use super::lora_delta::LoraDelta;
use super::tensor::Tensor;

impl<'a> LoraDelta<'a> {
    /// Overwrites the tensor with `copy`, which has its shape.
    pub fn overwriting(copy: Tensor<'a>) -> Self {
        Self::from_fn(move |first, values, hash_sink| copy.read_values(first, values, hash_sink))
    }

    /// Overwrites row `ids[i]` of a matrix with row `i` of `rows`. Both have `width` columns.
    pub fn overwriting_rows(rows: Tensor<'a>, ids: &[u32], width: usize) -> Self {
        let row_by_id: BTreeMap<usize, usize> = ids.iter().map(|id| *id as usize).zip(0..).collect();
        Self::from_fn(move |first, values, hash_sink| {
            let end = first + values.len();
            for (id, row) in row_by_id.range(first / width..end.div_ceil(width)) {
                // `values` may start or end in the middle of a row.
                let row_start = id * width;
                let shared = row_start.max(first)..end.min(row_start + width);
                let into = &mut values[shared.start - first..shared.end - first];
                rows.read_values(row * width + shared.start - row_start, into, hash_sink)?;
            }
            Ok(())
        })
    }
}
