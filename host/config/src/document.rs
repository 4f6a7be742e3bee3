//! A config as it was written: YAML or JSON text, and `key=value` overrides, parsed but not yet validated.

use std::fmt;

use fthost_types::{Bytes, Error, Reason, Result};
use serde_json::{Map, Value};

use crate::keys;

/// The size limit of a config's text.
pub const MAX_CONFIG: Bytes = Bytes::mib(1);

/// A config's keys and values, before any of them is validated. It displays as JSON.
#[derive(Clone, Debug, Default)]
pub struct Document(pub(crate) Map<String, Value>);

impl Document {
    /// Parses a config in YAML, and so also one in JSON. Empty text is an empty config.
    pub fn parse(text: &str) -> Result<Self> {
        if Bytes::from(text.len()) > MAX_CONFIG {
            let message = format!("the config is larger than the limit of {MAX_CONFIG}");
            return Err(Error::invalid(Reason::TooLarge, message));
        }
        match parse_yaml(text) {
            Ok(Value::Object(config)) => Ok(Self(config)),
            Ok(Value::Null) => Ok(Self::default()),
            Ok(_) => {
                Err(Error::invalid(Reason::BadConfig, "the config is not a mapping; expected lines of `key: value`"))
            }
            Err(cause) => {
                Err(Error::invalid(Reason::BadConfig, format!("the config is not valid YAML or JSON: {cause}")))
            }
        }
    }

    /// Returns the value of a key, unless it is absent or null.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// Sets `key` to `value`, in place of any earlier value.
    pub fn insert(&mut self, key: &str, value: Value) {
        self.0.insert(key.to_owned(), value);
    }

    /// Removes the keys that only fthost's own training loop reads, such as `learning_rate` and `save_steps`.
    pub fn drop_loop_keys(&mut self) {
        keys::take_loop_keys(&mut self.0);
    }

    /// Applies a `key=value` argument from the command line. The value is YAML where it parses, and text otherwise.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let Some((key, text)) = assignment.split_once('=') else {
            return Err(Error::invalid(Reason::BadConfig, format!("{assignment:?}: expected key=value")));
        };
        let value = match parse_yaml(text) {
            // YAML takes a colon for a mapping and `#` for a comment, but an unquoted sentence must stay whole.
            Ok(Value::Object(_)) if !text.starts_with('{') => text.into(),
            Ok(Value::String(_)) if !text.starts_with(['"', '\'']) => text.into(),
            // `1.10` may be a name, which must not become `1.1`. Keys that take a number also parse one from text.
            Ok(Value::Number(_)) => text.into(),
            Ok(value) => value,
            Err(_) => text.into(),
        };
        self.0.insert(key.trim().to_owned(), value);
        Ok(())
    }
}

/// Parses YAML under limits on its expanded size, so that nested aliases cannot exhaust the memory.
fn parse_yaml(text: &str) -> Result<Value, serde_saphyr::Error> {
    // `no` and `on` stay text: they are values of `eval_strategy` and possible names of datasets.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! { max_nodes: 10_000, max_events: 40_000, max_total_scalar_bytes: 2 << 20 },
    };
    serde_saphyr::from_str_with_options(text, options)
}

impl fmt::Display for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let json = serde_json::to_string(&self.0).map_err(|_| fmt::Error)?;
        f.write_str(&json)
    }
}
