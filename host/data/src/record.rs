//! A JSON object, such as a row or a message, whose values are parsed only when they are asked for.
//!
//! Values are passed around as slices of the row's JSON text. A parsed tree would take many times the row's memory.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use fthost_types::{Error, Result};
use serde::Deserializer as _;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::bad_dataset;

/// The most members of one object. Many tiny values take far more memory than their text, so their number is limited.
pub const MAX_COLUMNS: usize = 4096;
/// The most items of one list, for the same reason.
pub const MAX_ITEMS: usize = 8192;

/// The members of a JSON object, which in a row are its columns.
///
/// The methods that take a column also accept `None`, which stands for a role that a mapping gives no column. That is
/// treated like a column that the row lacks.
pub struct Record<'a>(BTreeMap<String, &'a RawValue>);

/// Compares column names as people type them: case, spaces and underscores do not matter.
pub fn is_same_name(a: &str, b: &str) -> bool {
    let letters = |name| str::chars(name).filter(|letter| !letter.is_whitespace() && *letter != '_');
    letters(a).flat_map(char::to_lowercase).eq(letters(b).flat_map(char::to_lowercase))
}

/// Whether a value is null, an empty string, an empty list, or a table's cell that spells an empty list.
pub fn is_blank(json: &str) -> bool {
    ["null", "\"\"", "[]", "\"[]\""].contains(&json)
}

impl<'a> Record<'a> {
    pub fn parse(row: &'a str) -> Result<Self> {
        if JsonType::of(row) != JsonType::Object {
            return Err(bad_dataset(format!("is {}; expected an object", JsonType::of(row))));
        }
        let members = serde_json::Deserializer::from_str(row).deserialize_map(MembersVisitor);
        members.map(Self).map_err(|cause| bad_dataset(cause.to_string()))
    }

    /// Yields the name and the JSON of each member.
    pub fn members(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.get()))
    }

    /// Returns the members in the order of the row's text, which in a table is that of its columns.
    pub fn members_in_order(&self) -> Vec<(&str, &'a str)> {
        let mut members: Vec<_> = self.members().collect();
        members.sort_by_key(|(_, json)| json.as_ptr());
        members
    }

    /// Returns the record without the members whose names `is_left_out` picks.
    pub fn without(&self, is_left_out: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|(name, _)| !is_left_out(name)).map(|(name, json)| (name.clone(), *json)).collect())
    }

    pub fn has(&self, column: &str) -> bool {
        self.0.keys().any(|name| is_same_name(name, column))
    }

    /// Yields the members that are not blank and whose names are not among `read`.
    pub fn unread_members(&self, read: &[&str]) -> impl Iterator<Item = (&str, &'a str)> {
        self.members().filter(|(name, json)| !is_blank(json) && !read.iter().any(|read| is_same_name(read, name)))
    }

    /// Returns the JSON of a column, unless the column is missing or null. An exact name wins over a similar one.
    pub fn get<'c>(&self, column: impl Into<Option<&'c str>>) -> Result<Option<&'a str>> {
        let Some(column) = column.into() else { return Ok(None) };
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

    /// Returns a column's string, or the digits of its number.
    pub fn text<'c>(&self, column: impl Into<Option<&'c str>>) -> Result<Option<String>> {
        let column = column.into();
        let Some(json) = self.get(column)? else { return Ok(None) };
        text(json).map(Some).map_err(|error| about_column(column, error))
    }

    /// Returns the text of a reply. That may be a class, so a boolean counts as `true` or `false`.
    pub fn answer(&self, column: Option<&str>) -> Result<Option<String>> {
        match self.get(column)? {
            Some(json) if JsonType::of(json) == JsonType::Bool => Ok(Some(json.to_owned())),
            _ => self.text(column),
        }
    }

    /// Returns the JSON of a list or an object, unless it is blank. A CSV cell holds that JSON as a string, which is
    /// unquoted here.
    pub fn nested<'c>(&self, column: impl Into<Option<&'c str>>) -> Result<Option<Cow<'a, str>>> {
        match self.get(column)?.filter(|json| !is_blank(json)) {
            Some(json) if JsonType::of(json) == JsonType::String => Ok(Some(text(json)?.trim().to_owned().into())),
            other => Ok(other.map(Cow::from)),
        }
    }

    /// Returns the reason for dropping this row because it lacks `column`.
    pub fn missing_column(&self, column: Option<&str>) -> DropReason {
        let found: Vec<_> = self.0.keys().take(8).collect();
        let reason = format!("{:?} is missing or empty", column.unwrap_or_default());
        DropReason { reason, detail: format!("its columns are {found:?}") }
    }
}

/// Why a row is not trained on.
#[derive(Clone, Debug)]
pub struct DropReason {
    /// Rows with the same reason are counted together.
    pub reason: String,
    /// What is particular to this row. It is shown for the first row with each reason.
    pub detail: String,
}

/// Makes `column` the subject of an error that begins with a verb.
pub fn about_column(column: Option<&str>, mut error: Error) -> Error {
    error.message = format!("{:?} {}", column.unwrap_or_default(), error.message);
    error
}

/// Parses a JSON string. A number counts as its digits.
pub fn text(json: &str) -> Result<String> {
    match JsonType::of(json) {
        JsonType::String => {
            serde_json::from_str(json).map_err(|cause| bad_dataset(format!("is not valid text: {cause}")))
        }
        JsonType::Number => Ok(json.to_owned()),
        found => Err(bad_dataset(format!("is {found}; expected text"))),
    }
}

/// Returns the JSON of each item of a list.
pub fn list_items(json: &str) -> Result<Vec<&str>> {
    let mut reader = serde_json::Deserializer::from_str(json);
    let found = reader.deserialize_seq(ItemsVisitor).and_then(|items| reader.end().map(|()| items));
    found.map_err(|_| bad_dataset(format!("is not a JSON list of at most {MAX_ITEMS} items")))
}

#[derive(Clone, Copy, PartialEq)]
pub enum JsonType {
    String,
    Object,
    List,
    Bool,
    Null,
    Number,
}

impl JsonType {
    /// Tells a value's type from its first byte.
    pub fn of(json: &str) -> Self {
        match json.bytes().next() {
            Some(b'"') => Self::String,
            Some(b'{') => Self::Object,
            Some(b'[') => Self::List,
            Some(b't' | b'f') => Self::Bool,
            Some(b'n') => Self::Null,
            _ => Self::Number,
        }
    }
}

impl fmt::Display for JsonType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::String => "text",
            Self::Object => "an object",
            Self::List => "a list",
            Self::Bool => "true or false",
            Self::Null => "null",
            Self::Number => "a number",
        })
    }
}

struct MembersVisitor;

impl<'de> Visitor<'de> for MembersVisitor {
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

struct ItemsVisitor;

impl<'de> Visitor<'de> for ItemsVisitor {
    type Value = Vec<&'de str>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut found = Vec::new();
        // Stopping at the limit is enough, because serde_json refuses a list that is not read to its end.
        while found.len() < MAX_ITEMS
            && let Some(item) = items.next_element::<&RawValue>()?
        {
            found.push(item.get());
        }
        Ok(found)
    }
}
