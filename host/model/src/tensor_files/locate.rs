//! Finds the files that hold a model's weights, as transformers does.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::BufReader;
use std::path::{Component, Path};

use fthost_files::{Folder, InputFile, MAX_SETTINGS_FILE, decoded};
use fthost_types::{Bytes, Error, Reason, Result};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::header::MAX_HEADERS;
use crate::error::bad_model;
use crate::json_settings::JsonSettings;

/// For each format, the preferred one first, the name of a single file of weights and that of an index of shards.
pub const WEIGHT_FILES: [[&str; 2]; 2] =
    [["model.safetensors", "model.safetensors.index.json"], ["pytorch_model.bin", "pytorch_model.bin.index.json"]];

/// The key of `config.json` that names the weights' file or index, in place of [`WEIGHT_FILES`].
pub const WEIGHTS_KEY: &str = "transformers_weights";

/// The size limit of an index. One that is too large for a file of settings is read as a stream.
const MAX_INDEX: Bytes = MAX_HEADERS;

#[derive(Deserialize)]
struct Index {
    #[serde(rename = "weight_map", deserialize_with = "distinct_values")]
    shards: BTreeSet<String>,
}

/// Reads the values of a map, and keeps none of its keys.
fn distinct_values<'de, D: Deserializer<'de>>(map: D) -> Result<BTreeSet<String>, D::Error> {
    struct DistinctValues;

    impl<'de> Visitor<'de> for DistinctValues {
        type Value = BTreeSet<String>;

        fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.write_str("a map from tensors to files")
        }

        fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Self::Value, Map::Error> {
            let mut values = BTreeSet::new();
            while let Some((IgnoredAny, value)) = map.next_entry()? {
                values.insert(value);
            }
            Ok(values)
        }
    }
    map.deserialize_map(DistinctValues)
}

/// Lists the shards that the file `index` names, if the folder has such a file.
pub fn shard_names(folder: &Folder, index: &str) -> Result<Option<BTreeSet<String>>> {
    let Some(input) = folder.open_if_present(index)? else { return Ok(None) };
    if input.len > MAX_INDEX.0 {
        let message = format!("{}: is larger than the limit of {MAX_INDEX}", input.name);
        return Err(Error::invalid(Reason::TooLarge, message));
    }
    let index: Index = if input.len <= MAX_SETTINGS_FILE.0 {
        input.json(Reason::BadModel)?
    } else {
        let text = BufReader::new(decoded(&input.file, None));
        serde_json::from_reader(text).map_err(|cause| bad_model(format!("{}: {cause}", input.name)))?
    };
    Ok(Some(index.shards))
}

/// Opens the model's weights. The error is "not found" if no format has all of its files.
pub(super) fn open_weights(folder: &Folder) -> Result<Vec<InputFile>> {
    if let Some(config) = folder.open_if_present("config.json")?
        && let Some(name) =
            JsonSettings::read(&config)?.get::<String>(WEIGHTS_KEY).map_err(|error| error.at(&config.name))?
    {
        return open_named(folder, &name).map_err(|error| error.at(format_args!("{}: {WEIGHTS_KEY}", config.name)));
    }

    // A format with missing shards gives way to the next. If none is whole, the first such error is reported.
    let mut incomplete = None;
    for [single, index] in WEIGHT_FILES {
        let files = match folder.open_if_present(single)? {
            Some(file) => Ok(vec![file]),
            None => match shard_names(folder, index)? {
                Some(names) => names.iter().map(|name| folder.open(name)).collect(),
                None => continue,
            },
        };
        match files {
            Err(error) if error.is_not_found() => incomplete = incomplete.or(Some(error)),
            files => return files,
        }
    }
    match incomplete {
        Some(error) => Err(error),
        None => open_only_variant(folder),
    }
}

/// Opens one file, or the shards of an index. No name may leave the folder, because nothing else
/// confines the files of a model from the hub.
fn open_named(folder: &Folder, name: &str) -> Result<Vec<InputFile>> {
    let open = |name: &str| {
        if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(bad_model(format!("{name:?} is not inside {folder}; keep the weights in the model's folder")));
        }
        folder.open(name)
    };
    let file = open(name)?;
    if !name.ends_with(".json") {
        return Ok(vec![file]);
    }
    let shards = shard_names(folder, name)?.unwrap_or_default();
    shards.iter().map(|shard| open(shard)).collect()
}

/// Finds the variant in a file's name: `fp16` if `name` is `model.fp16.safetensors` and `standard_name` is
/// `model.safetensors`.
pub fn variant_of<'a>(name: &'a str, standard_name: &str) -> Option<&'a str> {
    let (stem, extension) = standard_name.rsplit_once('.')?;
    let variant = name.strip_prefix(stem)?.strip_prefix('.')?.strip_suffix(extension)?.strip_suffix('.')?;
    let is_shard = variant.contains("-of-");
    (!is_shard && !variant.contains('/')).then_some(variant)
}

/// Opens a variant of the weights if it is the only one. transformers is told which to load, but no key says that here.
fn open_only_variant(folder: &Folder) -> Result<Vec<InputFile>> {
    let names = folder.list()?;
    // This maps each variant to its file in the preferred format.
    let mut variants = BTreeMap::new();
    for standard_name in WEIGHT_FILES.as_flattened() {
        for name in &names {
            if let Some(variant) = variant_of(name, standard_name) {
                variants.entry(variant).or_insert((name, standard_name));
            }
        }
    }
    match variants.into_values().collect::<Vec<_>>()[..] {
        [] => {
            let expected = WEIGHT_FILES.as_flattened().join(", ");
            Err(Error::invalid(Reason::NotFound, format!("{folder}: has no weights: expected one of {expected}")))
        }
        [(name, _)] => open_named(folder, name),
        ref several => {
            let renames: Vec<_> =
                several.iter().map(|(name, standard_name)| format!("{name} to {standard_name}")).collect();
            let message = format!("{folder}: has several variants of its weights; rename {}", renames.join(", or "));
            Err(Error::invalid(Reason::NotFound, message))
        }
    }
}
