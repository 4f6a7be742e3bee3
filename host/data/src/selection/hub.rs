//! Selects the files of a hub dataset that hold a split's rows, by the rules of Python's `datasets` package.
//!
//! The dataset card, which is the YAML header of the README, may give glob patterns for each split. Otherwise the
//! patterns follow from the files' names.

use std::collections::BTreeMap;

use fthost_files::Folder;
use fthost_types::{Error, Result};
use globset::GlobBuilder;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{METADATA_FILES, file_name};
use crate::bad_dataset;
use crate::formats::{Format, SUPPORTED_EXTENSIONS};

/// What follows `data/<split>` in the name of a shard that `push_to_hub` wrote.
const SHARD_SUFFIX: &str = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*";
/// The words in a path that put a file into each of the usual splits.
const SPLIT_KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
/// In these patterns `KEY` stands for a keyword, and `SEP` for a character that ends a word.
const KEYWORD_IN_FOLDER: [&str; 4] = ["**/KEY/**", "**/KEYSEP*/**", "**/*SEPKEY/**", "**/*SEPKEYSEP*/**"];
const KEYWORD_IN_FILE: [&str; 2] = ["**/KEYSEP*", "**/*SEPKEYSEP*"];
const SEPARATOR: &str = "[-._ 0-9]";
/// `datasets` reads files in these compressions, and fthost does not.
const OTHER_COMPRESSIONS: [&str; 6] = [".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip"];
/// The keys of a card's config that choose files or only describe them. The others tell `datasets` how to parse.
const KNOWN_CONFIG_KEYS: [&str; 6] = ["config_name", "data_files", "data_dir", "default", "description", "version"];

/// Each split's name, with the glob patterns of its files.
type SplitPatterns = BTreeMap<String, Vec<String>>;

/// One split of a dataset on the Hugging Face hub, as an entry of `dataset_info.json` names it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HubDataset {
    pub name: String,
    pub subset: Option<String>,
    pub split: String,
    pub folder: Option<String>,
}

/// A function that downloads a dataset's files if they are not cached, and returns their folder and their names in it.
pub type Hub<'a> = &'a dyn Fn(&HubDataset) -> Result<(Folder, Vec<String>)>;

impl HubDataset {
    /// Chooses the split's files among the `paths` of all the repository's files, in the order of `datasets`.
    /// `dataset_card` is the YAML header of its README.
    pub fn select(&self, dataset_card: &Value, mut paths: Vec<String>, notice: impl Fn(String)) -> Result<Vec<String>> {
        paths.sort();
        let notice = |text: String| notice(format!("{}: {text}", self.name));
        self.select_in(dataset_card, &paths, notice).map_err(|error| error.at(&self.name))
    }

    fn select_in(&self, dataset_card: &Value, paths: &[String], notice: impl Fn(String)) -> Result<Vec<String>> {
        let config = self.config(dataset_card)?;
        if paths.iter().any(|path| path == ".huggingface.yaml") {
            notice("its .huggingface.yaml is ignored; check the rows with `fthost data`".to_owned());
        }
        if let Some(keys) = config.as_object() {
            for key in keys.keys().filter(|key| !KNOWN_CONFIG_KEYS.contains(&key.as_str())) {
                notice(format!("its card sets `{key}`, which is ignored; check the rows with `fthost data`"));
            }
        }

        // A dataset that once had a script has no configs, and often a folder for each subset.
        let subset_folder = self.subset.as_deref().filter(|subset| config.is_null() && *subset != "default");
        let folder = config["data_dir"].as_str().or(self.folder.as_deref()).or(subset_folder).unwrap_or_default();
        let prefix: String = components(folder).map(|part| format!("{part}/")).collect();
        let inside = paths.iter().filter_map(|path| path.strip_prefix(&prefix));
        let candidates: Vec<_> = inside.filter(|path| format_of(path).is_some()).collect();

        let splits = match &config["data_files"] {
            Value::Null => self.patterns_from_names(&candidates)?,
            data_files => patterns_from_dataset_card(data_files)?,
        };
        let mut selected = Vec::new();
        let patterns = splits.get(&self.split).map(Vec::as_slice).unwrap_or_default();
        for pattern in patterns {
            let found = resolve(pattern, &candidates)?;
            if found.is_empty() && !pattern.contains(['*', '?', '[']) {
                let message =
                    format!("its card names {prefix}{pattern}, which is missing or is not {SUPPORTED_EXTENSIONS}");
                return Err(bad_dataset(message));
            }
            selected.extend(found);
        }
        let Some(format) = most_common_format(&selected) else {
            let others: Vec<_> = splits.keys().filter(|split| **split != self.split).collect();
            let hint = if others.is_empty() { String::new() } else { format!(" (it has the splits {others:?})") };
            return Err(bad_dataset(format!(
                "has no file of rows for the split {:?}{hint}; a dataset's own script is never run",
                self.split
            )));
        };

        let (kept, left_out): (Vec<_>, Vec<_>) = selected.into_iter().partition(|path| format_of(path) == Some(format));
        if let Some(first) = left_out.first() {
            let count = left_out.len();
            notice(format!("{count} of the split's files are in another format and are left out, such as {first}"));
        }
        if let Some(unreadable) = kept.iter().find(|path| Format::of(path).is_none()) {
            return Err(Error::unsupported(format!(
                "{prefix}{unreadable}: its compression is not read; download the dataset, unpack it, and name the folder"
            )));
        }
        Ok(kept.into_iter().map(|path| format!("{prefix}{path}")).collect())
    }

    /// Returns the entry of the dataset card's `configs` that applies. That is null if there are none, or if `folder`
    /// overrules them.
    fn config<'c>(&self, dataset_card: &'c Value) -> Result<&'c Value> {
        let configs = dataset_card["configs"].as_array().filter(|configs| !configs.is_empty() && self.folder.is_none());
        let Some(configs) = configs else { return Ok(&Value::Null) };
        let is_wanted = |config: &&Value| match &self.subset {
            Some(subset) => text(&config["config_name"]) == *subset,
            None => config["default"] == true || config["config_name"] == "default" || configs.len() == 1,
        };
        let matching: Vec<_> = configs.iter().filter(is_wanted).collect();
        let [config] = matching[..] else {
            let names: Vec<_> = configs.iter().map(|config| text(&config["config_name"])).collect();
            return Err(bad_dataset(format!("set `subset` to one of {names:?}")));
        };
        Ok(config)
    }

    /// Infers the patterns of all splits from the files' names. The first rule that finds a file decides: names of
    /// shards, keywords in folder names, keywords in file names, or else all files as the split `train`.
    fn patterns_from_names(&self, paths: &[&str]) -> Result<SplitPatterns> {
        let mut splits = SplitPatterns::new();
        for shard in resolve(&format!("data/*{SHARD_SUFFIX}"), paths)? {
            let stem = shard.strip_prefix("data/").and_then(|name| name.rsplit_once("-of-"));
            if let Some((split, _)) = stem.and_then(|(stem, _)| stem.rsplit_once('-')) {
                splits.insert(split.to_owned(), vec![format!("data/{}{SHARD_SUFFIX}", globset::escape(split))]);
            }
        }
        if !splits.is_empty() {
            return Ok(splits);
        }

        // `datasets` knows only the usual splits here. Any other that is asked for is found by its own name.
        let own_name = [self.split.as_str()];
        let is_usual = SPLIT_KEYWORDS.iter().any(|(split, _)| *split == self.split);
        let keywords = if is_usual { &SPLIT_KEYWORDS[..] } else { &[(own_name[0], &own_name[..])] };
        for templates in [&KEYWORD_IN_FOLDER[..], &KEYWORD_IN_FILE] {
            for (split, words) in keywords {
                let mut patterns = Vec::new();
                for word in *words {
                    for template in templates {
                        let pattern = template.replace("SEP", SEPARATOR).replace("KEY", &globset::escape(word));
                        if !resolve(&pattern, paths)?.is_empty() {
                            patterns.push(pattern);
                        }
                    }
                }
                if !patterns.is_empty() {
                    splits.insert((*split).to_owned(), patterns);
                }
            }
            if !splits.is_empty() {
                return Ok(splits);
            }
        }
        Ok([("train".to_owned(), vec!["**".to_owned()])].into())
    }
}

/// `data_files` is a pattern, a list of patterns, or a list of `{split, path}`, whose `path` is one of the first two.
fn patterns_from_dataset_card(data_files: &Value) -> Result<SplitPatterns> {
    let mut splits = SplitPatterns::new();
    for entry in one_or_many(data_files) {
        let split = entry.get("split").map_or_else(|| "train".to_owned(), text);
        for pattern in one_or_many(entry.get("path").unwrap_or(entry)) {
            let pattern = pattern
                .as_str()
                .ok_or_else(|| bad_dataset(format!("its card has {pattern} in data_files; expected a path")))?;
            splits.entry(split.clone()).or_default().push(pattern.to_owned());
        }
    }
    Ok(splits)
}

/// Returns the paths that `pattern` matches. Hidden files, `__special__` folders and metadata match only if it names
/// them.
fn resolve<'p>(pattern: &str, paths: &[&'p str]) -> Result<Vec<&'p str>> {
    // Older cards write `**.json` for `**/*.json`.
    let widen = |part: &str| match part.strip_prefix("**") {
        Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
        _ => part.to_owned(),
    };
    let normalize_folder_name = components(pattern).map(widen).collect::<Vec<_>>().join("/");
    // Braces are no wildcards in Python.
    let glob = GlobBuilder::new(&normalize_folder_name.replace('{', "\\{").replace('}', "\\}"))
        .literal_separator(true)
        .build();
    let glob = glob.map_err(|cause| bad_dataset(format!("the pattern {pattern:?}: {}", cause.kind())))?;
    let matcher = glob.compile_matcher();

    let hidden_parts = |path: &str| path.split('/').filter(|part| part.starts_with('.')).count();
    let special_folders = |path: &str| path.rsplit('/').skip(1).filter(|part| part.starts_with("__")).count();
    let is_requested = |path: &str| {
        let is_metadata =
            METADATA_FILES.contains(&file_name(path)) && file_name(path) != file_name(&normalize_folder_name);
        !is_metadata
            && hidden_parts(path) == hidden_parts(&normalize_folder_name)
            && special_folders(path) == special_folders(&normalize_folder_name)
    };
    Ok(paths.iter().copied().filter(|path| matcher.is_match(path) && is_requested(path)).collect())
}

/// Returns the format of a data file, even if it has a compression that fthost does not read.
fn format_of(path: &str) -> Option<Format> {
    Format::of(OTHER_COMPRESSIONS.iter().find_map(|ending| path.strip_suffix(ending)).unwrap_or(path))
}

/// Returns the format of the most common file extension. A tie goes to Parquet, then to JSON, then to CSV.
fn most_common_format(paths: &[&str]) -> Option<Format> {
    let mut counts = BTreeMap::new();
    for path in paths {
        let ending = path.rsplit('.').find(|ending| Format::of(&format!(".{ending}")).is_some());
        *counts.entry(ending?.to_lowercase()).or_insert(0) += 1;
    }
    let preference = |ending: &str| ["csv", "json", "jsonl", "parquet"].iter().position(|known| *known == ending);
    let (ending, _) = counts.into_iter().max_by_key(|(ending, count)| (*count, preference(ending)))?;
    Format::of(&format!(".{ending}"))
}

fn components(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|part| !["", "."].contains(part))
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Returns a value as a name. YAML reads a name such as `2023` as a number.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use serde_json::json;

    use super::*;

    /// Returns the chosen files followed by any notices, or else the error's message.
    fn select(files: &str, dataset_card: &Value, subset: Option<&str>, split: &str) -> String {
        let dataset =
            HubDataset { name: "a/b".into(), subset: subset.map(Into::into), split: split.into(), folder: None };
        let notices = RefCell::new(Vec::new());
        let paths = files.split_whitespace().map(Into::into).collect();
        match dataset.select(dataset_card, paths, |text| notices.borrow_mut().push(text)) {
            Ok(chosen) => [chosen, notices.into_inner()].concat().join(" "),
            Err(error) => error.message,
        }
    }

    #[test]
    fn without_a_dataset_card_the_file_names_decide_the_splits() {
        let shards = "data/train-00000-of-00001.parquet data/train_prefs-00000-of-00001-ab12.parquet extra/train.json";
        for (files, split, expected) in [
            (shards, "train", "data/train-00000-of-00001.parquet"),
            (shards, "train_prefs", "data/train_prefs-00000-of-00001-ab12.parquet"),
            ("train/a.jsonl test/train_like.jsonl train.jsonl", "train", "train/a.jsonl"),
            ("my_train.csv train2.csv constraint.csv dev.csv", "train", "train2.csv my_train.csv"),
            ("my_train.csv dev.csv", "validation", "dev.csv"),
            ("b.json _a.json .c.json __x__/d.json dataset_infos.json eval.py", "train", "_a.json b.json"),
            ("train.json extra_0.json", "extra", "extra_0.json"),
        ] {
            assert_eq!(select(files, &Value::Null, None, split), expected);
        }
        assert!(select(shards, &Value::Null, None, "test").contains(r#"the splits ["train", "train_prefs"]"#));
        assert_eq!(select("en/a.jsonl fr/a.jsonl", &Value::Null, Some("fr"), "train"), "fr/a.jsonl");
        assert_eq!(select("a.jsonl", &Value::Null, Some("default"), "train"), "a.jsonl");
    }

    #[test]
    fn the_patterns_of_a_dataset_card_resolve_in_their_order() {
        let files = "d/a1.json d/a2.json d/b1.json d/x/a3.json d/.h.json d/{a}.json d/config.json";
        for (data_files, expected) in [
            (json!("./d/a*"), "d/a1.json d/a2.json"),
            (json!(["d/b1.json", "d/a?.json", "none/*"]), "d/b1.json d/a1.json d/a2.json"),
            (json!("d/[!a][0-9].json"), "d/b1.json"),
            (json!("**/a[13].json"), "d/a1.json d/x/a3.json"),
            (json!("d/**"), "d/a1.json d/a2.json d/b1.json d/x/a3.json d/{a}.json"),
            (json!(["d/.h.json", "d/config.json", "d/{a}.json"]), "d/.h.json d/config.json d/{a}.json"),
            (json!([{ "split": "test", "path": "d/a*" }, { "split": "train", "path": ["d/b*"] }]), "d/b1.json"),
        ] {
            let dataset_card = json!({ "configs": [{ "config_name": "only", "data_files": data_files }] });
            assert_eq!(select(files, &dataset_card, None, "train"), expected);
        }
    }

    #[test]
    fn a_subset_chooses_its_config() {
        let files = "en/train.json en/test.json 2023/a.json";
        let dataset_card = json!({ "configs": [
            { "config_name": "en", "data_dir": "./en/" },
            { "config_name": 2023, "data_dir": "2023", "data_files": "*.json" },
        ]});
        assert_eq!(select(files, &dataset_card, Some("en"), "train"), "en/train.json");
        assert_eq!(select(files, &dataset_card, Some("2023"), "train"), "2023/a.json");
        assert!(select(files, &dataset_card, None, "train").contains(r#"one of ["en", "2023"]"#));
    }

    #[test]
    fn no_file_of_a_split_is_left_out_in_silence() {
        let mixed = select("a.jsonl b.jsonl c.parquet", &Value::Null, None, "train");
        assert!(mixed.starts_with("a.jsonl b.jsonl a/b: 1 of") && mixed.ends_with("c.parquet"), "{mixed}");
        assert!(select("a.jsonl b.jsonl.zst", &Value::Null, None, "train").contains("b.jsonl.zst: its compression"));
        let dataset_card = json!({ "configs": [{ "config_name": "x", "data_files": ["a.csv", "b.csv"], "sep": ";" }] });
        assert!(select("a.csv", &dataset_card, None, "train").contains("its card names b.csv, which is missing"));
        assert!(select("a.csv b.csv", &dataset_card, None, "train").contains("its card sets `sep`"));
    }
}
