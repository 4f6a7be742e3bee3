//! Makes minijinja write the same text as Python's Jinja where the two differ: in `tojson`, `indent`, and floats.

use std::fmt::{self, Write};
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use crate::MAX_ROW;

const MAX_DEPTH: usize = 64;
const MAX_INDENT: usize = 16;

/// Writes JSON with the options of Python's `json.dumps`.
struct JsonWriter {
    text: String,
    indent: Option<usize>,
    ensure_ascii: bool,
    sort_keys: bool,
    between_items: String,
    after_key: String,
}

fn refuse(message: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("tojson: {message}"))
}

/// Unlike minijinja's own filter, Jinja's keeps a newline at the end of the text.
pub fn indent(text: &str, width: Option<usize>, first: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let width = width.or(options.get("width")?).unwrap_or(4);
    let indents_first = first.or(options.get("first")?).unwrap_or(false);
    let indents_blank = options.get::<Option<bool>>("blank")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut indented = String::new();
    for (index, line) in text.split('\n').enumerate() {
        if (indented.len() as u64).saturating_add(width as u64) > MAX_ROW.0 {
            return Err(Error::new(ErrorKind::InvalidOperation, "indent: the text is too long"));
        }
        if index > 0 {
            indented.push('\n');
        }
        let is_indented = if index == 0 { indents_first } else { indents_blank || !line.is_empty() };
        if is_indented {
            indented += &" ".repeat(width);
        }
        indented += line;
    }
    Ok(indented)
}

/// A float that Python writes with an exponent, such as `1e-05`.
struct ExponentFloat(f64);

impl fmt::Debug for ExponentFloat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&python_float(self.0))
    }
}

impl Object for ExponentFloat {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

/// Returns parsed JSON in which every float prints as it does in Python.
pub fn with_python_floats(value: Value) -> Value {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq => items().map(with_python_floats).collect::<Vec<_>>().into(),
        ValueKind::Map => Value::from_pairs(
            items().map(|key| (key.clone(), with_python_floats(value.get_item(&key).unwrap_or_default()))),
        ),
        ValueKind::Number if !value.is_integer() => match f64::try_from(value.clone()) {
            Ok(number) if python_float(number).contains('e') => Value::from_object(ExponentFloat(number)),
            _ => value,
        },
        _ => value,
    }
}

/// transformers defines this filter as Python's `json.dumps`, with nothing escaped for HTML.
pub fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(MAX_INDENT));
    let (between_items, after_key) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([between_items, after_key]) => (between_items.clone(), after_key.clone()),
        Some(_) => return Err(refuse("separators is not a pair")),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let is_set = |name| options.get::<Option<Value>>(name).map(|value| value.is_some_and(|value| value.is_true()));
    let ensure_ascii = is_set("ensure_ascii")? || ensure_ascii.is_some_and(|value| value.is_true());
    let sort_keys = is_set("sort_keys")?;
    options.assert_all_used()?;
    let mut writer = JsonWriter { text: String::new(), indent, ensure_ascii, sort_keys, between_items, after_key };
    writer.value(value, 0)?;
    Ok(writer.text)
}

/// Python writes a float with an exponent of two digits or more, if it is below 1e-4 or reaches 1e16.
pub fn python_float(number: f64) -> String {
    let shortest = format!("{number:?}");
    match shortest.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => shortest,
    }
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.text.len() as u64 > MAX_ROW.0 {
            return Err(refuse("the value is too deep or too long"));
        }
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::None | ValueKind::Undefined => self.text += "null",
            ValueKind::Number if value.is_integer() => self.text += &value.to_string(),
            ValueKind::Number => self.text += &python_float(f64::try_from(value.clone())?),
            ValueKind::Plain => self.text += &value.to_string(),
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort_by(|a, b| a.as_str().cmp(&b.as_str()));
                }
                self.container(['{', '}'], &keys, depth, |writer, key| {
                    writer.string(&key.to_string());
                    writer.text.push_str(&writer.after_key);
                    writer.value(&value.get_item(key)?, depth + 1)
                })?;
            }
            _ => {
                let items: Vec<Value> = value.try_iter()?.collect();
                self.container(['[', ']'], &items, depth, |writer, item| writer.value(item, depth + 1))?;
            }
        }
        Ok(())
    }

    fn container(
        &mut self,
        [open, close]: [char; 2],
        items: &[Value],
        depth: usize,
        write_item: impl Fn(&mut Self, &Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.text.push(open);
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text.push_str(&self.between_items);
            }
            self.new_line(depth + 1);
            write_item(self, item)?;
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(width) = self.indent {
            self.text.push('\n');
            self.text += &" ".repeat(width * depth);
        }
    }

    fn string(&mut self, text: &str) {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            self.text += &quoted;
            return;
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => self.text.push(char::from(byte)),
                // Writing to a string cannot fail.
                _ => write!(self.text, "\\u{unit:04x}").unwrap_or_default(),
            }
        }
    }
}
