//! Trained tensors that take the place of frozen ones during a pass: a module's whole weight, or some tokens' rows.
//!
//! A block registers each module that it could train as it loads it, and keeps the [`ModuleId`]. In a pass, it asks the
//! [`Replacements`] what to compute with. The frozen weight stays as it is, so a pass without them is the base model.

use std::collections::BTreeMap;
use std::ops::Range;

use fthost_backend::{Buf, DType, Device, MAX_NORM_WIDTH, Result};

use crate::loader::Loader;
use crate::params::Weight;

/// Names a module whose weight can be replaced, by its place in the order of loading.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ModuleId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ModuleKind {
    /// A table with a row for each token.
    Embedding,
    /// A linear layer that is never quantized, such as the head or a router.
    UnquantizedLinear,
    /// A linear layer that `quantization_bit` applies to.
    QuantizableLinear,
    /// A norm. With `adds_one`, it multiplies by one more than its stored weight.
    Norm { adds_one: bool },
}

/// A module whose tensor `weight` can be replaced.
pub(crate) struct ReplaceableModule {
    /// The module's full name in transformers.
    pub name: String,
    pub kind: ModuleKind,
    /// The shape in which the weight is stored.
    pub shape: Vec<usize>,
}

impl Loader<'_> {
    /// Records a module whose weight can be replaced.
    pub fn register_replaceable(&mut self, name: &str, kind: ModuleKind, shape: &[usize]) -> ModuleId {
        self.replaceable.push(ReplaceableModule { name: name.to_owned(), kind, shape: shape.to_vec() });
        ModuleId(self.replaceable.len() - 1)
    }
}

/// The trained rows of some tokens, in an embedding or in the head.
#[derive(Clone)]
pub(crate) struct TokenRows {
    pub rows: Weight, // [tokens, width]
    /// The row of each token's id.
    row_by_id: BTreeMap<u32, usize>,
    pub runs: Vec<TokenRun>,
}

/// Neighbouring trained rows whose tokens have consecutive ids.
#[derive(Clone)]
pub(crate) struct TokenRun {
    pub rows: Range<usize>,
    pub ids: Range<usize>,
}

impl TokenRows {
    /// `ids` has the token of each row, and no token twice.
    fn new(rows: Weight, ids: &[u32]) -> Self {
        let mut runs = Vec::new();
        let mut first_row = 0;
        for run in ids.chunk_by(|id, next| id + 1 == *next) {
            let first_id = run[0] as usize;
            runs.push(TokenRun { rows: first_row..first_row + run.len(), ids: first_id..first_id + run.len() });
            first_row += run.len();
        }
        Self { rows, row_by_id: ids.iter().copied().zip(0..).collect(), runs }
    }

    /// The trained row of the token `id`, if it has one.
    pub fn row_of(&self, id: u32) -> Option<usize> {
        self.row_by_id.get(&id).copied()
    }
}

/// What one pass computes with in place of frozen weights. The default replaces nothing.
#[derive(Clone, Default)]
pub struct Replacements {
    weights: BTreeMap<ModuleId, Weight>,
    token_rows: BTreeMap<ModuleId, TokenRows>,
    /// A column of ones, through which a norm sums its weight's gradient over tokens. The first trained norm pushes it.
    ones: Option<Buf>, // [MAX_NORM_WIDTH, 1]
}

impl Replacements {
    /// Replaces the whole weight of a module. Blocks read the f32 values themselves, so a matrix is never copied.
    pub(crate) fn replace(&mut self, device: &mut Device, id: ModuleId, kind: ModuleKind, weight: Weight) -> Result {
        let mut value = weight.value;
        if let ModuleKind::Norm { adds_one } = kind {
            let ones = self.push_ones(device)?;
            if adds_one {
                value = device.push_like(weight.value)?;
                device.copy(value, weight.value)?;
                device.add(value, ones.slice(0..value.cols()).with_cols(value.cols()))?;
            }
        }
        self.weights.insert(id, Weight { value, ..weight });
        Ok(())
    }

    /// Replaces the rows of the tokens `ids` in a module.
    pub(crate) fn replace_rows(&mut self, id: ModuleId, rows: Weight, ids: &[u32]) {
        self.token_rows.insert(id, TokenRows::new(rows, ids));
    }

    fn push_ones(&mut self, device: &mut Device) -> Result<Buf> {
        if let Some(ones) = self.ones {
            return Ok(ones);
        }
        let ones = device.push([MAX_NORM_WIDTH, 1], DType::F32)?;
        device.write(ones, &vec![1.0_f32; MAX_NORM_WIDTH])?;
        self.ones = Some(ones);
        Ok(ones)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.weights.is_empty() && self.token_rows.is_empty()
    }

    pub(crate) fn weight(&self, id: ModuleId) -> Option<Weight> {
        self.weights.get(&id).copied()
    }

    pub(crate) fn token_rows(&self, id: ModuleId) -> Option<&TokenRows> {
        self.token_rows.get(&id)
    }

    /// There are ones whenever a norm is replaced.
    pub(crate) fn ones(&self) -> Option<Buf> {
        self.ones
    }
}
