//! The settings of a LoRA adapter.

use std::collections::BTreeMap;

use super::targets::Targets;
use super::trained_modules::TrainedModulesSpec;

#[derive(Clone, Debug)]
pub struct LoraSpec {
    pub rank: usize,
    pub alpha: f64,
    /// The modules that have another rank than `rank`, by their full names.
    pub rank_pattern: BTreeMap<String, usize>,
    /// The modules that have another alpha than `alpha`, by their full names.
    pub alpha_pattern: BTreeMap<String, f64>,
    pub dropout: f64,
    /// Whether the adapter is rsLoRA, which PEFT calls `use_rslora`.
    pub rank_stabilized: bool,
    /// Whether each output has a trained magnitude too, which PEFT calls `use_dora`.
    pub is_dora: bool,
    pub targets: Targets,
    /// What the adapter trains besides LoRA.
    pub trained_modules: TrainedModulesSpec,
}

impl LoraSpec {
    pub(crate) fn rank_of(&self, module: &str) -> usize {
        self.rank_pattern.get(module).copied().unwrap_or(self.rank)
    }

    /// The scale is alpha / rank, or alpha / √rank for rsLoRA.
    pub(crate) fn scale_of(&self, module: &str) -> f32 {
        let alpha = self.alpha_pattern.get(module).copied().unwrap_or(self.alpha);
        let rank = self.rank_of(module) as f64;
        let divisor = if self.rank_stabilized { rank.sqrt() } else { rank };
        (alpha / divisor) as f32
    }
}
