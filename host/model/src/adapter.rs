use std::collections::BTreeSet;
use std::ops::Range;

use fthost_backend::{Buf, DType, Device};
use fthost_protocol::{Error, Result};
use rand_mt::Mt;
use regex::Regex;

use crate::blocks::{Linear, Lora};
use crate::peft::factor_names;
use crate::weights::Weight;
use crate::{Decoder, SavedAdapter, device_error};

/// Each matrix starts at a multiple of this many values.
const ALIGNMENT: usize = 64;

/// Which linear layers get LoRA, by PEFT's rules.
#[derive(Clone, Debug)]
pub enum Targets {
    /// All but the head.
    All,
    /// Modules whose names end with one of these.
    Named(Vec<String>),
    /// Modules whose whole names match.
    Pattern(Regex),
}

fn is_named(module: &str, name: &str) -> bool {
    module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn leaf(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

impl Targets {
    fn include(&self, module: &str, head: &str) -> bool {
        match self {
            Self::All => module != head,
            Self::Named(names) => names.iter().any(|name| is_named(module, name)),
            Self::Pattern(pattern) => pattern.is_match(module),
        }
    }
}

#[derive(Clone, Debug)]
pub struct LoraSpec {
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,
    pub rank_stabilized: bool,
    pub targets: Targets,
}

impl LoraSpec {
    pub fn scale(&self) -> f32 {
        let rank = self.rank as f64;
        (self.alpha / if self.rank_stabilized { rank.sqrt() } else { rank }) as f32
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
    /// Whether its modules are those of [`Targets::All`].
    pub targets_all: bool,
    pub spec: LoraSpec,
    /// `target_modules` for PEFT.
    pub target_names: BTreeSet<String>,
    /// A then B of each module, under PEFT's names.
    matrices: Vec<Matrix>,
    /// Which of the decoder's linear layers they belong to.
    chosen: Vec<bool>,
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
        decoder: &mut Decoder,
        spec: &LoraSpec,
        start: Start,
        trained: bool,
    ) -> Result<Self> {
        let head = decoder.head_name().to_owned();
        let chosen: Vec<_> = decoder.linears().map(|linear| spec.targets.include(&linear.name, &head)).collect();
        let (linears, others): (Vec<_>, Vec<_>) =
            decoder.linears().partition(|linear| spec.targets.include(&linear.name, &head));
        let target_names = target_names(spec, &linears, &others)?;
        let targets_all = matches!(&others[..], [only] if only.name == head);

        let (mut matrices, mut len) = (Vec::new(), 0);
        for linear in linears {
            let [outputs, inputs] = linear.weight.value.shape();
            for (name, shape) in factor_names(&linear.name).into_iter().zip([[spec.rank, inputs], [outputs, spec.rank]])
            {
                matrices.push(Matrix { name, offset: len, shape });
                len += (shape[0] * shape[1]).next_multiple_of(ALIGNMENT);
            }
        }
        let mut zeroed = |len| device.push_zeroed([len, 1], DType::F32).map_err(device_error);
        let (values, grads) = (zeroed(len)?, zeroed(if trained { len } else { 0 })?);

        let adapter = Self { values, grads, targets_all, spec: spec.clone(), target_names, matrices, chosen };
        adapter.bind(decoder, Some(values));
        match start {
            Start::Seed(seed) => adapter.draw(device, seed).map_err(device_error)?,
            Start::Saved(saved) => saved.upload(device, &adapter, values)?,
        }
        Ok(adapter)
    }

    /// Makes the decoder compute with a column like `values`, or with no adapter at all.
    pub fn bind(&self, decoder: &mut Decoder, column: Option<Buf>) {
        let mut modules = (0..).zip(self.matrices.as_chunks::<2>().0);
        let grads = Some(self.grads).filter(|grads| grads.rows() > 0);
        for (linear, chosen) in decoder.linears().zip(&self.chosen) {
            linear.lora = chosen.then(|| modules.next()).flatten().zip(column).map(|((salt, pair), column)| {
                let [a, b] = pair
                    .each_ref()
                    .map(|matrix| Weight { value: matrix.of(column), grad: grads.map(|grads| matrix.of(grads)) });
                Lora { a, b, scale: self.spec.scale(), dropout: self.spec.dropout as f32, salt }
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

/// The shortest names that select `chosen` and none of `others`.
fn target_names(spec: &LoraSpec, chosen: &[&mut Linear], others: &[&mut Linear]) -> Result<BTreeSet<String>> {
    let leaves =
        |linears: &[&mut Linear]| linears.iter().map(|linear| leaf(&linear.name).to_owned()).collect::<BTreeSet<_>>();
    let (chosen_leaves, other_leaves) = (leaves(chosen), leaves(others));
    let unmatched = match &spec.targets {
        Targets::Named(names) => {
            names.iter().find(|name| !chosen.iter().any(|linear| is_named(&linear.name, name))).cloned()
        }
        Targets::Pattern(pattern) if chosen.is_empty() => Some(pattern.to_string()),
        _ => None,
    };
    if let Some(name) = unmatched {
        let known: Vec<_> = chosen_leaves.union(&other_leaves).map(String::as_str).collect();
        let message = format!(
            "lora_target: {name:?} is not a layer of this model that takes LoRA; those are {}",
            known.join(", ")
        );
        return Err(Error::invalid("bad-value", message));
    }
    if chosen_leaves.is_disjoint(&other_leaves) {
        return Ok(chosen_leaves);
    }
    Ok(chosen.iter().map(|linear| linear.name.clone()).collect())
}
