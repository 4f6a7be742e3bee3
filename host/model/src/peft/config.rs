//! Reads PEFT's `adapter_config.json`. It accepts whatever adds scale · B·A to some linear layers, and DoRA.

use std::collections::BTreeMap;
use std::io::Seek;

use fthost_files::InputFile;
use fthost_types::{Error, Reason, Result};
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::experts::{SavedParameters, names_expert_parameter};
use super::spec::LoraSpec;
use super::targets::{Modules, Pattern, SavedTargets, Targets};
use super::trained_modules::TrainedModulesSpec;
use crate::error::bad_model;
use crate::json_settings::JsonSettings;

const MAX_RANK: usize = 4096;
/// The most entries in `rank_pattern` or `alpha_pattern`. EVA writes one for each module.
const MAX_PATTERNS: usize = 4096;
/// The most entries in `layers_pattern`.
const MAX_LAYERS_PATTERNS: usize = 16;

/// The values of `init_lora_weights`, besides true and false, that leave the base model's weights as they are.
/// Any other, such as `pissa` or `lora_ga`, makes an adapter for weights that the base model does not have.
const HARMLESS_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// Settings that change what an adapter computes, unless they are null, false or empty. So does every key that starts
/// with `use_` or ends with `_config`, which is how PEFT names new variants, unless it is in `HARMLESS_SWITCHES`.
const VARIANTS: [&str; 3] = ["lora_bias", "layer_replication", "alora_invocation_tokens"];

/// Keys that look like variants but are not refused: each is honoured, or only configures an `init_lora_weights`
/// or the way in which PEFT runs.
const HARMLESS_SWITCHES: [&str; 9] = [
    "use_dora",
    "use_rslora",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
];

/// A key that PEFT takes as one value or as a list.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one value or a list of them")]
enum OneOrMany<T> {
    Many(Vec<T>),
    One(T),
}

fn read_list<T: DeserializeOwned>(settings: &JsonSettings, key: &str) -> Result<Vec<T>> {
    Ok(match settings.get(key)? {
        Some(OneOrMany::Many(values)) => values,
        Some(OneOrMany::One(value)) => vec![value],
        None => Vec::new(),
    })
}

fn is_enabled(value: &Value) -> bool {
    ![json!(null), json!(false), json!(""), json!([]), json!({})].contains(value)
}

/// What `adapter_config.json` says.
pub(crate) struct PeftConfig {
    pub spec: LoraSpec,
    /// Whether PEFT would train only the A matrices.
    pub freezes_b: bool,
}

impl PeftConfig {
    /// Reads the file. `modules` are the names of the modules, and of the experts' parameters, for which the adapter
    /// has matrices.
    pub fn read(file: &InputFile, modules: &[&str]) -> Result<Self> {
        let settings = JsonSettings::read(file)?;
        let located = |error: Error| error.at(&file.name);
        refuse_variants(&settings).map_err(located)?;
        let patterns = read_patterns(file, &settings)?;
        let spec = read_spec(&settings, &patterns, modules).map_err(located)?;
        let init = settings.values.get("init_lora_weights").and_then(Value::as_str);
        Ok(Self { spec, freezes_b: init.is_some_and(|init| init.eq_ignore_ascii_case("mica")) })
    }
}

/// Refuses an adapter that is neither plain LoRA nor DoRA, and names every setting that makes it so.
fn refuse_variants(settings: &JsonSettings) -> Result<()> {
    settings.require::<String>("peft_type")?;
    let is_variant = |(key, value): &(&String, &Value)| match key.as_str() {
        "peft_type" => *value != "LORA",
        "bias" => is_enabled(value) && *value != "none",
        "init_lora_weights" => match value {
            Value::String(init) => !HARMLESS_INITS.contains(&init.to_lowercase().as_str()),
            _ => !value.is_boolean() && !value.is_null(),
        },
        "target_parameters" => match value {
            Value::Array(entries) => !entries.iter().all(|entry| entry.as_str().is_some_and(names_expert_parameter)),
            _ => is_enabled(value),
        },
        key if HARMLESS_SWITCHES.contains(&key) => false,
        key => is_enabled(value) && (VARIANTS.contains(&key) || key.starts_with("use_") || key.ends_with("_config")),
    };
    let variants: Vec<_> = settings.values.iter().filter(is_variant).collect();
    if variants.is_empty() {
        return Ok(());
    }
    let named: Vec<_> = variants.iter().map(|(key, value)| format!("{key}: {value}")).collect();
    let verb = if named.len() == 1 { "is" } else { "are" };
    let mut message = format!("{} {verb} not supported; only LoRA and DoRA are", named.join(", "));
    if variants.iter().any(|(key, _)| *key == "init_lora_weights") {
        message += &format!(
            ". Only true, false, {} are known to leave the base model's weights as they are",
            HARMLESS_INITS.join(", ")
        );
    }
    if variants.iter().any(|(key, _)| *key == "target_parameters") {
        message += ". target_parameters may name only the gate_up_proj and the down_proj of routed experts";
    }
    Err(Error::unsupported(message + ". Merge this adapter with PEFT, and name the result as model_name_or_path"))
}

/// The first pattern that matches a module counts, so these keep the order of the file, which `JsonSettings` does not.
#[derive(Default, Deserialize)]
struct Patterns {
    rank_pattern: Option<IndexMap<String, usize>>,
    alpha_pattern: Option<IndexMap<String, f64>>,
}

fn read_patterns(file: &InputFile, settings: &JsonSettings) -> Result<Patterns> {
    if !["rank_pattern", "alpha_pattern"].iter().any(|key| settings.values.get(*key).is_some_and(is_enabled)) {
        return Ok(Patterns::default());
    }
    (&file.file).rewind().map_err(|cause| Error::io(&file.name, &cause))?;
    file.json(Reason::BadModel)
}

/// Gives each of `modules` the value of the first pattern that matches the end of its name, as PEFT's
/// `get_pattern_key` does. Modules whose value is the `default` one are left out.
fn resolve<T: Copy + PartialEq>(
    key: &str,
    patterns: Option<&IndexMap<String, T>>,
    modules: &[&str],
    default: T,
) -> Result<BTreeMap<String, T>> {
    let Some(patterns) = patterns else { return Ok(BTreeMap::new()) };
    if patterns.len() > MAX_PATTERNS {
        return Err(bad_model(format!("{key}: has more entries than the limit of {MAX_PATTERNS}")));
    }
    let mut values = BTreeMap::new();
    for (text, value) in patterns {
        let pattern = Pattern::new(key, text, &format!(r"^(?:.*\.)?(?:{text})$"))?;
        for module in modules {
            if !values.contains_key(*module) && pattern.matches(module)? {
                values.insert((*module).to_owned(), *value);
            }
        }
    }
    values.retain(|_, value| *value != default);
    Ok(values)
}

/// Reads a set of modules, which PEFT takes as a list of names, as `all-linear`, or as one regular expression.
fn read_modules(settings: &JsonSettings, key: &str) -> Result<Option<Modules>> {
    Ok(match settings.get::<OneOrMany<String>>(key)? {
        None => None,
        Some(OneOrMany::Many(names)) => Some(Modules::Named(names)),
        Some(OneOrMany::One(all)) if all.eq_ignore_ascii_case("all-linear") => Some(Modules::All),
        Some(OneOrMany::One(text)) => Some(Modules::Matching(Pattern::new(key, &text, &format!("^(?:{text})$"))?)),
    })
}

fn read_targets(settings: &JsonSettings) -> Result<SavedTargets> {
    let mut containers: Vec<String> = read_list(settings, "layers_pattern")?;
    containers.retain(|container| !container.is_empty());
    if containers.len() > MAX_LAYERS_PATTERNS {
        return Err(bad_model(format!("layers_pattern: has more entries than the limit of {MAX_LAYERS_PATTERNS}")));
    }
    if containers.is_empty() {
        containers.push("[^.]*".to_owned());
    }
    // Each pattern captures the number that follows a container's name, which is the index of the layer.
    let index_after = |text: &String| Pattern::new("layers_pattern", text, &format!(r"^.*\.{text}\.(?P<index>\d+)\."));
    let mut target_parameters = SavedParameters::default();
    if settings.values.get("target_parameters").is_some_and(is_enabled) {
        target_parameters.names = settings.require("target_parameters")?;
        target_parameters.peft_version = settings.get("peft_version")?;
    }
    let target_modules = match read_modules(settings, "target_modules")? {
        Some(modules) => modules,
        None if !target_parameters.names.is_empty() => Modules::Named(Vec::new()),
        None => return Err(bad_model("target_modules is missing".to_owned())),
    };
    Ok(SavedTargets {
        target_modules,
        target_parameters,
        exclude_modules: read_modules(settings, "exclude_modules")?,
        layers_to_transform: read_list(settings, "layers_to_transform")?,
        layers_pattern: containers.iter().map(index_after).collect::<Result<_>>()?,
        older_layout: None,
    })
}

fn read_spec(settings: &JsonSettings, patterns: &Patterns, modules: &[&str]) -> Result<LoraSpec> {
    let rank = settings.require("r")?;
    let alpha = settings.require("lora_alpha")?;
    let spec = LoraSpec {
        rank,
        alpha,
        rank_pattern: resolve("rank_pattern", patterns.rank_pattern.as_ref(), modules, rank)?,
        alpha_pattern: resolve("alpha_pattern", patterns.alpha_pattern.as_ref(), modules, alpha)?,
        dropout: settings.get("lora_dropout")?.unwrap_or(0.0),
        rank_stabilized: settings.get("use_rslora")?.unwrap_or(false),
        is_dora: settings.get("use_dora")?.unwrap_or(false),
        targets: Targets::Saved(Box::new(read_targets(settings)?)),
        trained_modules: TrainedModulesSpec::read(settings)?,
    };
    let ranks_are_valid = spec.rank_pattern.values().chain([&spec.rank]).all(|rank| (1..=MAX_RANK).contains(rank));
    if !ranks_are_valid || !(0.0..1.0).contains(&spec.dropout) {
        return Err(bad_model(format!(
            "expected r and each rank_pattern from 1 to {MAX_RANK}, and lora_dropout from 0 to below 1"
        )));
    }
    Ok(spec)
}
