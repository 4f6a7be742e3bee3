//! The checkpoint writer. Tensors stream out of the arena, so saving adds nothing to the peak memory.

use std::io::Write;

use fthost_config::Settings;
use fthost_data::Encoder;
use fthost_engine::Engine;
use fthost_files::{OutputDir, Staging};
use fthost_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, LoraLayout, MANIFEST, VALUE_HEAD_WEIGHTS};
use fthost_types::{Bytes, PlanReport, Result};
use serde_json::{Value, json};

use super::tokenizer_files::TokenizerFiles;
use crate::manifest::{FORMAT_VERSION, Record, TRAINED_WITH, TrainedWith};
use crate::model_files::{ModelFiles, TokenSource};

/// This file holds AdamW's two moments, under the names of the adapter's tensors.
pub const OPTIMIZER_FILE: &str = "optimizer.safetensors";

/// Holds the parts of a checkpoint that do not change during training.
pub struct CheckpointWriter<'a> {
    plan: &'a PlanReport,
    adapter_config: Value,
    trained_with: TrainedWith,
    tokenizer: TokenizerFiles,
}

impl<'a> CheckpointWriter<'a> {
    /// A trainer that only works with token ids may have no encoder in its `source`.
    pub fn new(
        settings: &Settings,
        plan: &'a PlanReport,
        model_files: &ModelFiles,
        lora: &LoraLayout,
        source: TokenSource,
    ) -> Result<Self> {
        let model = &settings.model;
        let data = source.encoder.map_or(&settings.data, Encoder::settings);
        let vocabulary = &model_files.origin.vocabulary;
        Ok(Self {
            plan,
            adapter_config: lora.peft_config(&model.name_or_path, model.revision.as_deref()),
            trained_with: TrainedWith::new(&model_files.base, model, data)?
                .with_vocabulary(&vocabulary.new_tokens, &vocabulary.growth),
            tokenizer: TokenizerFiles::new(&model_files.origin.tokenizer_folder, source)?,
        })
    }

    /// The disk space that one save takes, leaving out a few small files.
    pub fn size(&self, with_optimizer: bool) -> Bytes {
        // Each parameter is one f32, and its two moments are two more.
        let bytes_per_parameter = if with_optimizer { 12 } else { 4 };
        self.tokenizer.size() + Bytes(bytes_per_parameter * self.plan.trainable_parameters)
    }

    /// Writes a checkpoint into `subfolder` of `output`, or else into `output` itself. `write_more` stages the caller's
    /// own files beside it. All the files replace the earlier ones together, or not at all.
    pub fn write_checkpoint<T>(
        &self,
        output: &OutputDir,
        subfolder: Option<&str>,
        engine: &mut Engine,
        record: &Record,
        write_more: impl FnOnce(&Staging) -> Result<T>,
    ) -> Result<T> {
        let staging = output.stage(subfolder)?;
        self.stage(&staging, engine, record)?;
        let result = write_more(&staging)?;
        staging.publish()?;
        // A subfolder is replaced whole, but `output` itself may still hold files of an earlier result.
        if subfolder.is_none() {
            self.tokenizer.remove_others(output);
            if !engine.has_value_head() {
                output.remove_file(VALUE_HEAD_WEIGHTS);
            }
        }
        Ok(result)
    }

    /// Stages the adapter, the tokenizer and the manifest, and the optimizer's state if `record` says that there is one.
    fn stage(&self, staging: &Staging, engine: &mut Engine, record: &Record) -> Result<()> {
        let mut manifest = json!(record);
        manifest["format_version"] = FORMAT_VERSION.into();
        manifest["fthost_version"] = env!("CARGO_PKG_VERSION").into();
        manifest["plan"] = json!(self.plan);
        manifest[TRAINED_WITH] = json!(self.trained_with);

        staging.write(ADAPTER_WEIGHTS, |out| engine.save_params(out))?;
        if engine.has_value_head() {
            staging.write(VALUE_HEAD_WEIGHTS, |out| engine.save_value_head(out))?;
        }
        staging.write(ADAPTER_CONFIG, |out| writeln!(out, "{:#}", self.adapter_config))?;
        staging.write(MANIFEST, |out| writeln!(out, "{manifest:#}"))?;
        self.tokenizer.stage(staging)?;
        if record.optimizer_steps().is_some() {
            staging.write(OPTIMIZER_FILE, |out| engine.save_optimizer(out))?;
        }
        Ok(())
    }
}
