//! Takes one key at a time out of a config, checks its value, and words the error for a wrong one.

use std::ops::RangeInclusive;

use fthost_types::{Bytes, Error, Reason, Result};
use serde_json::{Map, Value};

use crate::keys::is_supported;
use crate::value::{as_flag, as_integer, as_number, as_text};

/// The keys of a config that no setting has taken yet.
///
/// Each method removes one key and parses its value. The result is `None` if the key is absent or null, and an error
/// that names the key if the value is wrong.
pub(crate) struct Fields(pub Map<String, Value>);

impl Fields {
    /// Takes a value that `read` accepts. `expected` describes such values, for the error message.
    pub fn take<T>(&mut self, key: &str, expected: &str, read: impl FnOnce(&Value) -> Option<T>) -> Result<Option<T>> {
        debug_assert!(is_supported(key), "{key} is missing from the table of keys");
        let Some(value) = self.0.remove(key).filter(|value| !value.is_null()) else { return Ok(None) };
        match read(&value) {
            Some(parsed) => Ok(Some(parsed)),
            // `Settings::read` finds the key again at the start of this message.
            None => Err(Error::invalid(Reason::BadValue, format!("{key}: found {value}; expected {expected}"))),
        }
    }

    /// Takes a boolean that defaults to false.
    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.switch(key)?.unwrap_or(false))
    }

    /// Takes a boolean whose absence differs from false.
    pub fn switch(&mut self, key: &str) -> Result<Option<bool>> {
        self.take(key, "true or false", as_flag)
    }

    /// Takes any text, which may be empty.
    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        self.take(key, "text", as_text)
    }

    /// Takes a name or a path, which may not be empty.
    pub fn name(&mut self, key: &str) -> Result<Option<String>> {
        self.take(key, "a name or a path", |value| as_text(value).filter(|text| !text.trim().is_empty()))
    }

    /// Takes one or more names, as a list or separated by commas.
    pub fn names(&mut self, key: &str) -> Result<Option<Vec<String>>> {
        self.take(key, "a name, or names separated by commas", |value| {
            let joined = match value {
                Value::Array(items) => items.iter().map(as_text).collect::<Option<Vec<_>>>()?.join(","),
                _ => as_text(value)?,
            };
            let names: Vec<_> =
                joined.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect();
            (!names.is_empty()).then_some(names)
        })
    }

    /// Takes an integer within `range`.
    pub fn whole<T: TryFrom<i64>>(&mut self, key: &str, range: RangeInclusive<i64>) -> Result<Option<T>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.take(key, &expected, |value| {
            let integer = as_integer(value).filter(|integer| range.contains(integer))?;
            T::try_from(integer).ok()
        })
    }

    /// Takes a finite number that `valid` accepts. `expected` describes such numbers, for the error message.
    pub fn number(&mut self, key: &str, expected: &str, valid: impl FnOnce(f64) -> bool) -> Result<Option<f64>> {
        self.take(key, expected, |value| as_number(value).filter(|number| valid(*number)))
    }

    /// Takes a number above 0.
    pub fn positive(&mut self, key: &str) -> Result<Option<f64>> {
        self.number(key, "a number above 0", |number| number > 0.0)
    }

    /// Takes a number of at least 0.
    pub fn non_negative(&mut self, key: &str) -> Result<Option<f64>> {
        self.number(key, "a number of at least 0", |number| number >= 0.0)
    }

    /// Takes a number of at least 0 and below 1.
    pub fn fraction(&mut self, key: &str) -> Result<Option<f64>> {
        self.number(key, "a number of at least 0 and below 1", |number| (0.0..1.0).contains(&number))
    }

    /// Takes a size with an optional unit, such as `24GiB`.
    pub fn size(&mut self, key: &str) -> Result<Option<Bytes>> {
        self.take(key, "a size such as 512MiB or 24GiB", |value| as_text(value)?.parse().ok())
    }

    /// Takes one of the names in `choices`, and returns the value that is paired with that name.
    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        self.take(key, &format!("one of the supported values: {}", names.join(", ")), |value| {
            // PyYAML reads an unquoted `no` as false.
            let text = if *value == Value::Bool(false) { "no".to_owned() } else { as_text(value)? };
            choices.iter().find(|(name, _)| *name == text).map(|(_, choice)| *choice)
        })
    }
}
