//! The `quantization_config` of a checkpoint whose weights are stored quantized.
//!
//! The weight files have the last word on which tensors are quantized. The list of modules here serves a plan that is
//! made without them.

use std::collections::HashSet;
use std::fmt;

use fthost_backend::{Quantization, Rounding};
use fthost_types::{Error, Result};
use regex::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use crate::error::bad_model;
use crate::json_settings::JsonSettings;

/// The key of `config.json`.
pub(crate) const KEY: &str = "quantization_config";
/// What to do about a kind of quantization that is not read.
pub(crate) const UNSUPPORTED_REMEDY: &str =
    "name the 16-bit model as model_name_or_path, and set `quantization_bit: 4` or `quantization_bit: 8`";

/// The most skipped modules that are read as regular expressions, and the most memory for each. Any other is read as a
/// plain name, so a plan without weight files may take a module for quantized that is not.
const MAX_REGEXES: usize = 64;
const MAX_REGEX_BYTES: usize = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    /// bitsandbytes' NF4, with or without double quantization.
    Bitsandbytes {
        is_double: bool,
    },
    /// E4M3, with a scale for each `block` of rows and columns, or else for each matrix.
    Fp8 {
        block: Option<[usize; 2]>,
    },
    Mxfp4,
}

/// How a checkpoint's weights are quantized. It is displayed as the name of the format.
#[derive(Clone, Debug)]
pub struct StoredQuantization {
    pub(crate) format: Format,
    /// The modules that were left unquantized.
    skipped: Modules,
}

/// The modules that a config names, by whole parts of their names or by patterns.
#[derive(Clone, Debug, Default)]
struct Modules {
    /// Each is a run of whole parts of a module's name, such as `layers.1.mlp`.
    parts: HashSet<String>,
    /// Each matches the start of a module's name.
    starts: Vec<Regex>,
}

impl Modules {
    fn add(&mut self, text: &str) {
        let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "._".contains(letter));
        if !is_plain
            && self.starts.len() < MAX_REGEXES
            && let Ok(start) = RegexBuilder::new(&format!("^(?:{text})")).size_limit(MAX_REGEX_BYTES).build()
        {
            self.starts.push(start);
        } else {
            self.parts.insert(text.trim_matches('.').to_owned());
        }
    }

    /// A mixture has thousands of tensors and may name hundreds of modules, so each run of parts is looked up.
    fn contain(&self, tensor: &str) -> bool {
        let dots: Vec<_> = tensor.match_indices('.').map(|(at, _)| at).collect();
        let starts_a_named_run = |start: usize| {
            let mut ends = dots.iter().copied().chain([tensor.len()]).filter(|end| *end > start);
            ends.any(|end| self.parts.contains(&tensor[start..end]))
        };
        starts_a_named_run(0)
            || dots.iter().any(|dot| starts_a_named_run(dot + 1))
            || self.starts.iter().any(|start| start.is_match(tensor))
    }
}

/// Returns how the backend holds a matrix of FP8 that has `cols` columns, `block_cols` of which share a stored scale.
/// The backend's blocks are the widest power of two that never straddles two stored blocks.
pub(crate) fn fp8_kind(block_cols: usize, cols: usize, rounding: Rounding) -> Quantization {
    const WIDEST_LOG2: u32 = 31;
    let block_log2 = if block_cols >= cols { WIDEST_LOG2 } else { block_cols.trailing_zeros().min(WIDEST_LOG2) };
    Quantization::Fp8 { block_log2: block_log2 as u8, rounding }
}

fn unsupported(found: &str) -> Error {
    Error::unsupported(format!(
        "{found} is not supported; of quantized checkpoints, only bitsandbytes' NF4, FP8 and MXFP4 are read. To train \
         this model, {UNSUPPORTED_REMEDY}"
    ))
}

fn read_bitsandbytes(settings: &JsonSettings) -> Result<Format> {
    if !settings.flag("load_in_4bit", false)? {
        let is_8_bit = settings.flag("load_in_8bit", false)?;
        return Err(unsupported(if is_8_bit { "load_in_8bit: true" } else { "bitsandbytes without load_in_4bit" }));
    }
    let quant_type = settings.get("bnb_4bit_quant_type")?.unwrap_or_else(|| "fp4".to_owned());
    if quant_type != "nf4" {
        return Err(unsupported(&format!("bnb_4bit_quant_type: {quant_type:?}")));
    }
    Ok(Format::Bitsandbytes { is_double: settings.flag("bnb_4bit_use_double_quant", false)? })
}

fn read_fp8(settings: &JsonSettings) -> Result<Format> {
    const BLOCK: &str = "weight_block_size";
    if let Some(found) = settings.get::<String>("fmt")?.filter(|found| found != "e4m3") {
        return Err(unsupported(&format!("fmt: {found:?}")));
    }
    // transformers tells an absent key from a null one.
    let block: Option<[usize; 2]> =
        if settings.values.contains_key(BLOCK) { settings.get(BLOCK)? } else { Some([128, 128]) };
    match block {
        Some(block) if block.contains(&0) => Err(bad_model(format!("{BLOCK}: found {block:?}; expected sizes from 1"))),
        block => Ok(Format::Fp8 { block }),
    }
}

impl StoredQuantization {
    /// Reads `quantization_config` if `config` has one, and refuses the kinds of quantization that are not read.
    pub(crate) fn read(config: &JsonSettings) -> Result<Option<Self>> {
        let Some(values) = config.get::<Map<String, Value>>(KEY)? else { return Ok(None) };
        Self::from_settings(&JsonSettings::new(values)).map(Some).map_err(|error| error.at(KEY))
    }

    fn from_settings(settings: &JsonSettings) -> Result<Self> {
        // The first configs of bitsandbytes name no method.
        let has_bitsandbytes_keys = settings.flag("load_in_4bit", false)? || settings.flag("load_in_8bit", false)?;
        let method = match settings.get::<String>("quant_method")? {
            _ if has_bitsandbytes_keys => "bitsandbytes".to_owned(),
            Some(method) => method,
            None => return Err(unsupported("a quantization without quant_method")),
        };
        let (format, skipped_keys): (_, &[&str]) = match method.as_str() {
            "bitsandbytes" => (read_bitsandbytes(settings)?, &["llm_int8_skip_modules"]),
            "fp8" => (read_fp8(settings)?, &["modules_to_not_convert", "ignored_layers"]),
            "mxfp4" => (Format::Mxfp4, &["modules_to_not_convert"]),
            other => return Err(unsupported(&format!("quant_method: {other:?}"))),
        };
        let mut skipped = Modules::default();
        for key in skipped_keys {
            let patterns: Vec<String> = settings.get(key)?.unwrap_or_default();
            patterns.iter().for_each(|pattern| skipped.add(pattern));
        }
        Ok(Self { format, skipped })
    }

    /// The number of bits in the code of a quantized value.
    pub fn bits(&self) -> u8 {
        if let Format::Fp8 { .. } = self.format { 8 } else { 4 }
    }

    /// Whether the scales are quantized too, if the format is one that `double_quantization` is about.
    pub fn is_double(&self) -> Option<bool> {
        if let Format::Bitsandbytes { is_double } = self.format { Some(is_double) } else { None }
    }

    /// Whether only the routed experts are quantized.
    pub fn covers_only_experts(&self) -> bool {
        self.format == Format::Mxfp4
    }

    /// Returns how the files are expected to hold a layer's matrix of `cols` inputs. `names` are the spellings of the
    /// tensor's name, and `is_fused` says whether it holds all of a layer's experts.
    pub(crate) fn expected_kind(&self, names: &[String], cols: usize, is_fused: bool) -> Option<Quantization> {
        // The rounding changes no size.
        let rounding = Rounding::Bf16;
        match self.format {
            _ if names.iter().any(|name| self.skipped.contain(name)) => None,
            // bitsandbytes quantizes linear modules, which fused experts are not.
            Format::Bitsandbytes { is_double } => {
                (!is_fused).then_some(Quantization::StoredNf4 { is_double, rounding })
            }
            Format::Fp8 { block } => Some(fp8_kind(block.map_or(cols, |[_, block_cols]| block_cols), cols, rounding)),
            Format::Mxfp4 => is_fused.then_some(Quantization::Mxfp4),
        }
    }
}

impl fmt::Display for StoredQuantization {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self.format {
            Format::Bitsandbytes { is_double: true } => "NF4 with double quantization",
            Format::Bitsandbytes { is_double: false } => "NF4 without double quantization",
            Format::Fp8 { .. } => "FP8",
            Format::Mxfp4 => "MXFP4",
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(settings: Value) -> Result<StoredQuantization> {
        StoredQuantization::read(&JsonSettings::new(Map::from_iter([(KEY.to_owned(), settings)]))).map(Option::unwrap)
    }

    #[test]
    fn other_kinds_are_refused_by_name_with_the_remedy() {
        for (settings, name) in [
            (json!({ "quant_method": "gptq", "bits": 4 }), "\"gptq\""),
            (json!({ "quant_method": "awq" }), "\"awq\""),
            (json!({ "quant_method": "compressed-tensors" }), "\"compressed-tensors\""),
            (json!({ "quant_method": "bitsandbytes", "load_in_8bit": true }), "load_in_8bit"),
            (json!({ "load_in_4bit": true }), "bnb_4bit_quant_type: \"fp4\""),
            (json!({ "quant_method": "fp8", "fmt": "e5m2" }), "\"e5m2\""),
            (json!({ "bits": 4, "group_size": 64 }), "without quant_method"),
        ] {
            let message = read(settings).unwrap_err().message;
            assert!(
                [KEY, name, "16-bit model", "quantization_bit"].iter().all(|part| message.contains(part)),
                "{message}"
            );
        }
    }

    #[test]
    fn an_absent_block_size_is_128_and_a_null_one_is_the_whole_matrix() {
        let format = |settings| read(settings).unwrap().format;
        assert_eq!(format(json!({ "quant_method": "fp8" })), Format::Fp8 { block: Some([128, 128]) });
        assert_eq!(format(json!({ "quant_method": "fp8", "weight_block_size": null })), Format::Fp8 { block: None });
        assert!(read(json!({ "quant_method": "fp8", "weight_block_size": [0, 128] })).is_err());
    }

    #[test]
    fn a_config_cannot_fill_memory_with_regular_expressions() {
        let regexes = |texts: &[String]| {
            let mut modules = Modules::default();
            texts.iter().for_each(|text| modules.add(text));
            modules.starts.len()
        };
        assert_eq!(regexes(&[r"\w{100}".to_owned()]), 0);
        assert_eq!(regexes(&[r"model\.layers\.\d+\.mlp\.gate".to_owned()]), 1);
        assert_eq!(regexes(&vec!["model.layers.*.router".to_owned(); 1000]), MAX_REGEXES);
    }

    #[test]
    fn a_skipped_module_is_named_by_whole_parts_or_by_a_pattern() {
        let skipped = ["model.layers.1", "mlp.gate", "o_proj", "model.layers.*.router"];
        let stored = read(json!({ "quant_method": "fp8", "modules_to_not_convert": skipped })).unwrap();
        let is_packed = |module| stored.expected_kind(&[format!("model.layers.{module}.weight")], 256, false).is_some();
        assert_eq!(["1.mlp.up_proj", "2.mlp.gate", "2.self_attn.o_proj", "2.mlp.router"].map(is_packed), [false; 4]);
        assert_eq!(["10.mlp.up_proj", "2.mlp.gate_proj"].map(is_packed), [true; 2]);
    }
}
