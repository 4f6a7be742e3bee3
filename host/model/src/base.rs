//! A base model before it is loaded: its spec, its weight files, and the adapters that are merged in as it is read.

mod growth;
mod merging;
mod replacing;
mod resized_adapter;

use std::collections::BTreeSet;

use fthost_backend::{DType, Quantization};
use fthost_types::{Bytes, Error, Result};

use self::growth::Growth;
pub use self::growth::GrowthStep;
use crate::blocks::PerLayerEmbedding;
use crate::error::bad_model;
use crate::json_settings::JsonSettings;
use crate::loader::WeightSource;
use crate::peft::SavedAdapter;
use crate::spec::ModelSpec;
use crate::stored_quantization::StoredQuantization;
use crate::tensor_files::{BAND_ELEMENTS, RawTensor, Tensor, TensorFiles};
use crate::wrappers::{NameLayout, inside};

/// A model as it lies on disk.
pub struct BaseModel {
    pub spec: ModelSpec,
    /// The model's weight files. Without them, it can be planned but not trained.
    pub weight_files: Option<TensorFiles>,
    /// How the files hold the weights, if they are quantized already.
    pub quantization: Option<StoredQuantization>,
    /// The adapters that are added to the weights as they are read.
    pub merged: Vec<SavedAdapter>,
    /// Whether `config.json` ties the head to the embeddings, but the files hold a different head, which is used.
    pub has_own_head: bool,
    /// The layout of the names in the weight files, if they are those of a multimodal model and have an older one.
    older_layout: Option<NameLayout>,
    /// The rows that are appended to the tables of tokens as those are read.
    growth: Growth,
}

/// Finds the name under which transformers loads the tensor `stored`. It adds or removes the base model's prefix, such
/// as `model.`, where that gives the name of a module.
fn canonical_name(stored: &str, spec: &ModelSpec) -> Option<String> {
    let modules = [spec.embedding.name, spec.layers_name, spec.head.norm.name, spec.head.name];
    let is_per_layer_module = |name: &str| {
        let in_text_model = name.strip_prefix(spec.text_model_name()).and_then(|rest| rest.strip_prefix('.'));
        let is_listed = |name| PerLayerEmbedding::MODULES.iter().any(|module| inside(name, module).is_some());
        spec.per_layer_inputs.is_some() && in_text_model.is_some_and(is_listed)
    };
    let is_in_model = |name: &&str| {
        let holds_it = |module: &&str| inside(name, module).is_some_and(|rest| !rest.is_empty());
        modules.iter().any(holds_it) || is_per_layer_module(name)
    };
    let (prefix, _) = spec.embedding.name.split_once('.')?;
    let prefix = format!("{prefix}.");
    // The first Mamba models call the embeddings `embedding`.
    let stored = stored.replace("embedding.weight", "embeddings.weight");
    let prefixed = format!("{prefix}{stored}");
    // When transformers saves Qwen3.5's text model by itself, it keeps the names that it had in the multimodal model.
    let unwrapped = stored.strip_prefix("model.language_model.").map(|rest| format!("{prefix}{rest}"));
    let spellings = [Some(stored.as_str()), stored.strip_prefix(&prefix), Some(&prefixed), unwrapped.as_deref()];
    spellings.into_iter().flatten().find(is_in_model).map(String::from)
}

/// Gives the tensors in `files` the names under which transformers loads them. Returns the older layout that the names
/// had, if they had one.
fn rename_tensors(files: &mut TensorFiles, spec: &ModelSpec) -> Option<NameLayout> {
    let mut found_layout = None;
    let has_other_name = |name: &&str| !spec.skips(name) && canonical_name(name, spec).as_deref() != Some(*name);
    let names: Vec<_> = files.names().filter(has_other_name).map(String::from).collect();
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
        let quantization = StoredQuantization::read(&JsonSettings::new(spec.config_keys.clone()))?;
        let merged = Vec::new();
        let growth = Growth::default();
        let Some(mut files) = files else {
            return Ok(Self {
                spec,
                weight_files: None,
                quantization,
                merged,
                has_own_head: false,
                older_layout: None,
                growth,
            });
        };
        files.format = quantization.as_ref().map(|quantization| quantization.format);
        if let Some(name) = files.names().find(|name| name.contains(".experts.gate_up_projs.")) {
            return Err(Error::unsupported(format!(
                "{}: tensor {name} is in Unsloth's own layout of gpt-oss, which is not supported; name \
                 openai/gpt-oss-20b or openai/gpt-oss-120b as model_name_or_path, whose experts are in 4 bits too",
                files.name
            )));
        }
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
                "{}: tensor {head} is missing; if this model's head is its embeddings, set {} to true in \
                 config.json",
                files.name,
                spec.tie_key()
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
        Ok(Self { spec, weight_files: Some(files), quantization, merged, has_own_head, older_layout, growth })
    }

    fn is_tied_head(&self, tensor: &str) -> bool {
        self.spec.head.is_tied && tensor == self.spec.head.weight_name()
    }

    /// The name under which the files hold a tensor. A tied head is held as the embeddings.
    pub(crate) fn stored_name(&self, tensor: &str) -> String {
        if self.is_tied_head(tensor) { self.spec.embedding.weight_name() } else { tensor.to_owned() }
    }

    /// Whether the head differs from the embeddings although the config ties them. A merged adapter may do that.
    pub fn is_untied(&self) -> bool {
        self.has_own_head || (self.spec.head.is_tied && self.merged.iter().any(|adapter| self.is_untied_by(adapter)))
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
    /// Those that are stored quantized are left to [`Self::skipped_quantized_tensors`].
    pub fn skipped_tensors(&self) -> Result<Vec<RawTensor<'_>>> {
        let Some(files) = &self.weight_files else { return Ok(Vec::new()) };
        let names = files.names().filter(|name| self.spec.skips(name) && !files.is_quantized(name));
        names.map(|name| files.raw_tensor(name)).collect()
    }

    /// Lists the name and the shape of each tensor that is never loaded, and is stored quantized.
    pub fn skipped_quantized_tensors(&self) -> Result<Vec<(String, Vec<usize>)>> {
        let Some(files) = &self.weight_files else { return Ok(Vec::new()) };
        let names = files.names().filter(|name| self.spec.skips(name) && files.is_quantized(name));
        names.map(|name| Ok((name.to_owned(), files.shape(name)?))).collect()
    }

    /// Finds a tensor, which must have this shape, with any new rows and then the merged adapters added to it.
    /// A model without weight files has no tensors.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor<'_>>> {
        let Some(files) = &self.weight_files else { return Ok(None) };
        let mut tensor = self.growth.tensor(files, &self.stored_name(name), shape)?;
        tensor.deltas = self.lora_deltas(name, shape)?;
        Ok(Some(tensor))
    }

    /// The type in which a tensor is kept. As in transformers, a model whose config says f32 is merged in f32.
    /// A quantized tensor takes the 16-bit type that the config names.
    pub fn kept_as(&self, tensor: &Tensor) -> DType {
        let follows_config = match self.spec.dtype {
            DType::F32 => tensor.has_deltas(),
            _ => tensor.is_stored_quantized(),
        };
        if follows_config { self.spec.dtype } else { tensor.dtype }
    }

    /// The type that the weights are stored in, judged by the embeddings. Without weight files, `config.json` says.
    pub fn stored_dtype(&self) -> Result<DType> {
        let embedding = &self.spec.embedding;
        let tensor = self.tensor(&embedding.weight_name(), &embedding.shape())?;
        Ok(tensor.map_or(self.spec.dtype, |tensor| tensor.dtype))
    }

    /// The host memory that reading a mixture of experts takes, besides what merging takes: the band in which fused
    /// experts are transposed, and the lists of a very large number of tensors.
    pub fn reading_bytes(&self) -> Bytes {
        // The allowance of the process covers the lists of this many tensors.
        const COVERED_TENSORS: usize = 2048;
        const BYTES_PER_TENSOR: usize = 1024;
        let Some(files) = &self.weight_files else { return Bytes::ZERO };
        let band_elements = |name: &str| match files.shape(name).as_deref() {
            Ok(&[_, rows, cols]) => rows.saturating_mul(cols).min(BAND_ELEMENTS),
            _ => 0,
        };
        let fused_experts = files.names().filter(|name| name.contains(".experts.") && !name.ends_with(".weight"));
        // MXFP4 is transposed to take an adapter's delta, and may then be transposed back.
        let bands = if self.quantization.is_some() && !self.merged.is_empty() { 2 } else { 1 };
        let band_bytes = bands * fused_experts.map(band_elements).max().unwrap_or(0) * size_of::<f32>();
        Bytes::from(band_bytes + files.names().len().saturating_sub(COVERED_TENSORS) * BYTES_PER_TENSOR)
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

    fn files(&self) -> Option<&TensorFiles> {
        self.weight_files.as_ref()
    }

    fn is_quantized(&self) -> bool {
        self.quantization.is_some()
    }

    fn expected_kind(&self, name: &str, cols: usize, is_fused: bool) -> Option<Quantization> {
        let quantization = self.quantization.as_ref()?;
        // The config names modules as they were called when it was written.
        let mut names = vec![name.to_owned()];
        names.extend(self.spec.wrapper.and_then(|wrapper| wrapper.older_layout).map(|layout| layout.older_name(name)));
        quantization.expected_kind(&names, cols, is_fused)
    }
}
