//! What the user is told when a config meets a checkpoint that is quantized already.

use fthost_config::ModelSettings;
use fthost_model::BaseModel;

pub(super) fn notices(base: &BaseModel, model: &ModelSettings) -> Vec<String> {
    let Some(stored) = &base.quantization else { return Vec::new() };
    let mut notices = Vec::new();
    let kept = format!("the checkpoint is stored in {stored}, and is kept that way");
    let remedy = "to quantize otherwise, name the 16-bit model as model_name_or_path";
    if let Some(bits) = model.bits {
        if bits as u8 != stored.bits() {
            notices.push(format!("quantization_bit ignored: {kept}; {remedy}"));
        } else if stored.is_double().is_some_and(|is_double| is_double != model.double_quantization) {
            notices.push(format!("double_quantization ignored: {kept}; {remedy}"));
        } else if stored.covers_only_experts() {
            notices.push(format!("quantization_bit holds only for the experts: {kept}; {remedy}"));
        }
    }
    if !base.merged.is_empty() {
        notices.push(format!(
            "a matrix that an adapter is merged into is held dequantized, which takes more memory than {stored}"
        ));
    }
    // A model that fails to load is refused elsewhere.
    let Ok(loaded) = base.check(&[]) else { return notices };
    let dequantized = &loaded.dequantized_tensors;
    // The head is loaded last, and is likely to be the largest of them.
    if let Some(last) = dequantized.last() {
        notices.push(format!(
            "{} of the tensors, such as {last}, cannot stay packed; each is held dequantized, which takes more memory \
             than {stored}",
            dequantized.len()
        ));
    } else if loaded.has_unquantized_experts && base.merged.is_empty() {
        notices.push(format!(
            "the checkpoint is stored in {stored}, but not its routed experts, which are most of it; for less memory, \
             name the original model as model_name_or_path, and set `quantization_bit: 4`"
        ));
    }
    notices
}
