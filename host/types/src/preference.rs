//! The settings of DPO and its variants, which a config or a guest's call gives.

use serde::{Deserialize, Serialize};

/// The loss of a preference pair (`pref_loss`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PreferenceLoss {
    Sigmoid,
    Hinge,
    Ipo,
    Orpo,
    Simpo,
}

impl PreferenceLoss {
    pub const ALL: [Self; 5] = [Self::Sigmoid, Self::Hinge, Self::Ipo, Self::Orpo, Self::Simpo];

    /// The value of the key `pref_loss`. Checkpoints store it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sigmoid => "sigmoid",
            Self::Hinge => "hinge",
            Self::Ipo => "ipo",
            Self::Orpo => "orpo",
            Self::Simpo => "simpo",
        }
    }

    /// Whether the loss compares the policy with a reference model.
    pub fn uses_reference(self) -> bool {
        !matches!(self, Self::Orpo | Self::Simpo)
    }

    /// Whether a reply counts with its mean log-probability per token, in place of the sum.
    pub fn averages_tokens(self) -> bool {
        matches!(self, Self::Ipo | Self::Orpo | Self::Simpo)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DpoConfig {
    pub loss: PreferenceLoss,
    /// The scale of the rewards (`pref_beta`). In ORPO it is the weight of the odds ratio.
    pub beta: f64,
    /// The probability that a pair's sides are swapped (`dpo_label_smoothing`). Only the sigmoid loss reads it.
    pub label_smoothing: f64,
    /// The weight of the chosen reply's mean cross-entropy, which is added to the loss (`pref_ftx`).
    pub sft_weight: f64,
    /// The margin that SimPO wants between the two rewards (`simpo_gamma`).
    pub simpo_gamma: f64,
}

impl Default for DpoConfig {
    /// These are LLaMA-Factory's defaults.
    fn default() -> Self {
        Self { loss: PreferenceLoss::Sigmoid, beta: 0.1, label_smoothing: 0.0, sft_weight: 0.0, simpo_gamma: 0.5 }
    }
}
