//! Which of a folder's or a hub dataset's files hold the rows that are wanted.

use fthost_files::Folder;
use fthost_protocol::Result;
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use crate::formats::{ENDINGS, Format};
use crate::{HubDataset, bad_dataset};

const NOT_DATA: [&str; 5] =
    ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json"];
const SPLITS: [&[&str]; 3] =
    [&["train", "training"], &["validation", "valid", "val", "dev"], &["test", "testing", "eval", "evaluation"]];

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
        folder.open_if_present("dataset_dict.json")?.map(|file| file.json::<Splits>("bad-dataset")).transpose()?;
    match listed.map(|listed| listed.splits) {
        Some(splits) if splits.iter().any(|name| name == split) => folder = folder.join(split),
        None if split == "train" => {}
        splits => {
            let splits = splits.unwrap_or_else(|| vec!["train".to_owned()]);
            return Err(bad_dataset(format!("{folder}: has no split {split:?}; it has {splits:?}")));
        }
    }
    let names = match folder.open_if_present("state.json")? {
        Some(state) => state.json::<State>("bad-dataset")?._data_files.into_iter().map(|file| file.filename).collect(),
        None => Vec::from_iter(folder.list()?.into_iter().filter(|name| is_data(name))),
    };
    match names.iter().find(|name| Format::of(name) != Format::of(&names[0])) {
        _ if names.is_empty() => Err(bad_dataset(format!("{folder}: has no file of rows; expected {ENDINGS}"))),
        Some(other) => {
            Err(bad_dataset(format!("{folder}: has both {} and {other}; expected files of one kind", names[0])))
        }
        None => Ok((folder, names)),
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn matches(pattern: &str, path: &str) -> bool {
    let wild = regex::escape(pattern).replace(r"\*\*/", "(?:.+/)?").replace(r"\*\*", ".+").replace(r"\*", "[^/]*");
    Regex::new(&format!("^{}$", wild.replace(r"\?", "."))).is_ok_and(|pattern| pattern.is_match(path))
}

impl HubDataset {
    /// Among all the repository's files: those that its card names, or else those whose names say the split.
    pub fn select(&self, card: &Value, mut paths: Vec<String>) -> Result<Vec<String>> {
        let wrong = |found: String| bad_dataset(format!("{}: {found}", self.name));
        let (configs, split) = (card["configs"].as_array().filter(|_| self.folder.is_none()), self.split.as_str());
        let is_wanted = |config: &&Value| match &self.subset {
            Some(subset) => config["config_name"] == **subset,
            None => {
                config["default"] == true
                    || config["config_name"] == "default"
                    || configs.is_some_and(|all| all.len() == 1)
            }
        };
        let config = configs.map(|all| {
            let names: Vec<_> = all.iter().filter_map(|config| config["config_name"].as_str()).collect();
            all.iter().find(is_wanted).ok_or_else(|| wrong(format!("set `subset` to one of {names:?}")))
        });
        let config = config.transpose()?.unwrap_or(&Value::Null);
        paths.retain(|path| is_data(path));
        paths.sort();

        if config["data_files"].is_null() {
            let within = config["data_dir"]
                .as_str()
                .or(self.folder.as_deref())
                .or(self.subset.as_deref().filter(|_| configs.is_none()));
            let within = within.map(|folder| format!("{}/", folder.trim_end_matches('/'))).unwrap_or_default();
            let says = |path: &str, names: &[&str]| {
                let words = names.iter().map(|name| regex::escape(name)).collect::<Vec<_>>().join("|");
                Regex::new(&format!("(^|[-._ 0-9/])({words})[-._ 0-9/]"))
                    .is_ok_and(|word| word.is_match(&path[within.len()..]))
            };
            paths.retain(|path| path.starts_with(&within));
            if split != "train" || paths.iter().any(|path| says(path, &SPLITS.concat())) {
                paths.retain(|path| says(path, SPLITS.iter().find(|names| names[0] == split).unwrap_or(&&[split][..])));
            }
        } else {
            let of_split =
                list(&config["data_files"]).iter().filter(|files| files["split"].as_str().unwrap_or("train") == split);
            let patterns: Vec<_> =
                of_split.flat_map(|files| list(files.get("path").unwrap_or(files))).filter_map(Value::as_str).collect();
            let within = config["data_dir"].as_str().map(|folder| format!("{folder}/")).unwrap_or_default();
            paths.retain(|path| patterns.iter().any(|pattern| matches(&format!("{within}{pattern}"), path)));
        }
        let best = paths.iter().filter_map(|path| Format::of(path)).min();
        paths.retain(|path| Format::of(path) == best);
        if paths.is_empty() {
            return Err(wrong(format!(
                "has no file of rows for the split {split:?}; a dataset's own script is never run"
            )));
        }
        Ok(paths)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_hub_datasets_files_follow_its_card_or_their_names() {
        let all = "README.md dataset_infos.json data/train-0.parquet data/train_sft-0.parquet data/test-0.parquet \
                   fr/a.jsonl fr/b.jsonl";
        let select = |card: &Value, subset: Option<&str>, split: &str| {
            let wanted =
                HubDataset { name: "a/b".into(), subset: subset.map(Into::into), split: split.into(), folder: None };
            wanted
                .select(card, all.split_whitespace().map(Into::into).collect())
                .map_or_else(|error| error.message, |paths| paths.join(" "))
        };
        let card = json!({ "configs": [
            { "config_name": "en", "data_files": [{ "split": "train", "path": "data/train-*" }] },
            { "config_name": "french", "data_files": "fr/*.jsonl" },
        ]});
        assert_eq!(select(&card, Some("en"), "train"), "data/train-0.parquet");
        assert_eq!(select(&card, Some("french"), "train"), "fr/a.jsonl fr/b.jsonl");
        assert!(select(&card, None, "train").contains("one of [\"en\", \"french\"]"));
        assert!(select(&card, Some("en"), "test").contains("no file of rows"));
        assert_eq!(select(&Value::Null, None, "test"), "data/test-0.parquet");
        assert_eq!(select(&Value::Null, Some("fr"), "train"), "fr/a.jsonl fr/b.jsonl");
    }
}
