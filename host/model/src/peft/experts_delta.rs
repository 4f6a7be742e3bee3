//! What a merged adapter adds to the stored matrices of routed experts, in each layout of files.

use std::io;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use fthost_backend::chunk_ranges;
use fthost_types::Result;

use super::saved::{SavedAdapter, lora_a_name, lora_b_name};
use crate::expert_weights::{DOWN, ExpertLayout, GATE_AND_UP, GATE_UP};
use crate::tensor_files::{LoraDelta, Tensor};

/// Holds the factors of the parameter that was merged last. A layer may have a tensor for each of hundreds of experts,
/// and each of them needs values from all over B.
#[derive(Default)]
pub(super) struct FactorCache(Mutex<Option<Factors>>);

/// A and B of one parameter, with a row for each rank of each expert.
struct Factors {
    wrapper: String,
    a: Vec<f32>, // [experts · rank, in]
    b: Vec<f32>, // [experts · rank, out]
}

/// Adds scale · B\[e\]·A\[e\] to a tensor that holds the matrices of some experts e, or some outputs of them.
struct ExpertsDelta<'a> {
    /// The name under which the adapter stores the two matrices.
    wrapper: String,
    a: Tensor<'a>, // [experts · rank, in]
    b: Tensor<'a>, // [out, rank · experts]
    cache: &'a FactorCache,
    rank: usize,
    scale: f32,
    /// The shape of one expert's whole matrix.
    shape: [usize; 2], // [out, in]
    /// The experts that the tensor holds.
    experts: Range<usize>,
    /// The outputs that it holds of each.
    outputs: Range<usize>,
    /// Whether it holds each matrix as `[in, out]`.
    is_transposed: bool,
}

/// The place of a tensor such as `experts.3.up_proj.weight` in the parameter that transformers makes it a part of.
struct SeparateTensor {
    parameter: String,
    expert: usize,
    /// How many tensors share out each expert's outputs, and which of them this is.
    parts: usize,
    part: usize,
}

impl SeparateTensor {
    fn parse(name: &str) -> Option<Self> {
        let (of_expert, projection) = name.strip_suffix(".weight")?.rsplit_once('.')?;
        let (module, expert) = of_expert.rsplit_once('.')?;
        let expert = expert.parse().ok()?;
        if projection == DOWN {
            return Some(Self { parameter: format!("{module}.{DOWN}"), expert, parts: 1, part: 0 });
        }
        let part = GATE_AND_UP.iter().position(|part| *part == projection)?;
        Some(Self { parameter: format!("{module}.{GATE_UP}"), expert, parts: GATE_AND_UP.len(), part })
    }
}

impl SavedAdapter {
    /// Returns what this adapter adds to the tensor `name`, if that holds matrices of routed experts that have LoRA.
    /// `layout` is the published one of the model's family. The adapter must have been checked against the model.
    pub(crate) fn experts_delta(
        &self,
        name: &str,
        stored_shape: &[usize],
        layout: ExpertLayout,
    ) -> Result<Option<LoraDelta<'_>>> {
        let separate = SeparateTensor::parse(name);
        let parameter = separate.as_ref().map_or(name, |tensor| &tensor.parameter);
        let Some(wrapper) = self.spec.wrapper_of(parameter) else { return Ok(None) };
        let a_name = lora_a_name(&wrapper);
        let b_name = lora_b_name(&wrapper);
        // A name in `target_parameters` may also fit a tensor that holds no experts.
        if !self.tensors.contains(&a_name) {
            return Ok(None);
        }
        let [total_rank, inputs] = self.tensors.shape(&a_name)?[..] else { return Ok(None) };
        let [outputs, _] = self.tensors.shape(&b_name)?[..] else { return Ok(None) };
        let rank = self.spec.rank_of(parameter);
        let mut delta = ExpertsDelta {
            wrapper,
            a: self.tensors.tensor(&a_name, &[total_rank, inputs])?,
            b: self.tensors.tensor(&b_name, &[outputs, total_rank])?,
            cache: &self.factor_cache,
            rank,
            scale: self.spec.scale_of(parameter),
            shape: [outputs, inputs],
            experts: 0..total_rank / rank,
            outputs: 0..outputs,
            is_transposed: layout.is_transposed(stored_shape, [outputs, inputs]),
        };
        if let Some(SeparateTensor { expert, parts, part, .. }) = separate {
            delta.experts = expert..expert + 1;
            delta.outputs = part * outputs / parts..(part + 1) * outputs / parts;
        }
        Ok(Some(LoraDelta::from_fn(move |first, values, hash_sink| delta.add_to(first, values, hash_sink))))
    }
}

impl ExpertsDelta<'_> {
    fn read_factors(&self) -> io::Result<Factors> {
        let [outputs, inputs] = self.shape;
        let total_rank = self.a.elements / inputs;
        let experts = total_rank / self.rank;
        let mut b = vec![0.0; self.b.elements];
        for (output, row) in chunk_ranges(0..self.b.elements, total_rank).enumerate() {
            for (column, value) in self.b.values(row)?.into_iter().enumerate() {
                let expert = column % experts;
                b[(expert * self.rank + column / experts) * outputs + output] = value;
            }
        }
        Ok(Factors { wrapper: self.wrapper.clone(), a: self.a.values(0..self.a.elements)?, b })
    }

    /// Adds the delta to `values`, which are the tensor's elements from `first` on. With the first of all elements,
    /// `hash_sink` sees the factors of the tensor's experts.
    fn add_to(&self, first: usize, values: &mut [f32], hash_sink: &mut dyn FnMut(&[u8])) -> io::Result<()> {
        let mut cached = self.cache.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Another parameter's factors are freed before these are read.
        let factors = match cached.take().filter(|factors| factors.wrapper == self.wrapper) {
            Some(factors) => factors,
            None => self.read_factors()?,
        };
        let factors = cached.insert(factors);
        if first == 0 {
            let [outputs, inputs] = self.shape;
            let rows = self.experts.start * self.rank..self.experts.end * self.rank;
            hash_sink(bytemuck::cast_slice(&factors.a[rows.start * inputs..rows.end * inputs]));
            hash_sink(bytemuck::cast_slice(&factors.b[rows.start * outputs..rows.end * outputs]));
        }
        self.add_products(factors, first, values);
        Ok(())
    }

    /// Adds to each stored row a weighted sum of one factor's rows, with weights from the other factor.
    fn add_products(&self, factors: &Factors, first: usize, mut values: &mut [f32]) {
        let [outputs, inputs] = self.shape;
        let a_row = |row: usize| &factors.a[row * inputs..][..inputs];
        let b_row = |row: usize| &factors.b[row * outputs..][self.outputs.clone()];
        let [rows, cols] = if self.is_transposed { [inputs, self.outputs.len()] } else { [self.outputs.len(), inputs] };

        let mut position = first;
        let mut sums = Vec::new();
        while !values.is_empty() {
            let expert = self.experts.start + position / (rows * cols);
            let row = position / cols % rows;
            let first_col = position % cols;
            let (run, rest) = values.split_at_mut(values.len().min(cols - first_col));
            sums.clear();
            sums.resize(run.len(), 0.0);
            for rank in expert * self.rank..(expert + 1) * self.rank {
                let (by_row, by_col) =
                    if self.is_transposed { (a_row(rank), b_row(rank)) } else { (b_row(rank), a_row(rank)) };
                let weight = by_row[row];
                for (sum, value) in sums.iter_mut().zip(&by_col[first_col..]) {
                    *sum += weight * value;
                }
            }
            for (value, sum) in run.iter_mut().zip(&sums) {
                *value += self.scale * sum;
            }
            position += run.len();
            values = rest;
        }
    }
}
