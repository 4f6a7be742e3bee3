//! Exports a folder that transformers loads: safetensors shards, configs, the tokenizer and any processor.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use fthost_backend::{DType, chunk_ranges};
use fthost_config::ExportDType;
use fthost_data::Encoder;
use fthost_files::{OutputDir, Staging};
use fthost_model::{
    JsonSettings, MANIFEST, RawTensor, TEXT_CONFIG, TensorHeader, VALUE_HEAD_WEIGHTS, WEIGHT_FILES, WEIGHTS_KEY,
    write_stored_header,
};
use fthost_types::{Bytes, Error, Reason, Result};
use serde_json::{Map, Value, json};

use super::Export;
use super::processor::ProcessorFiles;
use crate::checkpoint::TokenizerFiles;
use crate::manifest::FORMAT_VERSION;
use crate::model_files::TokenSource;

/// The number of a tensor's values that are in memory at a time.
const CHUNK_VALUES: usize = 1 << 18;
const GENERATION_CONFIG: &str = "generation_config.json";
const QUANTIZATION_CONFIG: &str = "quantization_config";

struct ExportedTensor<'a> {
    header: TensorHeader,
    source: Source<'a>,
}

enum Source<'a> {
    /// The model's tensor of this name, dequantized and with the adapters merged in, as `dtype`.
    Merged { name: String, dtype: DType },
    /// A tensor of a multimodal model that is never loaded. It keeps its name, its type and its bytes.
    Copied(RawTensor<'a>),
}

impl ExportedTensor<'_> {
    fn bytes(&self) -> Bytes {
        Bytes::from(self.header.bytes())
    }

    /// The type of the tensor, if it is a matrix of the text model.
    fn matrix_dtype(&self) -> Option<DType> {
        match self.source {
            Source::Merged { dtype, .. } if self.header.shape.len() == 2 => Some(dtype),
            _ => None,
        }
    }
}

fn total_bytes(tensors: &[ExportedTensor]) -> Bytes {
    tensors.iter().map(ExportedTensor::bytes).sum()
}

fn is_weights_file(name: &str) -> bool {
    [".safetensors", ".bin", ".index.json"].iter().any(|ending| name.ends_with(ending))
}

/// Cuts `tensors` into shards of at most `max_bytes`. A tensor that is larger than that gets a shard of its own.
fn split_into_shards<'a>(tensors: &'a [ExportedTensor<'a>], max_bytes: Bytes) -> Vec<&'a [ExportedTensor<'a>]> {
    let mut shards = Vec::new();
    let mut rest = tensors;
    while !rest.is_empty() {
        let mut len = 1;
        let mut bytes = rest[0].bytes();
        while len < rest.len() && bytes + rest[len].bytes() <= max_bytes {
            bytes += rest[len].bytes();
            len += 1;
        }
        let (shard, later) = rest.split_at(len);
        shards.push(shard);
        rest = later;
    }
    shards
}

impl Export<'_> {
    pub(super) fn write_transformers_folder(
        &self,
        output: &OutputDir,
        config: JsonSettings,
        encoder: &Encoder,
    ) -> Result<()> {
        let earlier_weights = output.list(|name| is_weights_file(name).then(|| name.to_owned()))?;
        let tensors = self.tensors()?;
        self.check_replaceable(output, &earlier_weights)?;
        let source = TokenSource { tokenizer: encoder.tokenizer(), encoder: Some(encoder) };
        let tokenizer = TokenizerFiles::new(&self.model_files.origin.tokenizer_folder, source)?;
        let processor = self.processor_files(encoder)?;
        output.check_free_space(total_bytes(&tensors) + tokenizer.size())?;

        let staging = output.stage(None)?;
        let new_weights = self.write_weights(&staging, &tensors)?;
        self.write_generation_config(&staging, &config, encoder)?;
        self.write_model_config(&staging, config, encoder, &tensors)?;
        tokenizer.stage(&staging)?;
        processor.stage(&staging)?;
        self.copy_model_code(&staging)?;
        if let Some(folder) = &self.model_files.value_head_folder {
            let value_head = folder.open(VALUE_HEAD_WEIGHTS)?;
            staging.write(VALUE_HEAD_WEIGHTS, |out| io::copy(&mut &value_head.file, out).map(drop))?;
        }
        let model = &self.settings.model;
        let sources = json!({ "model": model.name_or_path, "adapters": model.merged });
        let manifest = json!({ "format_version": FORMAT_VERSION, "export": sources });
        staging.write(MANIFEST, |out| writeln!(out, "{manifest:#}"))?;
        staging.publish()?;

        // An earlier export may have had other shards, which transformers would find first.
        for name in earlier_weights {
            if name.starts_with("model") && !new_weights.contains(&name) {
                output.remove_file(&name);
            }
        }
        if self.model_files.value_head_folder.is_none() {
            output.remove_file(VALUE_HEAD_WEIGHTS);
        }
        tokenizer.remove_others(output);
        processor.remove_others(output);
        Ok(())
    }

    fn processor_files(&self, encoder: &Encoder) -> Result<ProcessorFiles> {
        if !self.model_files.base.spec.is_multimodal() {
            return Ok(ProcessorFiles::default());
        }
        ProcessorFiles::read(&self.model_files.folder, encoder, self.outbox)
    }

    /// Refuses to write over the export's own inputs, or over weights that fthost did not export.
    fn check_replaceable(&self, output: &OutputDir, earlier_weights: &[String]) -> Result<()> {
        let model = &self.settings.model;
        let mut inputs = model.merged.iter().map(AsRef::as_ref).chain([Path::new(&model.name_or_path)]);
        let manifest = output.folder.open(MANIFEST).and_then(|file| file.json::<Value>(Reason::BadFile));
        let is_earlier_export = manifest.is_ok_and(|manifest| manifest["export"].is_object());
        let complaint = if inputs.any(|path| output.is_at(self.files, path)) {
            "is where the model or an adapter is read from; choose another export_dir"
        } else if !earlier_weights.is_empty() && !is_earlier_export && !self.settings.output.overwrite {
            "holds weights that fthost did not export; choose another export_dir, or set `overwrite_output_dir: true`"
        } else {
            return Ok(());
        };
        Err(Error::invalid(Reason::OutputExists, format!("{}: {complaint}", output.folder)))
    }

    fn tensors(&self) -> Result<Vec<ExportedTensor<'_>>> {
        let base = &self.model_files.base;
        let merged = |exported_name: String, name: String, shape: Vec<usize>| -> Result<_> {
            let dtype = match self.settings.export.dtype {
                Some(ExportDType::Bf16) => DType::Bf16,
                Some(ExportDType::F16) => DType::F16,
                Some(_) => DType::F32,
                None => base.tensor(&name, &shape)?.map_or(DType::F32, |tensor| base.kept_as(&tensor)),
            };
            let header = TensorHeader::of_floats(exported_name, shape, dtype);
            Ok(ExportedTensor { header, source: Source::Merged { name, dtype } })
        };
        let mut tensors = Vec::new();
        for (name, shape) in base.contents()? {
            tensors.push(merged(base.exported_name(&name), name, shape)?);
        }
        // The export has no `quantization_config`, so a quantized tower is dequantized too.
        for (name, shape) in base.skipped_quantized_tensors()? {
            tensors.push(merged(name.clone(), name, shape)?);
        }
        for tensor in base.skipped_tensors()? {
            let header =
                TensorHeader { name: tensor.name.to_owned(), shape: tensor.shape.to_vec(), dtype: tensor.dtype() };
            tensors.push(ExportedTensor { header, source: Source::Copied(tensor) });
        }
        Ok(tensors)
    }

    /// Writes the shards, and their index if there are several. Returns the names of the files.
    fn write_weights(&self, staging: &Staging, tensors: &[ExportedTensor]) -> Result<Vec<String>> {
        let [single_file, index_file] = WEIGHT_FILES[0];
        let shards = split_into_shards(tensors, self.settings.export.shard);
        if let [shard] = shards[..] {
            staging.write(single_file, |out| self.write_shard(shard, out))?;
            return Ok(vec![single_file.to_owned()]);
        }

        let mut files = vec![index_file.to_owned()];
        let mut weight_map = BTreeMap::new();
        for (number, shard) in (1..).zip(&shards) {
            let file = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
            staging.write(&file, |out| self.write_shard(shard, out))?;
            weight_map.extend(shard.iter().map(|tensor| (&tensor.header.name, file.clone())));
            files.push(file);
        }
        let index = json!({ "metadata": { "total_size": total_bytes(tensors) }, "weight_map": weight_map });
        staging.write(index_file, |out| writeln!(out, "{index:#}"))?;
        Ok(files)
    }

    fn write_shard(&self, shard: &[ExportedTensor], out: &mut dyn Write) -> io::Result<()> {
        // With the widest types first, each tensor starts at a multiple of its element's size.
        let mut tensors: Vec<_> = shard.iter().collect();
        tensors.sort_by_key(|tensor| Reverse(tensor.header.dtype.bitsize()));
        write_stored_header(tensors.iter().map(|tensor| &tensor.header), out)?;
        for ExportedTensor { header, source } in tensors {
            match source {
                Source::Merged { name, dtype } => self.write_merged(name, &header.shape, *dtype, out)?,
                Source::Copied(tensor) => tensor.copy_to(out)?,
            }
        }
        Ok(())
    }

    fn write_merged(&self, name: &str, shape: &[usize], dtype: DType, out: &mut dyn Write) -> io::Result<()> {
        let merged = self.model_files.base.tensor(name, shape).map_err(io::Error::other)?;
        let merged = merged.ok_or(io::ErrorKind::NotFound)?;
        for range in chunk_ranges(0..merged.elements, CHUNK_VALUES) {
            let bytes = merged.bytes(range, dtype);
            out.write_all(&bytes.map_err(|cause| io::Error::new(cause.kind(), merged.read_error(&cause)))?)?;
        }
        Ok(())
    }

    /// The template's stop tokens go before the model's own, so that generation stops where training taught it to.
    fn write_generation_config(&self, staging: &Staging, config: &JsonSettings, encoder: &Encoder) -> Result<()> {
        let mut generation = match self.model_files.folder.open_if_present(GENERATION_CONFIG)? {
            Some(file) => JsonSettings::read(&file)?,
            None => JsonSettings::new(Default::default()),
        };
        let vocab_size = self.model_files.base.spec.vocab_size();
        let template_stops = encoder.stop_ids().into_iter().filter(|id| (*id as usize) < vocab_size);
        let mut stops: Vec<Value> = template_stops.map(Value::from).collect();
        // As in transformers, a multimodal model's `text_config` counts only if the wrapper names no EOS.
        let of_text_config = || config.values.get(TEXT_CONFIG)?.get("eos_token_id");
        let of_config = config.values.get("eos_token_id").filter(|id| !id.is_null()).or_else(of_text_config);
        for own in [generation.values.get("eos_token_id"), of_config].into_iter().flatten() {
            // The key holds one id or a list of them.
            for id in own.as_array().map_or(std::slice::from_ref(own), Vec::as_slice) {
                if !id.is_null() && !stops.contains(id) {
                    stops.push(id.clone());
                }
            }
        }
        generation.values.remove("_from_model_config");
        generation.values.insert("eos_token_id".to_owned(), stops.into());
        staging.write(GENERATION_CONFIG, |out| out.write_all(generation.text().as_bytes()))
    }

    fn write_model_config(
        &self,
        staging: &Staging,
        mut config: JsonSettings,
        encoder: &Encoder,
        tensors: &[ExportedTensor],
    ) -> Result<()> {
        config.values.remove(WEIGHTS_KEY);
        config.values.remove(QUANTIZATION_CONFIG);
        let base = &self.model_files.base;
        base.spec.write_rope_extension(&mut config.values);
        base.write_vocab_size(&mut config.values);
        let mut changes = Map::new();
        if let Some(eos) = encoder.eos_override() {
            changes.insert("eos_token_id".to_owned(), eos.into());
        }
        // Releases of transformers differ in where a multimodal model's tie is read, so the export leaves no doubt.
        if base.is_untied() || base.spec.is_multimodal() {
            for key in ["tie_word_embeddings", base.spec.tie_key()] {
                changes.insert(key.to_owned(), base.shares_embeddings().into());
            }
        }
        // The config names the widest type of any matrix, so that loading loses no precision.
        let dtype = match tensors.iter().filter_map(ExportedTensor::matrix_dtype).max_by_key(|dtype| dtype.size()) {
            Some(DType::Bf16) => "bfloat16",
            Some(DType::F16) => "float16",
            _ => "float32",
        };
        for key in ["dtype", "torch_dtype"] {
            changes.insert(key.to_owned(), dtype.into());
        }
        if base.spec.is_multimodal()
            && let Some(Value::Object(text_config)) = config.values.get_mut(TEXT_CONFIG)
        {
            text_config.remove(QUANTIZATION_CONFIG);
            text_config.extend(changes.clone());
        }
        config.values.extend(changes);
        staging.write("config.json", |out| out.write_all(config.text().as_bytes()))
    }

    /// A model such as ChatGLM3 is loaded by Python files of its own.
    fn copy_model_code(&self, staging: &Staging) -> Result<()> {
        let folder = &self.model_files.folder;
        for name in folder.list()?.into_iter().filter(|name| name.ends_with(".py")) {
            let input = folder.open(&name)?;
            staging.write(&name, |out| io::copy(&mut &input.file, out).map(drop))?;
        }
        Ok(())
    }
}
