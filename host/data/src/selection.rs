//! Which of a folder's files hold the rows that are wanted. The `hub` module answers that for a hub dataset.

mod hub;

use fthost_files::Folder;
use fthost_types::{Reason, Result};
use serde::Deserialize;

use crate::bad_dataset;
use crate::formats::{Format, SUPPORTED_EXTENSIONS};

const NOT_DATA: [&str; 5] =
    ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json"];

fn is_data(path: &str) -> bool {
    let is_hidden = path.split('/').any(|part| part.starts_with(['.', '_', '~']));
    Format::of(path).is_some() && !is_hidden && !NOT_DATA.contains(&path.rsplit('/').next().unwrap_or(path))
}

/// All of its files, as in LLaMA-Factory, or those that `save_to_disk` lists for `split`.
pub fn in_folder(mut folder: Folder, split: &str) -> Result<(Folder, Vec<String>)> {
    #[derive(Deserialize)]
    struct Splits {
        splits: Vec<String>,
    }
    #[derive(Deserialize)]
    struct State {
        _data_files: Vec<File>,
    }
    #[derive(Deserialize)]
    struct File {
        filename: String,
    }
    let listed =
        folder.open_if_present("dataset_dict.json")?.map(|file| file.json::<Splits>(Reason::BadDataset)).transpose()?;
    match listed.map(|listed| listed.splits) {
        Some(splits) if splits.iter().any(|name| name == split) => folder = folder.join(split),
        None if split == "train" => {}
        splits => {
            let splits = splits.unwrap_or_else(|| vec!["train".to_owned()]);
            return Err(bad_dataset(format!("{folder}: has no split {split:?}; it has {splits:?}")));
        }
    }
    let names = match folder.open_if_present("state.json")? {
        Some(state) => {
            state.json::<State>(Reason::BadDataset)?._data_files.into_iter().map(|file| file.filename).collect()
        }
        None => Vec::from_iter(folder.list()?.into_iter().filter(|name| is_data(name))),
    };
    match names.iter().find(|name| Format::of(name) != Format::of(&names[0])) {
        _ if names.is_empty() => {
            Err(bad_dataset(format!("{folder}: has no file of rows; expected {SUPPORTED_EXTENSIONS}")))
        }
        Some(other) => {
            Err(bad_dataset(format!("{folder}: has both {} and {other}; expected files of one kind", names[0])))
        }
        None => Ok((folder, names)),
    }
}
