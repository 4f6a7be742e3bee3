//! Adapters on disk, in PEFT's format.

use std::collections::BTreeMap;

use fthost_files::{Folder, InputFile};
use fthost_types::Result;

use super::config::PeftConfig;
use super::experts::{parameters_of, refuse_single_expert};
use super::experts_delta::FactorCache;
use super::spec::LoraSpec;
use super::targets::Targets;
use crate::tensor_files::TensorFiles;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// The file in which fthost records how an adapter was trained. PEFT ignores it.
pub const MANIFEST: &str = "fthost.json";
/// The names of an adapter's weights in each format that is read, the preferred one first.
pub const ADAPTER_FILES: [&str; 2] = [ADAPTER_WEIGHTS, "adapter_model.bin"];

/// What PEFT puts before a module's name in the names of an adapter's tensors.
pub(super) const PEFT_PREFIX: &str = "base_model.model.";
/// What PEFT puts after a module's name in the name of DoRA's magnitudes.
const MAGNITUDE_SUFFIX: &str = ".lora_magnitude_vector";

/// PEFT's name for the A matrix of a module.
pub(crate) fn lora_a_name(module: &str) -> String {
    format!("{PEFT_PREFIX}{module}.lora_A.weight")
}

/// PEFT's name for the B matrix of a module.
pub(crate) fn lora_b_name(module: &str) -> String {
    format!("{PEFT_PREFIX}{module}.lora_B.weight")
}

/// PEFT's name for DoRA's magnitudes of a module.
pub(crate) fn magnitude_name(module: &str) -> String {
    format!("{PEFT_PREFIX}{module}{MAGNITUDE_SUFFIX}")
}

/// PEFT also loads magnitudes under their name in its own modules, which ends in `.weight`. This drops that ending.
fn rename_magnitudes(tensors: &mut TensorFiles) {
    let shortened = |name: &str| {
        let short = name.strip_suffix(".weight").filter(|short| short.ends_with(MAGNITUDE_SUFFIX))?;
        Some((name.to_owned(), short.to_owned()))
    };
    let renamings: Vec<_> = tensors.names().filter_map(shortened).collect();
    for (stored, short) in renamings {
        tensors.rename(&stored, &short);
    }
}

/// The module whose A matrix has this name.
fn module_of(tensor: &str) -> Option<&str> {
    tensor.strip_prefix(PEFT_PREFIX)?.strip_suffix(".lora_A.weight")
}

/// An adapter on disk, to merge or to train further.
pub struct SavedAdapter {
    pub spec: LoraSpec,
    /// Whether PEFT would train only its A matrices, as for MiCA.
    pub freezes_b: bool,
    pub tensors: TensorFiles,
    pub(super) factor_cache: FactorCache,
}

impl SavedAdapter {
    pub fn open(folder: &Folder) -> Result<Self> {
        Self::read(folder, Ok)
    }

    /// Opens an adapter that will be read again later, and so must not change if its files do.
    pub fn snapshot(folder: &Folder) -> Result<Self> {
        Self::read(folder, InputFile::snapshot)
    }

    fn read(folder: &Folder, prepare: fn(InputFile) -> Result<InputFile>) -> Result<Self> {
        let config = folder.open(ADAPTER_CONFIG)?;
        let [safetensors, pytorch] = ADAPTER_FILES;
        let weights = match folder.open(safetensors) {
            Err(absent) if absent.is_not_found() => folder.open_if_present(pytorch)?.ok_or(absent)?,
            opened => opened?,
        };
        let mut tensors = TensorFiles::of_file(prepare(weights)?)?;
        rename_magnitudes(&mut tensors);
        let mut adapted = Vec::new();
        let mut a_columns = BTreeMap::new();
        for module in tensors.names().filter_map(module_of) {
            refuse_single_expert(module).map_err(|error| error.at(&tensors.name))?;
            let parameters = parameters_of(module);
            if parameters.is_empty() {
                adapted.push(module.to_owned());
            } else if let [_, columns] = tensors.shape(&lora_a_name(module))?[..] {
                adapted.extend(parameters);
                a_columns.insert(module.to_owned(), columns);
            }
        }
        let adapted: Vec<_> = adapted.iter().map(String::as_str).collect();
        let PeftConfig { mut spec, freezes_b } = PeftConfig::read(&config, &adapted)?;
        if let Targets::Saved(targets) = &mut spec.targets {
            targets.target_parameters.a_columns = a_columns;
        }
        let mut adapter = Self { spec, freezes_b, tensors, factor_cache: FactorCache::default() };
        adapter.list_tied_head();
        Ok(adapter)
    }
}
