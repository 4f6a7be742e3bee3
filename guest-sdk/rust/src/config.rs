//! The config of a run or a trainer: a builder over LLaMA-Factory's keys.

use std::fmt;
use std::path::Path;

use serde_json::{Map, Value};

use crate::{Error, Result, number};

/// A set of LLaMA-Factory's keys and their values.
///
/// The host validates the keys when a run starts or a trainer opens. `Display` gives the JSON that is sent to the host.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Config(Map<String, Value>);

/// Defines, for each key, a builder method of the same name.
macro_rules! setters {
    ($($key:ident: $type:ty,)*) => {$(
        #[doc = concat!("Sets `", stringify!($key), "`.")]
        pub fn $key(self, value: $type) -> Self {
            self.set(stringify!($key), value)
        }
    )*};
}

impl Config {
    /// Starts a config for LoRA training of a model, given by its name on the Hugging Face hub or by its folder.
    pub fn new(model_name_or_path: impl Into<Value>) -> Self {
        Self(Map::new()).model_name_or_path(model_name_or_path).set("do_train", true)
    }

    /// Parses a config from YAML or JSON text. Text that is not a mapping gives [`Error::Invalid`].
    pub fn parse(text: &str) -> Result<Self> {
        let keys = serde_saphyr::from_str_with_options(text, serde_saphyr::options! { strict_booleans: true });
        keys.map(Self)
            .map_err(|cause| Error::invalid("bad-config", format!("the config is not a YAML or JSON mapping: {cause}")))
    }

    /// Reads a config from a YAML or JSON file. A file that cannot be read or parsed gives [`Error::Invalid`].
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let shown_path = path.as_ref().display();
        let text = std::fs::read_to_string(&path).map_err(|cause| {
            Error::invalid("bad-file", format!("{shown_path}: {cause}; a folder outside the current one needs `--dir`"))
        })?;
        Self::parse(&text).map_err(|error| Error::invalid("bad-config", format!("{shown_path}: {error}")))
    }

    /// Sets any key, including those with no method of their own. [`Value::Null`] restores the key's default.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.insert(key.to_owned(), value.into());
        self
    }

    /// Returns the value that this config holds for `key`. It does not know the host's defaults.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Sets `learning_rate`.
    pub fn learning_rate(self, value: f64) -> Self {
        self.set("learning_rate", number(value))
    }

    /// Sets `num_train_epochs`.
    pub fn num_train_epochs(self, value: f64) -> Self {
        self.set("num_train_epochs", number(value))
    }

    setters! {
        model_name_or_path: impl Into<Value>,
        adapter_name_or_path: impl Into<Value>,
        dataset: impl Into<Value>,
        dataset_dir: impl Into<Value>,
        template: impl Into<Value>,
        output_dir: impl Into<Value>,
        overwrite_output_dir: bool,
        cutoff_len: u32,
        lora_rank: u32,
        lora_target: impl Into<Value>,
        per_device_train_batch_size: u32,
        gradient_accumulation_steps: u32,
        max_steps: u32,
        logging_steps: u32,
        seed: u32,
        bf16: bool,
        do_train: bool,
        stop_at_step: u32,
        device: impl Into<Value>,
        memory_budget: impl Into<Value>,
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Value::Object(self.0.clone()).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_values_replace_those_of_the_text() {
        let config = Config::parse("lora_rank: 8\nlearning_rate: 1e-4\neval_strategy: no")
            .unwrap()
            .lora_rank(4)
            .num_train_epochs(f64::NAN);
        assert_eq!(
            config.to_string(),
            r#"{"eval_strategy":"no","learning_rate":0.0001,"lora_rank":4,"num_train_epochs":"NaN"}"#
        );
    }
}
