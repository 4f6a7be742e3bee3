//! Decides by how much a job extends its model's context, from the key `rope_scaling` and from the job's last adapter.
//!
//! A job that trains follows its config. Any other takes the scaling that the adapter was trained with, unless the
//! config asks for another.

use fthost_config::{RopeScalingKind, RopeScalingRequest, Settings};
use fthost_model::{ModelSpec, RopeExtension, RopeMethod};
use fthost_types::Result;

use crate::manifest::TrainedWith;

/// Extends the RoPE of `spec` if the job calls for it. Returns the notices that say what was done.
pub fn apply_rope_scaling(
    spec: &mut ModelSpec,
    settings: &Settings,
    trained_with: Option<&TrainedWith>,
) -> Result<Vec<String>> {
    let mut notices = Vec::new();
    let recorded = trained_with.and_then(|trained| trained.rope_scaling);
    let inherited = recorded.filter(|_| !settings.trains());
    let extension = match settings.model.rope_scaling {
        Some(request) if !agrees_with(request, inherited) => requested_extension(spec, request, &mut notices)?,
        _ => inherited,
    };

    if let Some(extension) = extension {
        let replaced = if spec.has_rope_scaling() { ", in place of the scaling in its config.json" } else { "" };
        let context_len = spec.extend_rope(extension)?;
        notices.push(format!("rope_scaling: {extension} gives the model a context of {context_len} tokens{replaced}"));
    }
    notices.extend(changed_rope_notice(spec, trained_with));
    Ok(notices)
}

/// Warns of an adapter that was trained with another extension than `spec` has.
pub fn changed_rope_notice(spec: &ModelSpec, trained_with: Option<&TrainedWith>) -> Option<String> {
    let recorded = trained_with?.rope_scaling;
    let [was, is] = [recorded, spec.rope_extension].map(describe_rope_scaling);
    (was != is).then(|| format!("rope_scaling was {was} when the adapter was trained, and is {is} now"))
}

pub fn describe_rope_scaling(extension: Option<RopeExtension>) -> String {
    extension.map_or_else(|| "off".to_owned(), |extension| extension.to_string())
}

fn method_of(request: RopeScalingRequest) -> RopeMethod {
    match request.kind {
        RopeScalingKind::Linear => RopeMethod::Linear,
        RopeScalingKind::Llama3 => RopeMethod::Llama3,
        RopeScalingKind::Yarn => RopeMethod::Yarn,
    }
}

/// Whether the request names the method of the adapter's extension, and leaves the factor open.
fn agrees_with(request: RopeScalingRequest, inherited: Option<RopeExtension>) -> bool {
    request.target_len.is_none() && inherited.is_some_and(|inherited| inherited.method == method_of(request))
}

/// Works out the extension that LLaMA-Factory would apply. Where that ignores the key, this adds a notice.
fn requested_extension(
    spec: &ModelSpec,
    request: RopeScalingRequest,
    notices: &mut Vec<String>,
) -> Result<Option<RopeExtension>> {
    let Some(original_len) = spec.original_context_len()? else {
        notices.push(format!("rope_scaling ignored: {} has no RoPE scaling", spec.model_type));
        return Ok(None);
    };
    let extension = RopeExtension::reaching(method_of(request), original_len, request.target_len);
    if extension.is_none() {
        notices
            .push(format!("rope_scaling ignored: cutoff_len is within the model's {original_len} unscaled positions"));
    }
    Ok(extension)
}
