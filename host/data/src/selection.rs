//! Selects the files that hold a split's rows, among those of a local folder or, in `hub`, of a dataset on the hub.

mod hub;

use fthost_files::Folder;
use fthost_types::{Reason, Result};
use serde::Deserialize;

pub use self::hub::{Hub, HubDataset};
use crate::bad_dataset;
use crate::formats::{Format, SUPPORTED_EXTENSIONS};

/// These JSON files describe a dataset, and hold no rows.
const METADATA_FILES: [&str; 5] =
    ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json"];

/// The `dataset_dict.json` that `save_to_disk` writes beside a folder for each split.
#[derive(Deserialize)]
struct Splits {
    splits: Vec<String>,
}

/// The `state.json` that `save_to_disk` writes in a split's folder.
#[derive(Deserialize)]
struct State {
    _data_files: Vec<File>,
}

#[derive(Deserialize)]
struct File {
    filename: String,
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn is_data_file(path: &str) -> bool {
    let is_hidden = path.split('/').any(|part| part.starts_with(['.', '_', '~']));
    Format::of(path).is_some() && !is_hidden && !METADATA_FILES.contains(&file_name(path))
}

/// Returns the subfolder that `save_to_disk` made for `split`. Any other folder is itself the split `train`.
fn split_folder(folder: Folder, split: &str) -> Result<Folder> {
    let splits = match folder.open_if_present("dataset_dict.json")? {
        Some(file) => file.json::<Splits>(Reason::BadDataset)?.splits,
        None if split == "train" => return Ok(folder),
        None => vec!["train".to_owned()],
    };
    if !splits.iter().any(|name| name == split) {
        return Err(bad_dataset(format!("{folder}: has no split {split:?}; it has {splits:?}")));
    }
    Ok(folder.join(split))
}

/// Returns the files that `save_to_disk` lists for `split`, or else all the folder's data files, as LLaMA-Factory does.
pub fn in_folder(folder: Folder, split: &str) -> Result<(Folder, Vec<String>)> {
    let folder = split_folder(folder, split)?;
    let names: Vec<String> = match folder.open_if_present("state.json")? {
        Some(file) => {
            let state: State = file.json(Reason::BadDataset)?;
            state._data_files.into_iter().map(|file| file.filename).collect()
        }
        None => folder.list()?.into_iter().filter(|name| is_data_file(name)).collect(),
    };
    let Some(first) = names.first() else {
        return Err(bad_dataset(format!("{folder}: has no file of rows; expected {SUPPORTED_EXTENSIONS}")));
    };
    if let Some(other) = names.iter().find(|name| Format::of(name) != Format::of(first)) {
        return Err(bad_dataset(format!("{folder}: has both {first} and {other}; expected files of one kind")));
    }
    Ok((folder, names))
}
