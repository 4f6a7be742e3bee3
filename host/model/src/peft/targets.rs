//! Which linear layers get LoRA, by PEFT's rules.

use fancy_regex::{Regex, RegexBuilder};
use fthost_types::Result;

use super::experts::SavedParameters;
use crate::error::bad_model;
use crate::wrappers::NameLayout;

/// The name in `lora_target` for every linear layer but the head.
pub(crate) const ALL: &str = "all";
/// The most backtracking steps in matching one module's name. Real patterns take a few thousand.
const MAX_BACKTRACKING: usize = 200_000;

/// A regular expression from `adapter_config.json`. As in Python, it may look ahead and behind.
#[derive(Clone, Debug)]
pub struct Pattern {
    regex: Regex,
    /// The key and the text that the pattern came from, for messages.
    origin: String,
}

impl Pattern {
    /// Compiles a pattern. `text` is the value under `key`, and `regex` is what PEFT makes of it.
    pub(crate) fn new(key: &str, text: &str, regex: &str) -> Result<Self> {
        let origin = format!("{key}: {text:?}");
        match RegexBuilder::new(regex).backtrack_limit(MAX_BACKTRACKING).build() {
            Ok(regex) => Ok(Self { regex, origin }),
            Err(cause) => Err(bad_model(format!("{origin} is not a regular expression ({cause}); correct it"))),
        }
    }

    fn too_slow(&self) -> fthost_types::Error {
        bad_model(format!("{} takes too many steps to match; write a simpler pattern", self.origin))
    }

    pub(crate) fn matches(&self, module: &str) -> Result<bool> {
        self.regex.is_match(module).map_err(|_| self.too_slow())
    }

    /// Finds the number in the group called `index`, if the pattern matches.
    fn layer_index(&self, module: &str) -> Result<Option<usize>> {
        let groups = self.regex.captures(module).map_err(|_| self.too_slow())?;
        Ok(groups.and_then(|groups| groups.name("index")?.as_str().parse().ok()))
    }
}

/// A set of modules.
#[derive(Clone, Debug)]
pub enum Modules {
    /// Every linear layer but the head.
    All,
    /// Modules whose names end with one of these.
    Named(Vec<String>),
    /// Modules whose whole names match.
    Matching(Pattern),
}

/// Whether `name` is the whole name of `module`, or its last parts.
fn is_named(module: &str, name: &str) -> bool {
    module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

impl Modules {
    fn contain(&self, module: &str, head: &str) -> Result<bool> {
        match self {
            Self::All => Ok(module != head),
            Self::Named(names) => Ok(names.iter().any(|name| is_named(module, name))),
            Self::Matching(pattern) => pattern.matches(module),
        }
    }
}

/// The targeting keys of a saved adapter.
#[derive(Clone, Debug)]
pub struct SavedTargets {
    pub(crate) target_modules: Modules,
    /// The parameters of routed experts that get LoRA. The other keys do not apply to them.
    pub(crate) target_parameters: SavedParameters,
    pub(crate) exclude_modules: Option<Modules>,
    /// The indices of the layers that get LoRA. An empty list means all layers.
    pub(crate) layers_to_transform: Vec<usize>,
    /// Each pattern finds the index of a module's layer. The first that matches counts.
    pub(crate) layers_pattern: Vec<Pattern>,
    /// The layout of the names that these keys mean, if it is an older one of a multimodal model.
    pub(crate) older_layout: Option<NameLayout>,
}

impl SavedTargets {
    /// Whether `module` gets LoRA. This follows PEFT's `check_target_module_exists`.
    fn include(&self, module: &str, head: &str) -> Result<bool> {
        if let Some(excluded) = &self.exclude_modules
            && excluded.contain(module, head)?
        {
            return Ok(false);
        }
        let is_targeted = self.target_modules.contain(module, head)?;
        let is_named_in_full =
            matches!(&self.target_modules, Modules::Named(names) if names.iter().any(|name| name == module));
        if !is_targeted || is_named_in_full || self.layers_to_transform.is_empty() {
            return Ok(is_targeted);
        }
        for pattern in &self.layers_pattern {
            if let Some(index) = pattern.layer_index(module)? {
                return Ok(self.layers_to_transform.contains(&index));
            }
        }
        Ok(false)
    }
}

/// The linear layers that an adapter applies to.
#[derive(Clone, Debug)]
pub enum Targets {
    /// Every linear layer but the head. Routed experts are no linear layers.
    All,
    /// `lora_target`: modules whose names end with one of these. Each name must select some module. One of them may be
    /// `all`, and one may be that of the routed experts' module.
    Named(Vec<String>),
    /// As in PEFT, a saved adapter may also name modules that this model lacks.
    Saved(Box<SavedTargets>),
}

impl Targets {
    /// Whether `module` gets LoRA, in a model whose head is the module `head`.
    pub(crate) fn include(&self, module: &str, head: &str) -> Result<bool> {
        match self {
            Self::All => Ok(module != head),
            Self::Named(names) => {
                Ok(names.iter().any(|name| if name == ALL { module != head } else { is_named(module, name) }))
            }
            Self::Saved(saved) => match saved.older_layout {
                Some(layout) => saved.include(&layout.older_name(module), &layout.older_name(head)),
                None => saved.include(module, head),
            },
        }
    }

    /// Whether `parameter`, which is one projection of a layer's routed experts, gets LoRA.
    pub(crate) fn include_experts(&self, parameter: &str) -> bool {
        match self {
            Self::All => false,
            Self::Named(names) => {
                let module = parameter.rsplit_once('.').map_or(parameter, |(module, _)| module);
                // A bare `down_proj` means only linear layers, as it does in LLaMA-Factory.
                names.iter().any(|name| is_named(module, name) || (name.contains('.') && is_named(parameter, name)))
            }
            Self::Saved(saved) => saved.target_parameters.names.iter().any(|name| is_named(parameter, name)),
        }
    }
}
