//! What can be learned about a base model from a few of its weights, without loading it.

use std::hash::Hasher;

use fthost_types::{Error, Result};
use twox_hash::XxHash3_64;

use crate::base::BaseModel;

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Whether two embeddings point in all but the same direction.
fn are_near_duplicates(a: &[f32], b: &[f32]) -> bool {
    // The cosine of SmolLM2's two chat markers is 0.9998 in the base model, and about 0.99 in the instruct one.
    const MIN_COSINE: f32 = 0.999;
    dot(a, b) > MIN_COSINE * (dot(a, a) * dot(b, b)).sqrt()
}

impl BaseModel {
    /// Returns those of `ids` whose embeddings look as if they were never trained: they are close to zero, or nearly
    /// the same as that of another of the `ids`.
    pub fn untrained_tokens(&self, ids: &[u32]) -> Result<Vec<u32>> {
        const SAMPLED_ROWS: usize = 64;
        let [vocab_size, hidden_size] = self.spec.embedding.shape();
        let Some(table) = self.tensor(&self.spec.embedding.weight_name(), &[vocab_size, hidden_size])? else {
            return Ok(Vec::new());
        };
        let read_row = |id: usize| {
            table.values(id * hidden_size..(id + 1) * hidden_size).map_err(|cause| Error::io("the embeddings", &cause))
        };

        let mut squared_norms = Vec::new();
        for index in 0..SAMPLED_ROWS {
            let row = read_row(index * vocab_size / SAMPLED_ROWS)?;
            squared_norms.push(dot(&row, &row));
        }
        squared_norms.sort_by(f32::total_cmp);
        let median_squared_norm = squared_norms[SAMPLED_ROWS / 2];

        let ids: Vec<_> = ids.iter().copied().filter(|id| (*id as usize) < vocab_size).collect();
        let rows = ids.iter().map(|id| read_row(*id as usize)).collect::<Result<Vec<_>>>()?;
        let mut untrained = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            let is_near_zero = dot(row, row) < 0.01 * median_squared_norm;
            let has_duplicate = (0..rows.len()).any(|other| other != index && are_near_duplicates(row, &rows[other]));
            if is_near_zero || has_duplicate {
                untrained.push(ids[index]);
            }
        }
        Ok(untrained)
    }

    /// Hashes the first values of every matrix in the layers, without any merged adapter. That tells one model's
    /// weights from another's at next to no cost. Saved adapters record it, so it must stay the same in later releases.
    /// There is no fingerprint if the weights cannot be read.
    pub fn fingerprint(&self) -> Option<String> {
        const VALUES_PER_MATRIX: usize = 64;
        let files = self.weight_files.as_ref()?;
        let mut hash = XxHash3_64::new();
        // Only some copies of Gemma 4 hold the projections that it never uses.
        let is_layer_weight = |name: &&str| {
            name.starts_with(self.spec.layers_name) && name.ends_with(".weight") && !self.spec.is_unused_kv(name)
        };
        for name in files.names().filter(is_layer_weight) {
            let shape = files.shape(name).ok()?;
            if shape.len() != 2 {
                continue;
            }
            let matrix = files.tensor(name, &shape).ok()?;
            let values = matrix.values(0..matrix.elements.min(VALUES_PER_MATRIX)).ok()?;
            hash.write(bytemuck::cast_slice(&values));
        }
        Some(format!("{:016x}", hash.finish()))
    }
}
