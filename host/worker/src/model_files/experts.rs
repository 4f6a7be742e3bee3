//! What the user is told about the keys that concern mixtures of experts.

use fthost_config::Settings;
use fthost_model::LoraLayout;
use fthost_types::{Error, Result};

/// Refuses to train a mixture of experts under a config that asks for a load-balancing loss.
pub(super) fn check_aux_loss(settings: &Settings, layout: &LoraLayout) -> Result<()> {
    match settings.train.moe_aux_loss_coef {
        Some(coef) if settings.trains() && layout.has_routed_experts() => Err(Error::unsupported(format!(
            "not supported, because fthost has no load-balancing loss for routed experts: moe_aux_loss_coef: {coef}. \
             Remove it"
        ))),
        _ => Ok(()),
    }
}

/// Lists the notices for a config that [`check_aux_loss`] has accepted.
pub(super) fn notices(settings: &Settings, layout: &LoraLayout) -> Vec<String> {
    let mut notices = Vec::from_iter(layout.frozen_experts_notice());
    if settings.trains() && layout.needs_newer_peft() {
        let remedy = "for an older PEFT, merge it with `fthost export`";
        notices.push(format!("an adapter on these experts loads in PEFT 0.19.1 or later; {remedy}"));
    }
    if settings.train.moe_aux_loss_coef.is_some() {
        notices.push("moe_aux_loss_coef ignored: it applies only when a mixture of experts is trained".to_owned());
    }
    notices
}
