//! Resolves a dataset's name to its files. A name is an entry of `dataset_info.json`, a file, a folder, or a dataset on
//! the hub, and is tried in that order.

use std::collections::BTreeMap;
use std::path::Path;

use fthost_config::{DataSettings, RowKind, nearest};
use fthost_files::{Files, Folder};
use fthost_types::{Error, Reason, Result};
use serde_json::value::RawValue;

use crate::bad_dataset;
use crate::column_mapping::ColumnMapping;
use crate::dataset_info::Entry;
use crate::formats::{Format, SUPPORTED_EXTENSIONS};
use crate::selection::{self, Hub, HubDataset};
use crate::source::{ColumnChoice, Source};

const DATASET_INFO: &str = "dataset_info.json";
/// The split of training pairs in datasets such as UltraFeedback, which have no split `train`.
const PAIRS_SPLIT: &str = "train_prefs";
/// The most names of datasets that a message lists.
const MAX_LISTED: usize = 20;

/// The entries of `dataset_info.json` by name. Each is parsed only if it is used, so a bad one harms no other.
type Entries = BTreeMap<String, Box<RawValue>>;

pub fn open(files: &Files, settings: &DataSettings, hub: Hub, name: &str) -> Result<Source> {
    let info_path = settings.dir.join(DATASET_INFO);
    let entries: Option<Entries> = match files.open(&info_path) {
        Err(error) if error.is_not_found() => None,
        opened => Some(opened?.json(Reason::BadDataset)?),
    };
    if let Some(entry) = entries.as_ref().and_then(|entries| entries.get(name)) {
        let in_entry = |error: Error| error.at(format_args!("{}, entry {name:?}", info_path.display()));
        return open_entry(files, settings, hub, entry, in_entry);
    }

    let looks_like_entry = !name.contains(['/', '.']);
    let looks_like_hub_id = name.matches('/').count() == 1 && Format::of(name).is_none();
    let (folder, names) = match find_here_or_in(files, &settings.dir, name) {
        Err(error) if error.is_not_found() && looks_like_entry => {
            return Err(no_such_entry(name, &info_path, entries.as_ref()));
        }
        Err(error) if error.is_not_found() && looks_like_hub_id => find_on_hub(hub, name, settings.row_kind())
            .map_err(|hub_error| Error {
                message: format!("{error}. Taken as a hub dataset, {hub_error}"),
                ..hub_error
            })?,
        found => found?,
    };
    Source::new(
        name.to_owned(),
        folder,
        names,
        ColumnMapping::expected(settings.row_kind()),
        ColumnChoice::Detect,
        None,
    )
}

/// Returns the files of the training split of a hub dataset that has no entry.
fn find_on_hub(hub: Hub, name: &str, row_kind: RowKind) -> Result<(Folder, Vec<String>)> {
    let find =
        |split: &str| hub(&HubDataset { name: name.to_owned(), subset: None, split: split.to_owned(), folder: None });
    let error = match find("train") {
        Err(error) if row_kind == RowKind::Pair => error,
        found => return found,
    };
    // The error about a missing split lists the others. Offline, the split is only known not to be in the cache.
    if error.message.contains(&format!("{PAIRS_SPLIT:?}")) {
        find(PAIRS_SPLIT)
    } else if error.is_not_found() {
        find(PAIRS_SPLIT).or(Err(error))
    } else {
        Err(error)
    }
}

/// Opens the dataset that an entry describes. `in_entry` adds the entry's name to an error about the entry itself.
fn open_entry(
    files: &Files,
    settings: &DataSettings,
    hub: Hub,
    json: &RawValue,
    in_entry: impl Fn(Error) -> Error,
) -> Result<Source> {
    let entry: Entry = serde_json::from_str(json.get()).map_err(|cause| in_entry(bad_dataset(cause.to_string())))?;
    let mapping = entry.column_mapping(settings.row_kind()).map_err(&in_entry)?;
    let column_choice = if entry.lists_columns() { ColumnChoice::Fixed } else { ColumnChoice::PreferDefaults };
    let split = entry.split.as_deref().unwrap_or("train");

    if let Some(name) = entry.hf_hub_url {
        let wanted = HubDataset { name, subset: entry.subset, split: split.to_owned(), folder: entry.folder };
        let (folder, names) = hub(&wanted)?;
        Source::new(wanted.name, folder, names, mapping, column_choice, entry.num_samples)
    } else if let Some(file_name) = entry.file_name {
        let path = settings.dir.join(file_name);
        let (folder, names) = find_local(files, &path, split)?;
        Source::new(path.display().to_string(), folder, names, mapping, column_choice, entry.num_samples)
    } else {
        Err(in_entry(bad_dataset("has neither file_name nor hf_hub_url".to_owned())))
    }
}

/// `entries` is absent if there is no file at `info_path`.
fn no_such_entry(name: &str, info_path: &Path, entries: Option<&Entries>) -> Error {
    let info_path = info_path.display();
    let Some(entries) = entries else {
        let message = format!("{info_path}: no such file or folder, so there is no dataset {name:?}");
        return Error::invalid(Reason::NotFound, message);
    };
    let names: Vec<_> = entries.keys().map(String::as_str).collect();
    let hint = match nearest(name, names.iter().copied()) {
        Some(meant) => format!("; did you mean {meant:?}?"),
        None if (1..=MAX_LISTED).contains(&names.len()) => format!("; it has {}", names.join(", ")),
        None => String::new(),
    };
    bad_dataset(format!("{info_path}: has no dataset {name:?}{hint}"))
}

/// Looks for `name` in the working directory, and then in `dataset_dir`. If it is in neither, the error names the
/// first.
fn find_here_or_in(files: &Files, dataset_dir: &Path, name: &str) -> Result<(Folder, Vec<String>)> {
    let not_here = match find_local(files, Path::new(name), "train") {
        Err(error) if error.is_not_found() => error,
        found => return found,
    };
    match find_local(files, &dataset_dir.join(name), "train") {
        Err(error) if error.is_not_found() => Err(not_here),
        found => found,
    }
}

/// Returns the folder and the names of the files that hold `split`, where `path` is a file or a folder.
fn find_local(files: &Files, path: &Path, split: &str) -> Result<(Folder, Vec<String>)> {
    if let Ok(folder) = files.folder(path) {
        return selection::in_folder(folder, split);
    }
    let name = files.open(path)?.name;
    if Format::of(&name).is_none() {
        let message = format!("{name}: is not a kind of file that is read; save it as {SUPPORTED_EXTENSIONS}");
        return Err(Error::unsupported(message));
    }
    if split != "train" {
        return Err(bad_dataset(format!("{name}: is one file, so it has no split {split:?}")));
    }
    Ok((files.here(), vec![name]))
}
