//! Reads one row in alpaca formatting.

use std::collections::BTreeMap;
use std::fmt;

use fthost_config::Stage;
use fthost_protocol::Result;
use serde::Deserializer as _;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::bad_dataset;
use crate::conversation::{Conversation, Turn};

const MAX_COLUMNS: usize = 4096;
const MAX_TURNS: usize = 4096;

/// The column that plays each role.
#[derive(Default)]
pub struct Columns {
    pub prompt: Option<String>,
    pub query: Option<String>,
    pub response: Option<String>,
    /// In a ranking dataset, where `response` is the chosen reply.
    pub rejected: Option<String>,
    pub history: Option<String>,
    pub system: Option<String>,
    /// A document that has neither a prompt nor a query.
    pub text: Option<String>,
}

impl Columns {
    /// Those of a dataset that names none.
    pub fn usual(stage: Stage) -> Self {
        let [prompt, query, response, text] =
            ["instruction", "input", "output", "text"].map(|name| Some(name.to_owned()));
        Self { prompt, query, response: response.filter(|_| stage == Stage::Sft), text, ..Self::default() }
    }
}

/// A row whose values are parsed only when they are asked for.
pub struct Record<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Record<'a> {
    pub fn parse(row: &'a str) -> Result<Self> {
        if !row.starts_with('{') {
            return Err(bad_dataset(format!("is {}; expected an object", kind(row))));
        }
        let members = serde_json::Deserializer::from_str(row).deserialize_map(Members);
        members.map(Self).map_err(|cause| bad_dataset(cause.to_string()))
    }

    fn get(&self, column: Option<&String>) -> Option<(&String, &'a str)> {
        let (name, value) = self.0.get_key_value(column?)?;
        Some((name, value.get())).filter(|(_, value)| *value != "null")
    }

    fn text(&self, column: &Option<String>) -> Result<Option<String>> {
        let Some((name, value)) = self.get(column.as_ref()) else { return Ok(None) };
        match kind(value) {
            "text" => {
                serde_json::from_str(value).map_err(|cause| bad_dataset(format!("{name:?} is not valid text: {cause}")))
            }
            "a number" => Ok(Some(value.to_owned())),
            found => Err(bad_dataset(format!("{name:?} is {found}; expected text"))),
        }
    }

    fn lacks<T>(&self, column: Option<&String>) -> Result<Result<T, String>> {
        let found: Vec<_> = self.0.keys().take(8).collect();
        Ok(Err(format!("{:?} is missing or null (its columns are {found:?})", column.map_or("", |name| name))))
    }

    /// The prompt and the query together.
    fn request(&self, columns: &Columns) -> Result<Option<String>> {
        Ok(match (self.text(&columns.prompt)?, self.text(&columns.query)?.filter(|query| !query.is_empty())) {
            (Some(prompt), Some(query)) if !prompt.is_empty() => Some([prompt, query].join("\n")),
            (prompt, query) => query.or(prompt),
        })
    }

    /// The text of stage `pt`, or why the row has none.
    pub fn document(&self, columns: &Columns) -> Result<Result<String, String>> {
        match self.request(columns)?.map_or_else(|| self.text(&columns.text), |text| Ok(Some(text)))? {
            Some(text) => Ok(Ok(text)),
            None => self.lacks(columns.text.as_ref().or(columns.prompt.as_ref()).or(columns.query.as_ref())),
        }
    }

    /// The conversation, or why the row has none.
    pub fn conversation(&self, columns: &Columns) -> Result<Result<Conversation, String>> {
        let user = self.request(columns)?;
        let Some(response) = self.text(&columns.response)? else { return self.lacks(columns.response.as_ref()) };
        let Some(user) = user else { return self.lacks(columns.prompt.as_ref().or(columns.query.as_ref())) };

        if columns.rejected.is_some() && self.rejected(columns)?.is_none() {
            return self.lacks(columns.rejected.as_ref());
        }

        let mut turns = Vec::new();
        if let Some((name, history)) = self.get(columns.history.as_ref()).filter(|(_, value)| *value != "\"\"") {
            turns = serde_json::Deserializer::from_str(history).deserialize_seq(Turns).map_err(|_| {
                bad_dataset(format!("{name:?} is not a list of at most {MAX_TURNS} [user, assistant] pairs of text"))
            })?;
        }
        turns.push([user, response]);
        let (system, turns) =
            (self.text(&columns.system)?.unwrap_or_default(), turns.into_iter().map(Turn::from).collect());
        Ok(Ok(Conversation { system, tools: String::new(), turns }))
    }

    pub fn rejected(&self, columns: &Columns) -> Result<Option<String>> {
        self.text(&columns.rejected)
    }

    /// A column with content that is not read, though its name suggests that it is meant to be.
    pub fn overlooked(&self, columns: &Columns) -> Option<&str> {
        let read = [&columns.prompt, &columns.query, &columns.response, &columns.history, &columns.system];
        let telling = |name: &str| {
            ["instruction", "input", "output", "history", "system", "tools"]
                .contains(&name.trim().to_lowercase().as_str())
        };
        let unread =
            self.0.iter().filter(|(name, _)| telling(name) && !read.iter().any(|read| read.as_ref() == Some(name)));
        unread
            .into_iter()
            .find(|(_, value)| !["null", "\"\"", "[]"].contains(&value.get()))
            .map(|(name, _)| name.as_str())
    }
}

fn kind(json: &str) -> &'static str {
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

struct Turns;

impl<'de> Visitor<'de> for Turns {
    type Value = Vec<[String; 2]>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of pairs")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut turns: A) -> Result<Self::Value, A::Error> {
        // serde_json refuses a list that is not read to its end.
        std::iter::from_fn(|| turns.next_element().transpose()).take(MAX_TURNS).collect()
    }
}
