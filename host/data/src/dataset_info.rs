//! One entry of LLaMA-Factory's `dataset_info.json`, and the column mapping that it describes.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use fthost_config::{RowKind, nearest};
use fthost_types::{Error, Result};
use serde::Deserialize;

use crate::bad_dataset;
use crate::column_mapping::ColumnMapping;
use crate::column_mapping::advice::stages_for;
use crate::message::ShareGptTags;

const MAX_SAMPLES: u64 = u32::MAX as u64;

/// The fields are named as the keys of the file are.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub file_name: Option<String>,
    pub hf_hub_url: Option<String>,
    pub subset: Option<String>,
    pub split: Option<String>,
    pub folder: Option<String>,
    formatting: Option<String>,
    ranking: Option<bool>,
    pub num_samples: Option<u64>,
    columns: Option<BTreeMap<String, Option<String>>>,
    tags: Option<BTreeMap<String, Option<String>>>,
    /// Any other key is refused by name, unless it has no effect.
    #[serde(flatten)]
    others: BTreeMap<String, serde_json::Value>,
}

fn without_nulls(names: &BTreeMap<String, Option<String>>) -> BTreeMap<String, String> {
    names.iter().filter_map(|(role, name)| Some((role.clone(), name.clone()?))).collect()
}

/// Returns the start of a sentence about one or more names: `a is` or `a, b are`.
fn subject(names: &[impl Borrow<str>]) -> String {
    format!("{} {}", names.join(", "), if names.len() == 1 { "is" } else { "are" })
}

fn check_tags(tags: &BTreeMap<String, String>) -> Result<()> {
    let known = ShareGptTags::DEFAULTS.map(|(known, _)| known);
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
    pub fn lists_columns(&self) -> bool {
        self.columns.is_some()
    }

    fn check_keys(&self) -> Result<()> {
        // The address of a mirror, such as `ms_hub_url`, matters only without that of the hub.
        let has_no_effect = |key: &str| key == "file_sha1" || (key.ends_with("_hub_url") && self.hf_hub_url.is_some());
        let unsupported = self.others.iter().filter(|(key, value)| !value.is_null() && !has_no_effect(key));
        let unsupported: Vec<_> = unsupported.map(|(key, _)| key.as_str()).collect();
        if !unsupported.is_empty() {
            let known =
                "file_name, hf_hub_url, subset, split, folder, formatting, ranking, num_samples, columns and tags";
            return Err(Error::unsupported(format!("{} not supported; {known} are", subject(&unsupported))));
        }
        if self.num_samples.is_some_and(|count| !(1..=MAX_SAMPLES).contains(&count)) {
            return Err(bad_dataset(format!("num_samples: expected 1 to {MAX_SAMPLES}")));
        }
        Ok(())
    }

    /// Checks the entry, and returns the columns that it lists, or else the default columns of its `formatting`.
    pub fn column_mapping(&self, row_kind: RowKind) -> Result<ColumnMapping> {
        self.check_keys()?;
        let has_messages = match self.formatting.as_deref() {
            None | Some("alpaca") => false,
            Some("sharegpt" | "openai") => true,
            Some(other) => {
                return Err(bad_dataset(format!("formatting: found {other:?}; expected alpaca, sharegpt or openai")));
            }
        };
        let tags = self.tags.as_ref().map(without_nulls);
        if let Some(tags) = &tags {
            check_tags(tags)?;
        }
        let reads_preferences = matches!(row_kind, RowKind::Pair | RowKind::Feedback);
        let lists_rejected = self.columns.as_ref().is_some_and(|names| names.contains_key("rejected"));
        let ranking = self.ranking.unwrap_or(row_kind == RowKind::Pair && lists_rejected);
        // A trainer reads a ranking dataset in stage sft too, if its columns are listed.
        if ranking && row_kind != RowKind::Pair && (row_kind != RowKind::Chat || self.columns.is_none()) {
            return Err(ranking_in_another_stage());
        }
        let mapping = match &self.columns {
            Some(names) => read_columns(without_nulls(names), has_messages, ranking, row_kind)?,
            None if reads_preferences => ColumnMapping::expected(row_kind),
            None if has_messages => ColumnMapping::sharegpt(),
            None => ColumnMapping::alpaca(),
        };
        if self.columns.is_some() || !reads_preferences {
            check_required_columns(&mapping, has_messages, ranking, row_kind)?;
        }
        Ok(ColumnMapping { tags: ShareGptTags(tags), ..mapping })
    }
}

pub fn ranking_in_another_stage() -> Error {
    bad_dataset(format!("is a ranking dataset, whose rows suit {}", stages_for(RowKind::Pair)))
}

fn check_required_columns(mapping: &ColumnMapping, has_messages: bool, ranking: bool, row_kind: RowKind) -> Result<()> {
    let has_prompt = mapping.prompt.is_some() || mapping.query.is_some();
    let lacks = |what: &str| {
        let is_chat = mapping.response.is_some() || mapping.messages.is_some();
        let stages = stages_for(if is_chat { RowKind::Chat } else { RowKind::Document });
        Err(bad_dataset(format!("needs {what} in this stage; as it is, its rows suit {stages}")))
    };
    let (is_complete, needed) = match (has_messages, row_kind) {
        _ if ranking => (mapping.response.is_some() && mapping.rejected.is_some(), "for ranking, chosen and rejected"),
        (_, RowKind::Pair) => return lacks("`ranking: true` and the columns chosen and rejected"),
        (_, RowKind::Feedback) if mapping.label.is_none() => return lacks("the column kto_tag"),
        (true, RowKind::Document) => {
            return Err(bad_dataset("formatting: stage pt reads documents, not messages".to_owned()));
        }
        (true, _) => (mapping.messages.is_some(), "messages"),
        (false, RowKind::Document) => (has_prompt, "prompt"),
        (false, _) => (has_prompt && mapping.response.is_some(), "prompt and response"),
    };
    if is_complete {
        return Ok(());
    }
    let suits_documents = has_prompt && !ranking && row_kind == RowKind::Chat;
    let hint = if suits_documents { "; for documents, set `stage: pt`" } else { "" };
    Err(bad_dataset(format!("columns: {needed} must be listed, since giving columns clears the defaults{hint}")))
}

/// Reads an entry's `columns`. As in LLaMA-Factory, a role that is not listed has no column, not its default one.
fn read_columns(
    names: BTreeMap<String, String>,
    has_messages: bool,
    ranking: bool,
    row_kind: RowKind,
) -> Result<ColumnMapping> {
    let mut mapping = ColumnMapping::default();
    let mut unsupported = Vec::new();
    for (role, name) in names {
        let column = match (role.as_str(), has_messages) {
            ("response", _) if ranking => continue,
            ("images" | "videos" | "audios", _) => {
                mapping.media.push(name);
                continue;
            }
            ("prompt", false) => &mut mapping.prompt,
            ("query", false) => &mut mapping.query,
            ("response", false) => &mut mapping.response,
            ("history", false) => &mut mapping.history,
            ("messages", true) => &mut mapping.messages,
            ("system", _) => &mut mapping.system,
            ("tools", _) => &mut mapping.tools,
            ("chosen", _) if ranking => &mut mapping.response,
            ("rejected", _) if ranking => &mut mapping.rejected,
            ("kto_tag", _) if row_kind == RowKind::Feedback => &mut mapping.label,
            _ => {
                unsupported.push(format!("{role:?}"));
                continue;
            }
        };
        *column = Some(name);
    }
    if !unsupported.is_empty() {
        let known = "system and tools are, with prompt, query, response and history for alpaca, messages for \
                     `formatting: sharegpt`, chosen and rejected for `ranking`, and kto_tag for `stage: kto`";
        return Err(Error::unsupported(format!("columns: {} not supported here; {known}", subject(&unsupported))));
    }
    Ok(mapping)
}
