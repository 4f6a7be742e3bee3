//! A JSON object of settings, as transformers and PEFT save them.

use std::cell::RefCell;

use fthost_files::{InputFile, MAX_SETTINGS_FILE, read_text};
use fthost_types::{Error, Result};
use indexmap::IndexSet;
use regex::Regex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::bad_model;

/// A JSON object whose keys are read one at a time. A null value counts as absent.
pub struct JsonSettings {
    pub values: Map<String, Value>,
    /// Every key that was read so far, with its value.
    pub keys_read: RefCell<Map<String, Value>>,
    /// A sentence for each unsupported setting that was found so far, so that all can be named at once.
    /// A setting that is read for each layer is named only once.
    unsupported: RefCell<IndexSet<String>>,
}

impl JsonSettings {
    pub fn new(values: Map<String, Value>) -> Self {
        Self { values, keys_read: RefCell::default(), unsupported: RefCell::default() }
    }

    /// Reads a file. Python writes a bare `Infinity` or `NaN`, which is not JSON, so those are read as strings.
    pub fn read(input: &InputFile) -> Result<Self> {
        let text = read_text(&input.file, &input.name, MAX_SETTINGS_FILE)?;
        let parse = |text: &str| {
            // The pattern matches whole strings too, so that it leaves the words inside them alone.
            let words = Regex::new(r#""((?:[^"\\]|\\.)*)"|(-?Infinity|NaN)"#).map_err(|cause| cause.to_string())?;
            serde_json::from_str(&words.replace_all(text, r#""$1$2""#)).map_err(|cause| cause.to_string())
        };
        parse(&text).map(Self::new).map_err(|cause| bad_model(format!("{}: {cause}", input.name)))
    }

    /// Formats the settings as Python would, with `Infinity` bare unless they use transformers 5's `__float__`.
    pub fn text(&self) -> String {
        let text = format!("{:#}\n", Value::Object(self.values.clone()));
        if text.contains("__float__") {
            return text;
        }
        text.replace("\"Infinity\"", "Infinity").replace("\"-Infinity\"", "-Infinity")
    }

    /// Reads a key that may be absent, and records it in `keys_read`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        self.keys_read.borrow_mut().insert(key.to_owned(), value.clone());
        serde::Deserialize::deserialize(value).map_err(|cause| bad_model(format!("{key}: {cause}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| bad_model(format!("{key} is missing")))
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// Reads a number from 1 to `limit`. Without a `default`, the key is required.
    pub fn size(&self, key: &str, default: Option<usize>, limit: usize) -> Result<usize> {
        let size = match self.get(key)?.or(default) {
            Some(size) => size,
            None => self.require(key)?,
        };
        if !(1..=limit).contains(&size) {
            return Err(bad_model(format!("{key}: found {size}; expected 1 to {limit}")));
        }
        Ok(size)
    }

    /// Notes `key` as unsupported, unless it is absent or has one of the `supported` values.
    pub(crate) fn expect<T: DeserializeOwned + Serialize + PartialEq>(&self, key: &str, supported: &[T]) -> Result<()> {
        if self.get::<T>(key)?.is_some_and(|found| !supported.contains(&found)) {
            let mut sentence = format!("{key}: {} is not supported", self.values[key]);
            if let Some(usual) = supported.first().and_then(|usual| serde_json::to_string(usual).ok()) {
                sentence += &format!("; {usual} is");
            }
            self.note_unsupported(sentence);
        }
        Ok(())
    }

    pub(crate) fn note_unsupported(&self, sentence: String) {
        self.unsupported.borrow_mut().insert(sentence);
    }

    /// Refuses all the settings that were noted as unsupported.
    pub(crate) fn check_supported(&self) -> Result<()> {
        let found = self.unsupported.borrow();
        if found.is_empty() {
            Ok(())
        } else {
            Err(Error::unsupported(Vec::from_iter(found.iter().map(String::as_str)).join(". ")))
        }
    }
}
