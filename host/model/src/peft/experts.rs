//! LoRA on routed experts, as PEFT's `target_parameters` stores it.
//!
//! The experts of a layer are one module with two parameters, `gate_up_proj` and `down_proj`. PEFT wraps that module
//! once for each parameter that gets LoRA, and names the matrices after the wrapper and not after the parameter.

use std::collections::BTreeMap;

use fthost_types::{Error, Result};

use super::spec::LoraSpec;
use super::targets::Targets;
use crate::expert_weights::{DOWN, GATE_AND_UP, GATE_UP};

/// The last part of the name of every family's module of routed experts.
pub(crate) const EXPERTS: &str = "experts";
/// What PEFT adds to the name of a module that it has wrapped.
const INNER: &str = ".base_layer";

const MERGE_REMEDY: &str = "merge this adapter with the releases of PEFT and transformers that made it, and name the \
                            result as model_name_or_path";

/// Splits a name at its last dot. The first part is empty if there is none.
fn split_last(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// Whether an entry of `target_parameters` can only mean a parameter of routed experts.
pub(super) fn names_expert_parameter(entry: &str) -> bool {
    let (module, parameter) = split_last(entry);
    [GATE_UP, DOWN].contains(&parameter) && ["", EXPERTS].contains(&split_last(module).1)
}

/// Whether `name` ends in a name that a projection of the experts has in some release of transformers.
pub(crate) fn names_expert_projection(name: &str) -> bool {
    let (_, last) = split_last(name);
    GATE_AND_UP.contains(&last) || [GATE_UP, DOWN].contains(&last)
}

/// Lists the parameters to which the matrices of `wrapper` may belong. It is empty unless that wraps experts.
pub(super) fn parameters_of(wrapper: &str) -> Vec<String> {
    let module = wrapper.strip_suffix(INNER).unwrap_or(wrapper);
    if split_last(module).1 != EXPERTS {
        return Vec::new();
    }
    vec![format!("{module}.{GATE_UP}"), format!("{module}.{DOWN}")]
}

/// Refuses the LoRA of a module such as `experts.3.up_proj`, which transformers 4 had for each expert.
pub(super) fn refuse_single_expert(module: &str) -> Result<()> {
    let (container, index) = split_last(split_last(module).0);
    if split_last(container).1 != EXPERTS || index.parse::<usize>().is_err() {
        return Ok(());
    }
    Err(Error::unsupported(format!(
        "has LoRA for each expert apart, such as for {module}, as under transformers 4. Only the layout of \
         target_parameters is supported; {MERGE_REMEDY}"
    )))
}

impl LoraSpec {
    /// Returns the name under which the matrices for the experts' `parameter` are stored, if it gets LoRA.
    pub(crate) fn wrapper_of(&self, parameter: &str) -> Option<String> {
        if !self.targets.include_experts(parameter) {
            return None;
        }
        let (module, name) = split_last(parameter);
        let is_wrapped_again = name == GATE_UP && self.targets.include_experts(&format!("{module}.{DOWN}"));
        Some(if is_wrapped_again { format!("{module}{INNER}") } else { module.to_owned() })
    }
}

/// What a saved adapter says about routed experts.
#[derive(Clone, Debug, Default)]
pub(crate) struct SavedParameters {
    /// The entries of `target_parameters`.
    pub names: Vec<String>,
    /// The release that saved the adapter. PEFT records it from 0.18 on.
    pub peft_version: Option<String>,
    /// The number of columns in the A of each wrapper of experts.
    pub a_columns: BTreeMap<String, usize>,
}

impl Targets {
    /// Refuses a saved adapter in which the A and the B of `wrapper` have changed places.
    ///
    /// PEFT 0.18 takes the second axis of any stack for its input, which is right only for a transposed one, such as
    /// gpt-oss's. PEFT 0.19.0 is wrong for both kinds. The shape of A shows it, unless the matrices are square.
    pub(crate) fn check_orientation(&self, wrapper: &str, shape: [usize; 2], is_transposed: bool) -> Result<()> {
        let Self::Saved(saved) = self else { return Ok(()) };
        let [outputs, inputs] = shape;
        let is_swapped = if outputs == inputs {
            let release = saved.target_parameters.peft_version.as_deref().unwrap_or_default();
            release.starts_with("0.19.0") || (release.starts_with("0.18.") && !is_transposed)
        } else {
            saved.target_parameters.a_columns.get(wrapper) == Some(&outputs)
        };
        if !is_swapped {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "the adapter's LoRA for {wrapper} has A and B swapped, as PEFT before 0.19.1 saves it, and later releases \
             cannot load it either; {MERGE_REMEDY}"
        )))
    }
}
