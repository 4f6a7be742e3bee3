use std::fmt;

use fthost_types::{Bytes, Error, Reason, Result};
use serde_json::{Map, Value};

/// The longest config text.
pub const MAX_CONFIG: Bytes = Bytes::mib(1);

/// A config's keys and values, not yet judged. It displays as JSON.
#[derive(Clone, Debug, Default)]
pub struct Document(pub(crate) Map<String, Value>);

impl Document {
    /// Reads YAML, and so JSON too.
    pub fn parse(text: &str) -> Result<Self> {
        if Bytes::from(text.len()) > MAX_CONFIG {
            return Err(Error::invalid(
                Reason::TooLarge,
                format!("the config is larger than the limit of {MAX_CONFIG}"),
            ));
        }
        match parse_yaml(text) {
            Ok(Value::Object(keys)) => Ok(Self(keys)),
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

    pub fn insert(&mut self, key: &str, value: Value) {
        self.0.insert(key.to_owned(), value);
    }

    /// Removes what only the training loop reads.
    pub fn drop_loop_keys(&mut self) {
        crate::keys::take_loop_keys(&mut self.0);
    }

    /// Applies a `key=value` argument. Its value is YAML where it parses, and text otherwise.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let Some((key, text)) = assignment.split_once('=') else {
            return Err(Error::invalid(Reason::BadConfig, format!("{assignment:?}: expected key=value")));
        };
        let value = match parse_yaml(text) {
            // A sentence with a colon or a `#` in it is still a sentence.
            Ok(Value::Object(_)) if !text.starts_with('{') => text.into(),
            Ok(Value::String(_)) if !text.starts_with(['"', '\'']) => text.into(),
            // `1.10` may be a name. Keys that want a number read one from text.
            Ok(Value::Number(_)) => text.into(),
            Ok(value) => value,
            Err(_) => text.into(),
        };
        self.0.insert(key.trim().to_owned(), value);
        Ok(())
    }
}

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
        f.write_str(&serde_json::to_string(&self.0).map_err(|_| fmt::Error)?)
    }
}
