//! Gives each row of feedback the mismatched sequence from which KTO estimates its KL divergence: the row's prompt with
//! the previous row's reply.

use fthost_types::Result;

use crate::chat::Completion;
use crate::column_mapping::{ColumnMapping, RowContent};
use crate::encoder::Encoder;
use crate::row_store::RowStore;
use crate::token_file::{GroupKind, TokenFile, TokenWriter};
use crate::{MAX_ROW, bad_dataset};

/// The rows of feedback that one split's datasets have.
pub struct FeedbackRows<'a> {
    /// Each row's own sequence.
    pub tokens: &'a TokenFile,
    pub store: &'a RowStore,
    pub mappings: &'a [ColumnMapping],
    pub encoder: &'a Encoder,
    /// The number of rows in the model's embedding.
    pub vocab_size: usize,
}

impl FeedbackRows<'_> {
    /// Writes a group for each of `rows`. As in LLaMA-Factory, the first row of a batch takes the reply of the last.
    pub fn write_batch(&self, rows: &[u64], writer: &mut TokenWriter) -> Result<()> {
        let previous_rows = rows.last().into_iter().chain(rows);
        for (&row, &previous) in rows.iter().zip(previous_rows) {
            let own = self.tokens.read(self.tokens.row(row)?)?;
            let (completion, kind) = self.read(row)?;
            // The plan covers one row of the largest size, so two that are larger together are not combined.
            let fits = self.store.json_len(row)? + self.store.json_len(previous)? <= MAX_ROW.0;
            let mut mismatched = None;
            if fits {
                let (other, _) = self.read(previous)?;
                let encoded = self.encoder.encode_completion(completion.with_replies_of(other));
                let (example, _) = encoded.map_err(|error| error.at("a prompt with the previous row's reply"))?;
                // This sequence is cut elsewhere than the rows' own, so it may have a token that was never checked.
                let is_in_vocabulary = example.first_id_from(self.vocab_size).is_none();
                mismatched = (example.has_label() && is_in_vocabulary).then_some(example);
            }
            writer.push_group(kind, &own, mismatched.as_ref().unwrap_or(&own))?;
        }
        Ok(())
    }

    fn read(&self, row: u64) -> Result<(Completion, GroupKind)> {
        match self.store.get(row)?.content(self.mappings, &self.encoder.settings)? {
            RowContent::Feedback { completion, is_desirable: true } => Ok((completion, GroupKind::Desirable)),
            RowContent::Feedback { completion, is_desirable: false } => Ok((completion, GroupKind::Undesirable)),
            _ => Err(bad_dataset("a row has no feedback".to_owned())),
        }
    }
}
