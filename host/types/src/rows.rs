//! Tokenized rows, as a guest sees them.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WeightedExample {
    pub tokens: Vec<u32>,
    pub weights: Vec<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Split {
    Train,
    Eval,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RowCounts {
    pub train: u64,
    pub eval: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EncodedRow {
    pub example: WeightedExample,
    pub details: RowDetails,
}

impl EncodedRow {
    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        let tokens: usize =
            self.details.rejected.iter().chain([&self.example]).map(|example| example.tokens.len()).sum();
        size_of::<Self>() + 8 * tokens + self.details.columns.as_ref().map_or(0, |columns| columns.get().len())
    }
}

/// Field names are keys of a row's `details`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RowDetails {
    pub truncated: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Box<RawValue>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejected: Option<WeightedExample>,
}
