//! A row or a message, whose values are parsed only when they are asked for.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use fthost_types::Result;
use serde::Deserializer as _;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::bad_dataset;

pub const MAX_COLUMNS: usize = 4096;
const MAX_ITEMS: usize = 8192;

pub struct Record<'a>(BTreeMap<String, &'a RawValue>);

/// As people type a column's name: in any case, and with spaces.
pub fn is_same_name(a: &str, b: &str) -> bool {
    let letters = |name| str::chars(name).filter(|letter| !letter.is_whitespace() && *letter != '_');
    letters(a).flat_map(char::to_lowercase).eq(letters(b).flat_map(char::to_lowercase))
}

pub fn is_blank(json: &str) -> bool {
    ["null", "\"\"", "[]", "\"[]\""].contains(&json)
}

impl<'a> Record<'a> {
    pub fn parse(row: &'a str) -> Result<Self> {
        if !row.starts_with('{') {
            return Err(bad_dataset(format!("is {}; expected an object", kind(row))));
        }
        let members = serde_json::Deserializer::from_str(row).deserialize_map(Members);
        members.map(Self).map_err(|cause| bad_dataset(cause.to_string()))
    }

    /// Each name with its JSON.
    pub fn members(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.get()))
    }

    pub fn has(&self, column: &str) -> bool {
        self.0.keys().any(|name| is_same_name(name, column))
    }

    /// The JSON of a column that is there, and is not null.
    pub fn get(&self, column: Option<&str>) -> Result<Option<&'a str>> {
        let Some(column) = column else { return Ok(None) };
        let mut alike = self.members().filter(|(name, _)| is_same_name(name, column));
        let found = match (self.0.get(column), alike.next(), alike.next()) {
            (Some(exact), ..) => Some(exact.get()),
            (None, Some((first, _)), Some((second, _))) => {
                return Err(bad_dataset(format!("has both {first:?} and {second:?}; either could be {column:?}")));
            }
            (None, only, _) => only.map(|(_, value)| value),
        };
        Ok(found.filter(|value| *value != "null"))
    }

    pub fn text(&self, column: Option<&str>) -> Result<Option<String>> {
        self.get(column)?.map(|value| text(value).map_err(|error| about_column(column, error))).transpose()
    }

    /// A list or an object, which in a table is a text that spells one. None if it is empty.
    pub fn nested(&self, column: Option<&str>) -> Result<Option<Cow<'a, str>>> {
        match self.get(column)?.filter(|value| !is_blank(value)) {
            Some(value) if kind(value) == "text" => Ok(Some(text(value)?.trim().to_owned().into())),
            other => Ok(other.map(Cow::from)),
        }
    }

    /// Why a row without `column` is dropped.
    pub fn lacks(&self, column: Option<&str>) -> DropReason {
        let found: Vec<_> = self.0.keys().take(8).collect();
        let reason = format!("{:?} is missing or empty", column.unwrap_or_default());
        DropReason { reason, detail: format!("its columns are {found:?}") }
    }
}

/// Why a row is not trained on. Rows are counted by `reason`.
#[derive(Clone, Debug)]
pub struct DropReason {
    pub reason: String,
    pub detail: String,
}

/// Makes `column` the subject of an error that begins with a verb.
pub fn about_column(column: Option<&str>, mut error: fthost_types::Error) -> fthost_types::Error {
    error.message = format!("{:?} {}", column.unwrap_or_default(), error.message);
    error
}

/// A number counts as its text.
pub fn text(json: &str) -> Result<String> {
    match kind(json) {
        "text" => serde_json::from_str(json).map_err(|cause| bad_dataset(format!("is not valid text: {cause}"))),
        "a number" => Ok(json.to_owned()),
        found => Err(bad_dataset(format!("is {found}; expected text"))),
    }
}

/// The JSON of each item of a list.
pub fn items(json: &str) -> Result<Vec<&str>> {
    let mut reader = serde_json::Deserializer::from_str(json);
    let found = reader.deserialize_seq(Items).and_then(|items| reader.end().map(|()| items));
    found.map_err(|_| bad_dataset(format!("is not a JSON list of at most {MAX_ITEMS} items")))
}

pub fn kind(json: &str) -> &'static str {
    match json.bytes().next() {
        Some(b'"') => "text",
        Some(b'{') => "an object",
        Some(b'[') => "a list",
        Some(b't' | b'f') => "true or false",
        Some(b'n') => "null",
        _ => "a number",
    }
}

// Many tiny items take far more memory than their text, so both collections stop at a count.

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = BTreeMap<String, &'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = BTreeMap::new();
        while let Some((name, value)) = map.next_entry::<String, _>()? {
            if members.contains_key(&name) {
                return Err(de::Error::custom(format_args!("has the column {name:?} twice")));
            } else if members.len() == MAX_COLUMNS {
                return Err(de::Error::custom(format_args!("has more than the limit of {MAX_COLUMNS} columns")));
            }
            members.insert(name, value);
        }
        Ok(members)
    }
}

struct Items;

impl<'de> Visitor<'de> for Items {
    type Value = Vec<&'de str>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        // serde_json refuses a list that is not read to its end.
        std::iter::from_fn(|| items.next_element().map(|item| item.map(RawValue::get)).transpose())
            .take(MAX_ITEMS)
            .collect()
    }
}
