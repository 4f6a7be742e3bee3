//! A table of embeddings, which Gemma scales.

use std::ops::Range;

use fthost_backend::{Buf, DType, Device, Result};

use crate::loader::Loader;
use crate::params::{ParamBindings, Weight};
use crate::replacements::{ModuleId, ModuleKind};

/// The number of tokens whose trained rows are copied, or whose gradients are summed, in one operation.
const CHUNK_TOKENS: usize = 128;

/// out = table[id] · scale
#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    pub table: Weight, // [vocab, width]
    scale: Option<f32>,
    /// The lookups of this token give no gradient, as with PyTorch's `padding_idx`.
    pub padding_id: Option<u32>,
    module: ModuleId,
}

/// The ids of a batch's tokens, both on the device and on the host.
#[derive(Clone, Copy)]
pub(crate) struct TokenIds<'a> {
    pub buf: Buf, // [tokens, 1]
    /// This is empty in a dry run, so no buffer's size may depend on it.
    pub values: &'a [u32],
}

impl TokenIds<'_> {
    pub fn slice(self, tokens: Range<usize>) -> Self {
        Self { buf: self.buf.slice(tokens.clone()), values: self.values.get(tokens).unwrap_or_default() }
    }
}

/// Rounds `value` to the nearest number of this type.
fn rounded(value: f32, dtype: DType) -> f32 {
    let mut narrow = vec![0; dtype.size()];
    DType::F32.convert(&value.to_le_bytes(), dtype, &mut narrow);
    let mut wide = [0; size_of::<f32>()];
    dtype.convert(&narrow, DType::F32, &mut wide);
    f32::from_le_bytes(wide)
}

/// Computes `grad[row_of(ids[t])] += scale · dy[t]` for each token t that has a row.
///
/// For a chunk of tokens, a matrix of zeros and ones says which of them belong to which of the chunk's distinct rows.
/// Its product with dy sums each row's tokens in a fixed order, so there is no need for atomics.
fn add_rows(
    device: &mut Device,
    grad: Buf,
    ids: &[u32],
    row_of: impl Fn(u32) -> Option<u32>,
    dy: Buf,
    scale: f32,
) -> Result {
    let most = CHUNK_TOKENS.min(dy.rows());
    let row_ids = device.push([most, 1], DType::U32)?;
    let memberships = device.push([most * most, 1], DType::F32)?;
    let all_sums = device.push([most, grad.cols()], DType::F32)?;
    for (first, ids) in (0..).step_by(CHUNK_TOKENS).zip(ids.chunks(CHUNK_TOKENS)) {
        let token_rows: Vec<_> = ids.iter().map(|id| row_of(*id)).collect();
        let mut rows: Vec<_> = token_rows.iter().flatten().copied().collect();
        rows.sort_unstable();
        rows.dedup();
        if rows.is_empty() {
            continue;
        }
        let mut is_member = Vec::with_capacity(rows.len() * ids.len());
        for row in &rows {
            is_member.extend(token_rows.iter().map(|token_row| f32::from(*token_row == Some(*row))));
        }
        let membership = memberships.slice(0..is_member.len()).with_cols(ids.len()); // [rows, tokens]
        device.write(membership, &is_member)?;
        let row_ids = row_ids.slice(0..rows.len());
        device.write(row_ids, &rows)?;

        let sums = all_sums.slice(0..rows.len());
        device.gather(sums, grad, row_ids)?;
        device.matmul(sums, scale, &[(membership.n(), dy.slice(first..first + ids.len()).n())], &[sums])?;
        device.scatter(grad, sums, row_ids)?;
    }
    Ok(())
}

impl Embedding {
    /// Loads the module `name`. As in transformers, the scale is rounded to the type that the model computes in, so
    /// that √3072 is 55.5 in bf16.
    pub fn load(
        loader: &mut Loader,
        name: &str,
        shape: [usize; 2],
        scale: Option<f32>,
        padding_id: Option<u32>,
    ) -> fthost_types::Result<Self> {
        Ok(Self {
            table: loader.unquantized_matrix(&format!("{name}.weight"), shape)?,
            scale: scale.map(|scale| rounded(scale, loader.storage.activations)),
            padding_id,
            module: loader.register_replaceable(name, ModuleKind::Embedding, &shape),
        })
    }

    pub fn vocab_size(&self) -> usize {
        self.table.value.rows()
    }

    pub fn width(&self) -> usize {
        self.table.value.cols()
    }

    pub fn parameters(&self) -> u64 {
        self.table.value.elements() as u64
    }

    /// Whether a pass replaces the table, or some of its rows.
    pub fn is_replaced(&self, params: &ParamBindings) -> bool {
        params.replacements.weight(self.module).is_some() || params.replacements.token_rows(self.module).is_some()
    }

    /// Writes the embedding of each of `ids` to `out`.
    pub fn forward(&self, device: &mut Device, params: &ParamBindings, ids: TokenIds, out: Buf) -> Result {
        let table = params.replacements.weight(self.module).unwrap_or(self.table);
        device.gather(out, table.value, ids.buf)?;
        if let Some(trained) = params.replacements.token_rows(self.module) {
            let copy_of = |(token, id): (usize, &u32)| {
                let row = trained.row_of(*id)?;
                Some((out.slice(token..token + 1), trained.rows.value.slice(row..row + 1)))
            };
            let mut copies = ids.values.iter().enumerate().filter_map(copy_of).peekable();
            while copies.peek().is_some() {
                device.copy_many(&copies.by_ref().take(CHUNK_TOKENS).collect::<Vec<_>>())?;
            }
        }
        match self.scale {
            Some(scale) => device.scale(out, scale),
            None => Ok(()),
        }
    }

    /// Adds to the gradient of the table, or of its trained rows, from the gradient for the output of the forward.
    pub fn backward(&self, device: &mut Device, params: &ParamBindings, ids: TokenIds, d_out: Buf) -> Result {
        let trained_rows = params.replacements.token_rows(self.module);
        let weight = trained_rows.map(|trained| trained.rows).or(params.replacements.weight(self.module));
        let Some(grad) = weight.and_then(|weight| weight.grad) else { return Ok(()) };
        let row_of = |id: u32| match trained_rows {
            _ if Some(id) == self.padding_id => None,
            Some(trained) => trained.row_of(id).map(|row| row as u32),
            None => Some(id),
        };
        device.scope(|device| add_rows(device, grad, ids.values, row_of, d_out, self.scale.unwrap_or(1.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_is_rounded_in_bf16_and_exact_in_f32() {
        let scale = 3072_f32.sqrt();
        assert_eq!(rounded(scale, DType::Bf16), 55.5);
        assert_eq!(rounded(scale, DType::F32), scale);
    }
}
