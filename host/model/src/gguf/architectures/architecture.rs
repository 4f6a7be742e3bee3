//! What an architecture tells the registry.

use fthost_types::Result;

use crate::gguf::description::Description;

/// Pairs of a name in transformers and the same in llama.cpp.
pub(super) type Names = &'static [(&'static str, &'static str)];

pub(super) struct Architecture {
    /// The value of `general.architecture`.
    pub name: &'static str,
    /// The `model_type` of each family that is exported under this architecture.
    pub families: &'static [&'static str],
    /// The tables of the tensors that Llama has not, or that have another name there. Names are relative to their
    /// layer, or else to the text model.
    pub names: &'static [Names],
    /// Whether linear layers may have biases.
    pub has_biases: bool,
    /// Adds the architecture's own metadata, and rearranges its tensors. They have their names by then.
    pub describe: fn(&mut Description) -> Result<()>,
}
