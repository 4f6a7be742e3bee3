//! The files that a result and a checkpoint have in common, and the figures of a finished run.

use std::io::Write;

use fthost_backend::Device;
use fthost_config::{Settings, Stage};
use fthost_data::Encoder;
use fthost_files::{OutputDir, Staging};
use fthost_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter};
use fthost_protocol::EvalEntry;
use fthost_types::{Bytes, PlanReport, Reason, Result};
use serde_json::{Value, json};

use super::journal::PLOTS;
use super::manifest::{FORMAT_VERSION, MANIFEST, Saved};
use super::tokenizer::TokenizerFiles;
use super::trained_with::{TRAINED_WITH, TrainedWith};
use crate::ModelFiles;

const TRAIN_RESULTS: &str = "train_results.json";
const EVAL_RESULTS: &str = "eval_results.json";

pub struct Results<'a> {
    settings: &'a Settings,
    plan: &'a PlanReport,
    trained_with: TrainedWith,
    pub tokenizer: TokenizerFiles,
}

impl<'a> Results<'a> {
    pub fn new(
        settings: &'a Settings,
        plan: &'a PlanReport,
        blueprint: &ModelFiles,
        encoder: Option<&Encoder>,
    ) -> Result<Self> {
        let trained_with =
            TrainedWith::new(&blueprint.model, &settings.model, encoder.map_or(&settings.data, Encoder::settings));
        Ok(Self {
            settings,
            plan,
            trained_with,
            tokenizer: TokenizerFiles::new(&blueprint.origin.tokenizer_folder, encoder)?,
        })
    }

    /// The room that one save takes, to within the few small files.
    pub fn size(&self, with_optimizer: bool) -> Bytes {
        self.tokenizer.size() + Bytes(if with_optimizer { 12 } else { 4 } * self.plan.trainable_parameters)
    }

    /// The adapter, the tokenizer and the manifest.
    pub fn stage(&self, staging: &Staging, device: &mut Device, adapter: &Adapter, saved: &Saved) -> Result<()> {
        let model = &self.settings.model;
        let config = adapter.peft_config(&model.name_or_path, model.revision.as_deref());
        let mut manifest = json!(saved);
        manifest["format_version"] = FORMAT_VERSION.into();
        manifest["fthost_version"] = env!("CARGO_PKG_VERSION").into();
        manifest["plan"] = json!(self.plan);
        manifest[TRAINED_WITH] = json!(self.trained_with);
        staging.write(ADAPTER_WEIGHTS, |out| adapter.write_weights(device, out))?;
        staging.write(ADAPTER_CONFIG, |out| writeln!(out, "{config:#}"))?;
        staging.write(MANIFEST, |out| writeln!(out, "{manifest:#}"))?;
        self.tokenizer.stage(staging)
    }

    /// Removes those of an earlier result's files that this one, with its `plots`, has not replaced.
    pub fn remove_stale(&self, output: &OutputDir, plots: &[&str], evaluated: bool) {
        self.tokenizer.remove_others(output);
        let stale = PLOTS.into_iter().filter(|name| !plots.contains(name)).chain((!evaluated).then_some(EVAL_RESULTS));
        stale.for_each(|name| output.discard(name));
    }
}

/// Stages `train_results.json`, `eval_results.json`, and `all_results.json`, which holds both.
pub fn stage_figures(
    staging: &Staging,
    stage: Stage,
    trained: Option<&Value>,
    evaluated: Option<EvalEntry>,
) -> Result<()> {
    let evaluated = evaluated.map(|entry| {
        let mut figures = json!(entry);
        figures.as_object_mut().map(|figures| figures.remove("step"));
        if stage == Stage::Pt {
            figures["eval_perplexity"] = entry.eval_loss.exp().into();
        }
        figures
    });
    let both = evaluated.iter().chain(trained).filter_map(Value::as_object).flat_map(Clone::clone).collect();
    let files = [
        (TRAIN_RESULTS, trained),
        (EVAL_RESULTS, evaluated.as_ref()),
        ("all_results.json", Some(&Value::Object(both))),
    ];
    files.into_iter().try_for_each(|(name, figures)| {
        figures.map_or(Ok(()), |figures| staging.write(name, |out| writeln!(out, "{figures:#}")))
    })
}

/// The figures of the training whose result is in `output`, if there is one.
pub fn earlier_figures(output: &OutputDir) -> Option<Value> {
    output.folder.open(TRAIN_RESULTS).and_then(|file| file.json(Reason::BadFile)).ok()
}
