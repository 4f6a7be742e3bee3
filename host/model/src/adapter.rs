use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fthost_backend::{Buf, DType, Device};
use fthost_types::{Error, Reason, Result};
use rand_mt::Mt;

use crate::blocks::Lora;
use crate::peft::factor_names;
use crate::targets::is_named;
use crate::weights::Weight;
use crate::{Model, SavedAdapter, Targets, bad_model, device_error};

/// Each matrix starts at a multiple of this many values.
const ALIGNMENT: usize = 64;

#[derive(Clone, Debug)]
pub struct LoraSpec {
    pub rank: usize,
    pub alpha: f64,
    /// The modules that have another rank than `rank`, by their full names.
    pub rank_pattern: BTreeMap<String, usize>,
    /// The modules that have another alpha than `alpha`, by their full names.
    pub alpha_pattern: BTreeMap<String, f64>,
    pub dropout: f64,
    pub rank_stabilized: bool,
    pub targets: Targets,
}

impl LoraSpec {
    pub(crate) fn rank_of(&self, module: &str) -> usize {
        self.rank_pattern.get(module).copied().unwrap_or(self.rank)
    }

    /// alpha / rank, or alpha / √rank for rsLoRA.
    pub(crate) fn scale_of(&self, module: &str) -> f32 {
        let alpha = self.alpha_pattern.get(module).copied().unwrap_or(self.alpha);
        let rank = self.rank_of(module) as f64;
        (alpha / if self.rank_stabilized { rank.sqrt() } else { rank }) as f32
    }
}

/// Where an adapter's first values come from.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// A uniform within ±1/√in and B zero, drawn as PEFT draws them after `set_seed`.
    Seed(u64),
    Saved(&'a SavedAdapter),
}

/// The LoRA matrices of a model. They lie in one column, so that one operation updates them all.
pub struct Adapter {
    pub values: Buf,
    /// Empty if the adapter is not trained.
    pub grads: Buf,
    pub spec: LoraSpec,
    /// `target_modules` for PEFT.
    pub target_names: BTreeSet<String>,
    /// A then B of each module, under PEFT's names.
    matrices: Vec<Matrix>,
    /// All of the decoder's linear layers, in order.
    modules: Vec<Module>,
    head_name: String,
}

struct Module {
    name: String,
    has_lora: bool,
}

struct Matrix {
    name: String,
    offset: usize,
    shape: [usize; 2],
}

impl Matrix {
    /// Its part of a column like the adapter's values.
    fn of(&self, column: Buf) -> Buf {
        let [rows, cols] = self.shape;
        column.slice(self.offset..self.offset + rows * cols).with_cols(cols)
    }
}

impl Adapter {
    /// Pushes an adapter and gives its matrices to the decoder's layers. If it is `trained`, it has gradients of zero.
    pub fn attach(
        device: &mut Device,
        decoder: &mut Model,
        spec: &LoraSpec,
        start: Start,
        trained: bool,
    ) -> Result<Self> {
        let head_name = decoder.head_name().to_owned();
        let mut modules = Vec::new();
        let mut matrices = Vec::new();
        let mut len = 0;
        for linear in decoder.linears() {
            let has_lora = spec.targets.include(&linear.name, &head_name)?;
            modules.push(Module { name: linear.name.clone(), has_lora });
            if !has_lora {
                continue;
            }
            let [outputs, inputs] = linear.weight.value.shape();
            let rank = spec.rank_of(&linear.name);
            for (name, shape) in factor_names(&linear.name).into_iter().zip([[rank, inputs], [outputs, rank]]) {
                matrices.push(Matrix { name, offset: len, shape });
                len += (shape[0] * shape[1]).next_multiple_of(ALIGNMENT);
            }
        }
        let target_names = target_names(&spec.targets, &modules)?;
        let mut zeroed = |len| device.push_zeroed([len, 1], DType::F32).map_err(device_error);
        let values = zeroed(len)?;
        let grads = zeroed(if trained { len } else { 0 })?;

        let adapter = Self { values, grads, spec: spec.clone(), target_names, matrices, modules, head_name };
        adapter.bind(decoder, Some(values));
        match start {
            Start::Seed(seed) => adapter.draw(device, seed).map_err(device_error)?,
            Start::Saved(saved) => saved.upload(device, &adapter, values)?,
        }
        Ok(adapter)
    }

    /// Makes the decoder compute with a column like `values`, or with no adapter at all.
    pub fn bind(&self, decoder: &mut Model, column: Option<Buf>) {
        let mut pairs = (0..).zip(self.matrices.as_chunks::<2>().0);
        let grads = Some(self.grads).filter(|grads| grads.rows() > 0);
        for (linear, module) in decoder.linears().zip(&self.modules) {
            linear.lora = module.has_lora.then(|| pairs.next()).flatten().zip(column).map(|((salt, pair), column)| {
                let [a, b] = pair
                    .each_ref()
                    .map(|matrix| Weight { value: matrix.of(column), grad: grads.map(|grads| matrix.of(grads)) });
                Lora { a, b, scale: self.spec.scale_of(&module.name), dropout: self.spec.dropout as f32, salt }
            });
        }
    }

    fn draw(&self, device: &mut Device, seed: u64) -> fthost_backend::Result {
        let mut random = Mt::new(seed as u32);
        for pair in self.matrices.as_chunks::<2>().0 {
            let [a, b] = pair.each_ref().map(|matrix| matrix.of(self.values));
            let bound = 1.0 / (a.cols() as f32).sqrt();
            // PyTorch first fills both as ordinary linear layers.
            let mut discarded = a.elements() + b.elements();
            device.upload(a, &mut |piece| {
                (0..std::mem::take(&mut discarded)).for_each(|_| _ = random.next_u32());
                for bytes in piece.as_chunks_mut().0 {
                    let uniform = (random.next_u32() & 0xff_ffff) as f32 / 16_777_216.0;
                    *bytes = (uniform * (2.0 * bound) - bound).to_le_bytes();
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Whether `targets` selects exactly the modules that have LoRA.
    pub fn has_targets(&self, targets: &Targets) -> bool {
        let agrees = |module: &Module| targets.include(&module.name, &self.head_name) == Ok(module.has_lora);
        self.modules.iter().all(agrees)
    }

    /// Whether `other` gives each module that has LoRA the rank and the scale that it has here.
    pub fn has_ranks_and_scales(&self, other: &LoraSpec) -> bool {
        self.modules.iter().filter(|module| module.has_lora).all(|Module { name, .. }| {
            self.spec.rank_of(name) == other.rank_of(name) && self.spec.scale_of(name) == other.scale_of(name)
        })
    }

    pub fn parameters(&self) -> u64 {
        self.matrices.iter().map(|matrix| matrix.of(self.values).elements() as u64).sum()
    }

    /// The rows of `values` that each matrix has, with whether it is a B.
    pub fn spans(&self) -> impl Iterator<Item = (Range<usize>, bool)> {
        let span = |matrix: &Matrix| matrix.offset..matrix.offset + matrix.shape[0] * matrix.shape[1];
        self.matrices.iter().map(span).zip([false, true].into_iter().cycle())
    }

    /// Each matrix's name with `suffix`, and its part of a column like `values`.
    pub fn tensors(&self, column: Buf, suffix: &str) -> Vec<(String, Buf)> {
        self.matrices.iter().map(|matrix| (format!("{}{suffix}", matrix.name), matrix.of(column))).collect()
    }
}

/// The shortest names that select the modules with LoRA and no others. It refuses `targets` that select nothing.
fn target_names(targets: &Targets, modules: &[Module]) -> Result<BTreeSet<String>> {
    let (chosen, others): (Vec<_>, Vec<_>) = modules.iter().partition(|module| module.has_lora);
    let leaves = |modules: &[&Module]| -> BTreeSet<String> {
        modules.iter().filter_map(|module| module.name.rsplit('.').next()).map(String::from).collect()
    };
    let chosen_leaves = leaves(&chosen);
    let other_leaves = leaves(&others);
    let known = || chosen_leaves.union(&other_leaves).map(String::as_str).collect::<Vec<_>>().join(", ");
    match targets {
        Targets::Named(names) => {
            let is_unmatched = |name: &&String| !chosen.iter().any(|module| is_named(&module.name, name));
            let unmatched: Vec<_> = names.iter().filter(is_unmatched).map(|name| format!("{name:?}")).collect();
            if !unmatched.is_empty() {
                let message = format!(
                    "lora_target: this model has no layer {} that takes LoRA; set `all`, or some of {}",
                    unmatched.join(" or "),
                    known()
                );
                return Err(Error::invalid(Reason::BadValue, message));
            }
        }
        Targets::Saved(_) if chosen.is_empty() => {
            return Err(bad_model(format!(
                "the adapter's target_modules select no layer of this model that takes LoRA; those are {}",
                known()
            )));
        }
        _ => {}
    }
    if chosen_leaves.is_disjoint(&other_leaves) {
        return Ok(chosen_leaves);
    }
    Ok(chosen.iter().map(|module| module.name.clone()).collect())
}
