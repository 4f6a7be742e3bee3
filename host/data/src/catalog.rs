//! What a dataset's name means: an entry of `dataset_info.json`, a file, a folder, or a dataset on the hub.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::path::Path;

use fthost_config::{DataSettings, RowKind, nearest};
use fthost_files::{Files, Folder};
use fthost_types::{Error, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::bad_dataset;
use crate::formats::{ENDINGS, Format};
use crate::message::Tags;
use crate::selection;
use crate::shape::Shape;
use crate::source::Source;

const CATALOG: &str = "dataset_info.json";
const MAX_SAMPLES: u64 = u32::MAX as u64;
/// The most names of datasets that a message lists.
const MAX_LISTED: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HubDataset {
    pub name: String,
    pub subset: Option<String>,
    pub split: String,
    pub folder: Option<String>,
}

/// Makes a dataset's files present, and returns their folder and their names in it.
pub type Hub<'a> = &'a dyn Fn(&HubDataset) -> Result<(Folder, Vec<String>)>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    file_name: Option<String>,
    hf_hub_url: Option<String>,
    subset: Option<String>,
    split: Option<String>,
    folder: Option<String>,
    formatting: Option<String>,
    ranking: Option<bool>,
    num_samples: Option<u64>,
    columns: Option<BTreeMap<String, Option<String>>>,
    tags: Option<BTreeMap<String, Option<String>>>,
    #[serde(flatten)]
    others: BTreeMap<String, serde_json::Value>,
}

pub fn open(files: &Files, settings: &DataSettings, hub: Hub, name: &str) -> Result<Source> {
    let dir = &settings.dir;
    let place = settings.dir.join(CATALOG);
    let catalog = match files.open(&place) {
        Err(error) if error.is_not_found() => None,
        opened => Some(opened?),
    };
    let entries: BTreeMap<String, Box<RawValue>> =
        catalog.as_ref().map(|file| file.json(Reason::BadDataset)).transpose()?.unwrap_or_default();
    if let Some(entry) = entries.get(name) {
        let in_entry = |error: Error| error.at(format_args!("{}, entry {name:?}", place.display()));
        let entry: Entry =
            serde_json::from_str(entry.get()).map_err(|cause| in_entry(bad_dataset(cause.to_string())))?;
        let shape = entry.shape(settings.row_kind()).map_err(in_entry)?;
        let split = entry.split.as_deref().unwrap_or("train");
        let (name, found) = match (entry.hf_hub_url, entry.file_name) {
            (Some(name), _) => {
                let wanted = HubDataset { name, subset: entry.subset, split: split.to_owned(), folder: entry.folder };
                (wanted.name.clone(), hub(&wanted)?)
            }
            (None, Some(name)) => (dir.join(&name).display().to_string(), local(files, &dir.join(name), split)?),
            (None, None) => return Err(in_entry(bad_dataset("has neither file_name nor hf_hub_url".to_owned()))),
        };
        return Source::new(name, found, shape, entry.columns.is_none(), entry.num_samples);
    }

    let is_absent = |found: &Result<_>| found.as_ref().is_err_and(Error::is_not_found);
    let found = match local(files, Path::new(name), "train") {
        here if is_absent(&here) => {
            Some(local(files, &dir.join(name), "train")).filter(|found| !is_absent(found)).unwrap_or(here)
        }
        here => here,
    };
    let is_word = !name.contains(['/', '.']);
    let found = match found {
        Err(error) if error.is_not_found() && is_word => {
            let names: Vec<_> = entries.keys().map(String::as_str).collect();
            let hint = match nearest(name, names.iter().copied()) {
                Some(meant) => format!("; did you mean {meant:?}?"),
                None if (1..=MAX_LISTED).contains(&names.len()) => format!("; it has {}", names.join(", ")),
                None => String::new(),
            };
            let absence =
                if catalog.is_some() { "has no dataset" } else { "no such file or folder, so there is no dataset" };
            let message = format!("{}: {absence} {name:?}{hint}", place.display());
            return Err(Error::invalid(if catalog.is_some() { Reason::BadDataset } else { Reason::NotFound }, message));
        }
        Err(error) if error.is_not_found() && name.matches('/').count() == 1 && Format::of(name).is_none() => {
            let wanted = HubDataset { name: name.to_owned(), subset: None, split: "train".to_owned(), folder: None };
            hub(&wanted)
                .map_err(|later| Error { message: format!("{error}. Taken as a hub dataset, {later}"), ..later })?
        }
        found => found?,
    };
    Source::new(name.to_owned(), found, None, true, None)
}

fn local(files: &Files, path: &Path, split: &str) -> Result<(Folder, Vec<String>)> {
    if let Ok(folder) = files.folder(path) {
        return selection::in_folder(folder, split);
    }
    let name = files.open(path)?.name;
    match (Format::of(&name), split) {
        (Some(_), "train") => Ok((files.here(), vec![name])),
        (Some(_), _) => Err(bad_dataset(format!("{name}: is one file, so it has no split {split:?}"))),
        (None, _) => {
            Err(Error::unsupported(format!("{name}: is not a kind of file that is read; save it as {ENDINGS}")))
        }
    }
}

fn given(names: &Option<BTreeMap<String, Option<String>>>) -> Option<BTreeMap<String, String>> {
    Some(names.as_ref()?.iter().filter_map(|(role, name)| Some((role.clone(), name.clone()?))).collect())
}

/// The start of a sentence about one or more names: `a is` or `a, b are`.
fn subject(names: &[impl Borrow<str>]) -> String {
    format!("{} {}", names.join(", "), if names.len() == 1 { "is" } else { "are" })
}

fn check_tags(tags: &BTreeMap<String, String>) -> Result<()> {
    let known = Tags::USUAL.map(|(known, _)| known);
    let describe = |tag: &String| match nearest(tag, known) {
        Some(meant) => format!("{tag:?} (did you mean {meant:?}?)"),
        None => format!("{tag:?}"),
    };
    let unknown: Vec<_> = tags.keys().filter(|tag| !known.contains(&tag.as_str())).map(describe).collect();
    if unknown.is_empty() {
        return Ok(());
    }
    Err(bad_dataset(format!("tags: {} unknown; the tags are {}", subject(&unknown), known.join(", "))))
}

impl Entry {
    fn shape(&self, row_kind: RowKind) -> Result<Option<Shape>> {
        // The mirrors' names only matter without the hub's.
        let is_idle = |key: &str| key == "file_sha1" || (key.ends_with("_hub_url") && self.hf_hub_url.is_some());
        let unsupported = self.others.iter().filter(|(key, value)| !value.is_null() && !is_idle(key));
        let unsupported: Vec<_> = unsupported.map(|(key, _)| key.as_str()).collect();
        if !unsupported.is_empty() {
            let known =
                "file_name, hf_hub_url, subset, split, folder, formatting, ranking, num_samples, columns and tags";
            return Err(Error::unsupported(format!("{} not supported; {known} are", subject(&unsupported))));
        } else if self.num_samples.is_some_and(|count| !(1..=MAX_SAMPLES).contains(&count)) {
            return Err(bad_dataset(format!("num_samples: expected 1 to {MAX_SAMPLES}")));
        }
        let has_messages = match self.formatting.as_deref() {
            None | Some("alpaca") => false,
            Some("sharegpt" | "openai") => true,
            Some(other) => {
                return Err(bad_dataset(format!("formatting: found {other:?}; expected alpaca, sharegpt or openai")));
            }
        };
        let tags = given(&self.tags);
        let ranking = self.ranking == Some(true);
        tags.iter().try_for_each(check_tags)?;
        let shape = given(&self.columns)
            .map_or(Ok(Shape::usual(has_messages)), |names| read_columns(names, has_messages, ranking))?;
        let has_prompt = shape.prompt.is_some() || shape.query.is_some();
        let (is_whole, needed) = match (has_messages, row_kind) {
            _ if ranking => (shape.response.is_some() && shape.rejected.is_some(), "for ranking, chosen and rejected"),
            (true, RowKind::Document) => {
                return Err(bad_dataset("formatting: stage pt reads documents, not messages".to_owned()));
            }
            (true, RowKind::Chat) => (shape.messages.is_some(), "messages"),
            (false, RowKind::Chat) => (has_prompt && shape.response.is_some(), "prompt and response"),
            (false, RowKind::Document) => (has_prompt, "prompt"),
        };
        if !is_whole {
            let hint = if has_prompt && !ranking && row_kind == RowKind::Chat {
                "; for documents, set `stage: pt`"
            } else {
                ""
            };
            return Err(bad_dataset(format!(
                "columns: {needed} must be listed, since giving columns clears the defaults{hint}"
            )));
        }
        Ok(Some(Shape { tags: Tags(tags), ..shape }))
    }
}

/// As in LLaMA-Factory, a role that is not listed has no column, not its default one.
fn read_columns(names: BTreeMap<String, String>, has_messages: bool, ranking: bool) -> Result<Shape> {
    let mut shape = Shape::default();
    let mut unsupported = Vec::new();
    for (role, name) in names {
        let column = match (role.as_str(), has_messages) {
            ("response", _) if ranking => continue,
            ("prompt", false) => &mut shape.prompt,
            ("query", false) => &mut shape.query,
            ("response", false) => &mut shape.response,
            ("history", false) => &mut shape.history,
            ("messages", true) => &mut shape.messages,
            ("system", _) => &mut shape.system,
            ("tools", _) => &mut shape.tools,
            ("chosen", _) if ranking => &mut shape.response,
            ("rejected", _) if ranking => &mut shape.rejected,
            _ => {
                unsupported.push(format!("{role:?}"));
                continue;
            }
        };
        *column = Some(name);
    }
    if !unsupported.is_empty() {
        let known = "system and tools are, with prompt, query, response and history for alpaca, messages for \
                     `formatting: sharegpt`, and chosen and rejected for `ranking`";
        return Err(Error::unsupported(format!("columns: {} not supported here; {known}", subject(&unsupported))));
    }
    Ok(shape)
}
