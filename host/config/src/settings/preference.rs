//! The keys of the stages that train on preferences: `dpo`, `kto` and `rm`.

use fthost_types::{DpoConfig, PreferenceLoss, Result};

use super::data::Stage;
use crate::fields::Fields;

#[derive(Clone, Debug, PartialEq)]
pub struct PreferenceSettings {
    pub dpo: DpoConfig,
    pub kto_chosen_weight: f64,
    pub kto_rejected_weight: f64,
}

impl PreferenceSettings {
    pub(super) fn read(fields: &mut Fields, _stage: Stage, _notices: &mut Vec<String>) -> Result<Self> {
        let default = DpoConfig::default();
        let losses = PreferenceLoss::ALL.map(|loss| (loss.name(), loss));
        let dpo = DpoConfig {
            loss: fields.choice("pref_loss", &losses)?.unwrap_or(default.loss),
            beta: fields.positive("pref_beta")?.unwrap_or(default.beta),
            label_smoothing: fields.fraction("dpo_label_smoothing")?.unwrap_or(default.label_smoothing),
            sft_weight: fields.non_negative("pref_ftx")?.unwrap_or(default.sft_weight),
            simpo_gamma: fields.non_negative("simpo_gamma")?.unwrap_or(default.simpo_gamma),
        };
        fields.non_negative("pref_bco_weight")?;
        fields.non_negative("ld_alpha")?;
        fields.name("ref_model")?;
        fields.names("ref_model_adapters")?;
        fields.text("ref_model_quantization_bit")?;
        Ok(Self {
            dpo,
            kto_chosen_weight: fields.non_negative("kto_chosen_weight")?.unwrap_or(1.0),
            kto_rejected_weight: fields.non_negative("kto_rejected_weight")?.unwrap_or(1.0),
        })
    }
}
