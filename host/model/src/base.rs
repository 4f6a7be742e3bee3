//! A base model before it is loaded: its spec, its weight files, and the adapters that are merged in as it is read.

use std::collections::BTreeSet;

use fthost_backend::DType;
use fthost_types::{Bytes, Result};

use crate::error::bad_model;
use crate::loader::WeightSource;
use crate::peft::{SavedAdapter, lora_a_name, lora_b_name};
use crate::spec::ModelSpec;
use crate::tensor_files::{LoraDelta, RawTensor, Tensor, TensorFiles};
use crate::wrappers::NameLayout;

/// A model as it lies on disk.
pub struct BaseModel {
    pub spec: ModelSpec,
    /// The model's weight files. Without them, it can be planned but not trained.
    pub weight_files: Option<TensorFiles>,
    /// The adapters that are added to the weights as they are read.
    pub merged: Vec<SavedAdapter>,
    /// Whether `config.json` ties the head to the embeddings, but the files hold a different head, which is used.
    pub has_own_head: bool,
    /// The layout of the names in the weight files, if they are those of a multimodal model and have an older one.
    older_layout: Option<NameLayout>,
}

/// Finds the name under which transformers loads the tensor `stored`. It adds or removes the base model's prefix, such
/// as `model.`, where that gives the name of a module.
fn canonical_name(stored: &str, spec: &ModelSpec) -> Option<String> {
    let modules = [spec.embedding.name, spec.layers_name, spec.head.norm.name, spec.head.name];
    let is_in_model =
        |name: &&str| modules.iter().any(|module| name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.')));
    let (prefix, _) = spec.embedding.name.split_once('.')?;
    let prefix = format!("{prefix}.");
    // The first Mamba models call the embeddings `embedding`.
    let stored = stored.replace("embedding.weight", "embeddings.weight");
    let prefixed = format!("{prefix}{stored}");
    let spellings = [Some(stored.as_str()), stored.strip_prefix(&prefix), Some(prefixed.as_str())];
    spellings.into_iter().flatten().find(is_in_model).map(String::from)
}

/// Gives the tensors in `files` the names under which transformers loads them. Returns the older layout that the names
/// had, if they had one.
fn rename_tensors(files: &mut TensorFiles, spec: &ModelSpec) -> Option<NameLayout> {
    let mut found_layout = None;
    let names: Vec<_> = files.names().filter(|name| !spec.skips(name)).map(String::from).collect();
    for stored in names {
        if let Some(name) = canonical_name(&stored, spec) {
            files.rename(&stored, &name);
        } else if let Some(layout) = spec.wrapper.and_then(|wrapper| wrapper.older_layout)
            && let Some(name) = layout.current_name(&stored).and_then(|name| canonical_name(&name, spec))
        {
            files.rename(&stored, &name);
            found_layout = Some(layout);
        }
    }
    found_layout
}

impl BaseModel {
    /// Matches the tensors in the weight files to the model's, as transformers does.
    pub fn new(mut spec: ModelSpec, files: Option<TensorFiles>) -> Result<Self> {
        let Some(mut files) = files else {
            return Ok(Self { spec, weight_files: None, merged: Vec::new(), has_own_head: false, older_layout: None });
        };
        let older_layout = rename_tensors(&mut files, &spec);

        let head = spec.head.weight_name();
        let embeddings = spec.embedding.weight_name();
        if spec.ties_missing_head && !(files.contains(&head) && files.contains(&embeddings)) {
            spec.head.is_tied = true;
        }
        if spec.head.is_tied {
            // A tied matrix may be stored under either of its names.
            files.rename(&head, &embeddings);
        } else if !files.contains(&head) && files.contains(&embeddings) {
            return Err(bad_model(format!(
                "{}: tensor {head} is missing; if this model's head is its embeddings, set tie_word_embeddings to \
                 true in config.json",
                files.name
            )));
        }
        // The plan depends on whether the head is a matrix of its own, so a sample decides. `check_tie` reads the rest.
        let shape = spec.embedding.shape();
        let has_own_head = spec.head.is_tied
            && files.contains(&head)
            && !files.tensor(&head, &shape)?.seems_to_equal(&files.tensor(&embeddings, &shape)?)?;
        if has_own_head {
            spec.head.is_tied = false;
        }
        Ok(Self { spec, weight_files: Some(files), merged: Vec::new(), has_own_head, older_layout })
    }

    fn is_tied_head(&self, tensor: &str) -> bool {
        self.spec.head.is_tied && tensor == self.spec.head.weight_name()
    }

    /// The name under which the files hold a tensor. A tied head is held as the embeddings.
    pub(crate) fn stored_name(&self, tensor: &str) -> String {
        if self.is_tied_head(tensor) { self.spec.embedding.weight_name() } else { tensor.to_owned() }
    }

    /// Whether the head differs from the embeddings although the config ties them. Merged LoRA on the head does that.
    pub fn is_untied(&self) -> bool {
        let head_lora = lora_a_name(self.spec.head.name);
        let merges_into_head = self.merged.iter().any(|adapter| adapter.tensors.contains(&head_lora));
        self.has_own_head || (self.spec.head.is_tied && merges_into_head)
    }

    /// Whether the model has one matrix for its embeddings and its head, once the adapters are merged.
    pub fn shares_embeddings(&self) -> bool {
        self.spec.head.is_tied && !self.is_untied()
    }

    /// The name that an export gives a tensor. A multimodal model keeps the layout of names that its files have.
    pub fn exported_name(&self, tensor: &str) -> String {
        self.older_layout.map_or_else(|| tensor.to_owned(), |layout| layout.older_name(tensor))
    }

    /// Lists the tensors of a multimodal model that are never loaded, such as those of its vision tower.
    pub fn skipped_tensors(&self) -> Result<Vec<RawTensor<'_>>> {
        let Some(files) = &self.weight_files else { return Ok(Vec::new()) };
        files.names().filter(|name| self.spec.skips(name)).map(|name| files.raw_tensor(name)).collect()
    }

    /// Finds a tensor, which must have this shape, with the merged adapters added to it.
    /// A model without weight files has no tensors.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor<'_>>> {
        let Some(files) = &self.weight_files else { return Ok(None) };
        let mut tensor = files.tensor(&self.stored_name(name), shape)?;
        if let Some(module) = name.strip_suffix(".weight")
            && let &[outputs, inputs] = shape
        {
            let a_name = lora_a_name(module);
            for adapter in self.merged.iter().filter(|adapter| adapter.tensors.contains(&a_name)) {
                let rank = adapter.spec.rank_of(module);
                let a = adapter.tensors.tensor(&a_name, &[rank, inputs])?;
                let b = adapter.tensors.tensor(&lora_b_name(module), &[outputs, rank])?;
                tensor.deltas.push(LoraDelta::new(a, b, rank, adapter.spec.scale_of(module)));
            }
        }
        Ok(Some(tensor))
    }

    /// The type in which a tensor is kept. As in transformers, a model whose config says f32 is merged in f32.
    pub fn kept_as(&self, tensor: &Tensor) -> DType {
        if self.spec.dtype == DType::F32 && !tensor.deltas.is_empty() { DType::F32 } else { tensor.dtype }
    }

    /// The type that the weights are stored in, judged by the embeddings. Without weight files, `config.json` says.
    pub fn stored_dtype(&self) -> Result<DType> {
        let embedding = &self.spec.embedding;
        let tensor = self.tensor(&embedding.weight_name(), &embedding.shape())?;
        Ok(tensor.map_or(self.spec.dtype, |tensor| tensor.dtype))
    }

    /// The most host memory that merging holds at once: twice the largest LoRA matrix of each adapter, in f32.
    pub fn merging_bytes(&self) -> Bytes {
        let largest_pair = |adapter: &SavedAdapter| {
            let names = adapter.tensors.names().filter(|name| name.contains(".lora_"));
            let shapes = names.filter_map(|name| adapter.tensors.shape(name));
            let pair_bytes = |shape: &[usize]| shape.iter().copied().fold(2 * size_of::<f32>(), usize::saturating_mul);
            Bytes::from(shapes.map(pair_bytes).max().unwrap_or(0))
        };
        self.merged.iter().map(largest_pair).sum()
    }

    /// Lists the tensors in the weight files that are neither among those `loaded` nor skipped on purpose.
    pub(crate) fn unused_tensors(&self, loaded: &[(String, Vec<usize>)]) -> Vec<String> {
        let Some(files) = &self.weight_files else { return Vec::new() };
        let loaded: BTreeSet<_> = loaded.iter().map(|(name, _)| name.as_str()).collect();
        // Old models store RoPE's frequencies, and some store a tied head. Neither is worth a notice.
        let is_redundant = |name: &str| name.ends_with("inv_freq") || self.is_tied_head(name);
        let is_unused = |name: &&str| !loaded.contains(name) && !is_redundant(name) && !self.spec.skips(name);
        files.names().filter(is_unused).map(String::from).collect()
    }
}

impl WeightSource for BaseModel {
    fn find(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor<'_>>> {
        self.tensor(name, shape)
    }

    fn default_dtype(&self, tensor: Option<&Tensor>) -> DType {
        match tensor {
            Some(tensor) => self.kept_as(tensor),
            None => self.spec.dtype,
        }
    }
}
