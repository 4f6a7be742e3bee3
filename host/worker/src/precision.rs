//! The precision that a job computes in, and what the user is told of it.

use fthost_backend::DType;
use fthost_config::{ExportDType, Precision, Settings};
use fthost_protocol::Job;
use fthost_types::{DeviceKind, Result};

use crate::model_files::ModelFiles;

/// Returns the config's precision, unless the job follows that of the stored weights.
pub fn choose(job: &Job, settings: &Settings, model_files: &ModelFiles) -> Result<Precision> {
    if job.follows_stored_precision && model_files.base.stored_dtype()? == DType::Bf16 {
        return Ok(Precision::Bf16);
    }
    Ok(settings.model.precision)
}

/// Warns of f32 on a GPU, which is easy to get by leaving a key out.
pub fn f32_on_gpu_notice(job: &Job, settings: &Settings) -> Option<String> {
    if job.device_kind != DeviceKind::Cuda || settings.model.precision != Precision::F32 {
        return None;
    }
    // In a chat, `infer_dtype` overrules `bf16`.
    let has_infer_dtype = settings.is_trainer && settings.export.dtype == Some(ExportDType::F32);
    let remedy = if has_infer_dtype { "remove infer_dtype and set bf16=true" } else { "set bf16=true" };
    Some(format!("the GPU computes in f32, without its tensor cores or fused attention, which is slower; {remedy}"))
}
