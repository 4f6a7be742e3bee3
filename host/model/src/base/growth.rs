//! Gives a model more rows for tokens than its files hold.
//!
//! The rows are computed whenever a table is read, so loading, merging and exporting all see the grown model. As in
//! LLaMA-Factory, a new row of the embedding or the head is the mean of the stored rows, plus normal noise with a
//! deviation of 1/√hidden. As in transformers, a new row of Gemma 4's per-layer table is the mean alone.

use std::cell::OnceCell;
use std::f64::consts::TAU;
use std::io;

use fthost_backend::{DType, chunk_ranges};
use fthost_types::Result;
use rand_mt::Mt;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::BaseModel;
use super::resized_adapter::FrozenTables;
use crate::error::bad_model;
use crate::tensor_files::{Tensor, TensorFiles};
use crate::wrappers::TEXT_CONFIG;

/// The most tokens that a vocabulary may grow to, which is also the most that `config.json` may name.
const MAX_VOCAB_SIZE: usize = 1 << 22;
/// The number of values that are read at a time to find a mean.
const CHUNK_VALUES: usize = 1 << 16;

/// One enlargement of the vocabulary. Adapters record its fields under these names, in place of the new rows.
#[derive(Clone, Serialize, Deserialize)]
pub struct GrowthStep {
    /// The number of rows after the step.
    pub vocab_size: usize,
    /// The seed of the new rows' noise.
    pub seed: u64,
    /// The tables to copy the new rows from, if another program drew those rows and saved them in an adapter.
    #[serde(skip)]
    pub(super) frozen_tables: Option<FrozenTables>,
}

impl GrowthStep {
    pub fn new(vocab_size: usize, seed: u64) -> Self {
        Self { vocab_size, seed, frozen_tables: None }
    }

    /// Whether some new rows come from an adapter's file, so that the seed cannot give them again.
    pub fn needs_its_adapter(&self) -> bool {
        self.frozen_tables.is_some()
    }
}

/// A tensor with a row for each token. The numbers key the noise, so they must not change.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TokenTable {
    Embedding = 0,
    Head = 1,
    PerLayer = 2,
}

struct GrownTable {
    kind: TokenTable,
    name: String,
    stored_shape: [usize; 2],
    /// The mean of the stored rows. It is found when it is first needed, so that a dry run reads nothing.
    mean: OnceCell<Vec<f32>>,
}

#[derive(Default)]
pub(super) struct Growth {
    steps: Vec<GrowthStep>,
    tables: Vec<GrownTable>,
    /// Whether the config says f32. transformers then grows the tables in f32, whatever type the files have.
    is_in_f32: bool,
}

fn mean_row(table: &Tensor, [rows, cols]: [usize; 2]) -> io::Result<Vec<f32>> {
    let mut sums = vec![0.0; cols];
    for range in chunk_ranges(0..rows * cols, CHUNK_VALUES.next_multiple_of(cols)) {
        for row in table.values(range)?.chunks(cols) {
            for (sum, value) in sums.iter_mut().zip(row) {
                *sum += f64::from(*value);
            }
        }
    }
    Ok(sums.into_iter().map(|sum| (sum / rows as f64) as f32).collect())
}

/// Adds noise that depends only on the seed, the table and the token. Adapters rely on these very numbers.
fn add_noise(row: &mut [f32], seed: u64, table: TokenTable, id: usize) {
    let mut random = Mt::new_with_key([seed as u32, (seed >> 32) as u32, table as u32, id as u32]);
    let mut uniform = || (f64::from(random.next_u32()) + 0.5) / 4_294_967_296.0;
    let deviation = 1.0 / (row.len() as f64).sqrt();
    for value in row {
        // This is the Box–Muller transform.
        let radius = (-2.0 * uniform().ln()).sqrt();
        let normal = radius * (TAU * uniform()).cos();
        *value += (deviation * normal) as f32;
    }
}

fn round_to(dtype: DType, values: &mut [f32]) {
    let mut narrow = vec![0; values.len() * dtype.size()];
    DType::F32.convert(bytemuck::cast_slice(values), dtype, &mut narrow);
    dtype.convert(&narrow, DType::F32, bytemuck::cast_slice_mut(values));
}

impl Growth {
    /// Finds the tensor that the files hold as `name`, and appends rows to it if it is a table that has grown.
    pub fn tensor<'a>(&'a self, files: &'a TensorFiles, name: &str, shape: &[usize]) -> Result<Tensor<'a>> {
        let Some(table) = self.tables.iter().find(|table| table.name == name) else { return files.tensor(name, shape) };
        let [stored_rows, cols] = table.stored_shape;
        let stored = files.tensor(name, &table.stored_shape)?;
        let new_rows = self.steps.last().map_or(0, |step| step.vocab_size - stored_rows);
        let dtype = if self.is_in_f32 { DType::F32 } else { stored.dtype };
        let mut grown =
            files.tensor(name, &table.stored_shape)?.extended(new_rows * cols, move |mut first, mut into| {
                while !into.is_empty() {
                    let mut row = self.new_row(table, &stored, stored_rows + first / cols)?;
                    // Every reader must get the same values, whichever type it reads them as.
                    round_to(dtype, &mut row);
                    let col = first % cols;
                    let (now, later) = into.split_at_mut(into.len().min(cols - col));
                    now.copy_from_slice(&row[col..col + now.len()]);
                    first += now.len();
                    into = later;
                }
                Ok(())
            });
        grown.dtype = dtype;
        Ok(grown)
    }

    /// Returns the row of the token `id`, which comes after the `stored` rows.
    fn new_row(&self, table: &GrownTable, stored: &Tensor, id: usize) -> io::Result<Vec<f32>> {
        let [_, cols] = table.stored_shape;
        let step = self.steps.iter().find(|step| id < step.vocab_size).ok_or(io::ErrorKind::UnexpectedEof)?;
        let copy = step.frozen_tables.as_ref().and_then(|tables| tables.find(table.kind, [step.vocab_size, cols]));
        if let Some(copy) = copy {
            return copy.map_err(io::Error::other)?.values(id * cols..(id + 1) * cols);
        }
        let mut row = table.mean(stored)?.to_vec();
        if table.kind != TokenTable::PerLayer {
            add_noise(&mut row, step.seed, table.kind, id);
        }
        Ok(row)
    }
}

impl GrownTable {
    fn mean(&self, stored: &Tensor) -> io::Result<&[f32]> {
        if let Some(mean) = self.mean.get() {
            return Ok(mean);
        }
        let mean = mean_row(stored, self.stored_shape)?;
        Ok(self.mean.get_or_init(|| mean))
    }
}

impl BaseModel {
    /// Grows the vocabulary by `steps`, whose sizes rise from above the model's. Call it once, before any merging.
    pub fn grow_vocabulary(&mut self, steps: &[GrowthStep]) -> Result<()> {
        let Some(&GrowthStep { vocab_size, .. }) = steps.last() else { return Ok(()) };
        if vocab_size > MAX_VOCAB_SIZE {
            return Err(bad_model(format!(
                "a vocabulary of {vocab_size} tokens is past the limit of {MAX_VOCAB_SIZE}"
            )));
        }
        let table = |kind, name, stored_shape| GrownTable { kind, name, stored_shape, mean: OnceCell::new() };
        let spec = &mut self.spec;
        let mut tables = vec![
            table(TokenTable::Embedding, spec.embedding.weight_name(), spec.embedding.shape()),
            table(TokenTable::Head, spec.head.weight_name(), spec.embedding.shape()),
        ];
        spec.embedding.vocab_size = vocab_size;

        let per_layer_name = format!("{}.weight", spec.per_layer_table_module());
        if let Some(inputs) = spec.per_layer_inputs.as_mut().filter(|inputs| inputs.vocab_size < vocab_size) {
            let stored_shape = [inputs.vocab_size, spec.layers.len() * inputs.width];
            tables.push(table(TokenTable::PerLayer, per_layer_name, stored_shape));
            inputs.vocab_size = vocab_size;
        }
        self.growth = Growth { steps: steps.to_vec(), tables, is_in_f32: spec.dtype == DType::F32 };
        Ok(())
    }

    /// The shape in which the files hold the embedding and the head.
    pub(crate) fn stored_embedding_shape(&self) -> [usize; 2] {
        self.growth.tables.first().map_or(self.spec.embedding.shape(), |table| table.stored_shape)
    }

    /// Writes the size of a vocabulary that has grown into the model's `config.json`.
    pub fn write_vocab_size(&self, config: &mut Map<String, Value>) {
        const VOCAB_SIZE: &str = "vocab_size";
        if self.growth.steps.is_empty() {
            return;
        }
        let vocab_size = self.spec.vocab_size();
        if let Some(Value::Object(text_config)) = config.get_mut(TEXT_CONFIG).filter(|_| self.spec.is_multimodal()) {
            self.write_vocab_size(text_config);
        } else {
            config.insert(VOCAB_SIZE.to_owned(), vocab_size.into());
            if let Some(inputs) = self.spec.per_layer_inputs {
                config.insert("vocab_size_per_layer_input".to_owned(), inputs.vocab_size.into());
            }
        }
        // Some multimodal configs repeat the size outside `text_config`, and ChatGLM has its own name for it.
        for key in [VOCAB_SIZE, "padded_vocab_size"] {
            if let Some(value) = config.get_mut(key) {
                *value = vocab_size.into();
            }
        }
    }
}
