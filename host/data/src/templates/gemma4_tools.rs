//! The notation in which LLaMA-Factory's Gemma 4 templates declare tools and call them. It resembles JSON, but keys are
//! bare, and a token of its own quotes strings.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::tools::{TextOrCause, dumps, parse, type_text};
use crate::record::JsonType;

/// The token that stands before and after a string.
pub const QUOTE: &str = "<|\"|>";

#[derive(Deserialize)]
struct Function<'a> {
    name: String,
    #[serde(default)]
    description: String,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
    #[serde(borrow)]
    response: Option<&'a RawValue>,
}

/// The parts of a JSON Schema that a declaration has.
#[derive(Deserialize)]
struct Schema {
    r#type: Option<Box<RawValue>>,
    description: Option<String>,
    properties: Option<IndexMap<String, Box<RawValue>>>,
    required: Option<Box<RawValue>>,
}

fn quoted(text: &str) -> String {
    [QUOTE, text, QUOTE].concat()
}

impl Schema {
    /// Parses a schema, unless it is absent or has no keys at all.
    fn unless_empty(json: Option<&RawValue>) -> Result<Option<Self>, String> {
        let Some(json) = json.map(RawValue::get) else { return Ok(None) };
        if parse::<BTreeMap<String, &RawValue>>(json)?.is_empty() { Ok(None) } else { parse(json).map(Some) }
    }

    /// Returns the type in capitals, or an empty text.
    fn type_name(&self) -> String {
        self.r#type.as_deref().map(type_text).unwrap_or_default().to_uppercase()
    }

    fn type_field(&self) -> Option<String> {
        let name = self.type_name();
        (!name.is_empty()).then(|| format!("type:{}", quoted(&name)))
    }

    fn description_field(&self) -> Option<String> {
        let description = self.description.as_deref().filter(|text| !text.is_empty())?;
        Some(format!("description:{}", quoted(description)))
    }

    /// Returns the fields of the schema of a function's parameters.
    fn parameter_fields(&self) -> TextOrCause {
        let mut properties = Vec::new();
        for (name, json) in self.properties.iter().flatten() {
            let property = parse::<Self>(json.get())?;
            let fields: Vec<_> = property.description_field().into_iter().chain(property.type_field()).collect();
            properties.push(format!("{name}:{{{}}}", fields.join(",")));
        }
        let required = self.required.as_deref().map(|json| parse::<Vec<String>>(json.get())).transpose()?;
        let required: Vec<_> = required.iter().flatten().map(|name| quoted(name)).collect();

        let mut fields = Vec::new();
        if !properties.is_empty() {
            fields.push(format!("properties:{{{}}}", properties.join(",")));
        }
        if !required.is_empty() {
            fields.push(format!("required:[{}]", required.join(",")));
        }
        fields.extend(self.type_field());
        Ok(fields.join(","))
    }

    /// Returns the fields of the schema of a function's result. Its type is given only if it is an object.
    fn response_fields(&self) -> String {
        let mut fields = Vec::from_iter(self.description_field());
        if self.type_name() == "OBJECT" {
            fields.extend(self.type_field());
        }
        fields.join(",")
    }
}

/// Returns the declaration of a function, given its JSON.
pub fn declaration(json: &str) -> TextOrCause {
    let Function { name, description, parameters, response } = parse(json)?;
    let mut text = format!("declaration:{name}{{description:{}", quoted(&description));
    if let Some(parameters) = Schema::unless_empty(parameters)? {
        text += &format!(",parameters:{{{}}}", parameters.parameter_fields()?);
    }
    if let Some(response) = Schema::unless_empty(response)? {
        text += &format!(",response:{{{}}}", response.response_fields());
    }
    Ok(text + "}")
}

/// Rewrites a JSON value, with the keys of its objects sorted. The caller must have limited its depth.
pub fn value(json: &str) -> TextOrCause {
    let mut items = Vec::new();
    match JsonType::of(json) {
        JsonType::String => Ok(quoted(&parse::<String>(json)?)),
        JsonType::List => {
            for item in parse::<Vec<&RawValue>>(json)? {
                items.push(value(item.get())?);
            }
            Ok(format!("[{}]", items.join(",")))
        }
        JsonType::Object => {
            for (key, member) in parse::<BTreeMap<String, &RawValue>>(json)? {
                items.push(format!("{key}:{}", value(member.get())?));
            }
            Ok(format!("{{{}}}", items.join(",")))
        }
        JsonType::Bool | JsonType::Null | JsonType::Number => dumps(json, None),
    }
}
