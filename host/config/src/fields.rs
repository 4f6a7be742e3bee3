//! Reads single values, as people write them: `1e-4` or `"1e-4"`, `yes` or `true`, a list or a comma list.

use std::ops::RangeInclusive;

use fthost_types::{Bytes, Error, Reason, Result};
use serde_json::{Map, Value};

pub(crate) fn as_flag(value: &Value) -> Option<bool> {
    match value {
        Value::Bool(flag) => Some(*flag),
        Value::String(text) => match text.trim().to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        },
        _ => value.as_u64().filter(|number| *number <= 1).map(|number| number == 1),
    }
}

pub(crate) fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| number.is_finite())
}

fn as_integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| as_number(value).filter(|n| n.fract() == 0.0 && n.abs() < 9e15).map(|n| n as i64))
}

pub(crate) fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// The keys that no setting has taken yet. A null counts as absent.
pub(crate) struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn take<T>(&mut self, key: &str, expected: &str, read: impl FnOnce(&Value) -> Option<T>) -> Result<Option<T>> {
        debug_assert!(crate::keys::is_supported(key), "{key} is missing from the table of keys");
        let Some(value) = self.0.remove(key).filter(|value| !value.is_null()) else { return Ok(None) };
        let wrong = || Error::invalid(Reason::BadValue, format!("{key}: found {value}; expected {expected}"));
        read(&value).map(Some).ok_or_else(wrong)
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.switch(key)?.unwrap_or(false))
    }

    /// A flag whose absence differs from false.
    pub fn switch(&mut self, key: &str) -> Result<Option<bool>> {
        self.take(key, "true or false", as_flag)
    }

    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        self.take(key, "text", as_text)
    }

    /// Text that names something, so it cannot be empty.
    pub fn name(&mut self, key: &str) -> Result<Option<String>> {
        self.take(key, "a name or a path", |value| as_text(value).filter(|text| !text.trim().is_empty()))
    }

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

    pub fn whole<T: TryFrom<i64>>(&mut self, key: &str, range: RangeInclusive<i64>) -> Result<Option<T>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.take(key, &expected, |value| as_integer(value).filter(|n| range.contains(n))?.try_into().ok())
    }

    pub fn number(&mut self, key: &str, expected: &str, valid: impl FnOnce(f64) -> bool) -> Result<Option<f64>> {
        self.take(key, expected, |value| as_number(value).filter(|number| valid(*number)))
    }

    pub fn positive(&mut self, key: &str) -> Result<Option<f64>> {
        self.number(key, "a number above 0", |number| number > 0.0)
    }

    pub fn non_negative(&mut self, key: &str) -> Result<Option<f64>> {
        self.number(key, "a number of at least 0", |number| number >= 0.0)
    }

    pub fn fraction(&mut self, key: &str) -> Result<Option<f64>> {
        self.number(key, "a number of at least 0 and below 1", |number| (0.0..1.0).contains(&number))
    }

    pub fn size(&mut self, key: &str) -> Result<Option<Bytes>> {
        self.take(key, "a size such as 512MiB or 24GiB", |value| as_text(value)?.parse().ok())
    }

    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        self.take(key, &format!("one of the supported values: {}", names.join(", ")), |value| {
            // PyYAML reads an unquoted `no` as false.
            let text = if *value == Value::Bool(false) { "no".to_owned() } else { as_text(value)? };
            choices.iter().find(|(name, _)| *name == text).map(|(_, choice)| *choice)
        })
    }
}
