//! Keeps a job from saving over an adapter that it only reads, and that its result or its checkpoints go on needing.

use std::path::Path;

use fthost_config::Settings;
use fthost_types::{Error, Reason, Result};

/// Refuses a job for which `is_replaced` holds of a merged adapter's folder, or of one in `ref_model_adapters`.
/// `remedy` says how to save elsewhere.
pub fn check_frozen_adapters_stay(
    settings: &Settings,
    is_replaced: impl Fn(&Path) -> bool,
    remedy: &str,
) -> Result<()> {
    let refuse = |path: &Path, role: &str| {
        let message =
            format!("{}: holds an adapter that {role}, and saving here could replace it; {remedy}", path.display());
        Err(Error::invalid(Reason::OutputExists, message))
    };
    if let Some(path) = settings.model.merged.iter().find(|path| is_replaced(path)) {
        return refuse(path, "the new one is trained on top of");
    }
    if let Some(ref_model) = &settings.preference.ref_model
        && let Some(path) = ref_model.adapters.iter().find(|path| is_replaced(path))
    {
        return refuse(path, "ref_model_adapters names");
    }
    Ok(())
}
