//! Runs a chat template in the Jinja environment that transformers gives it, within limits of time and size.

use std::io::{self, Write};

use fthost_types::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};
use regex::Regex;

use super::python::{indent, tojson, with_python_floats};
use crate::message::{Message, Role, ToolCall};
use crate::templates::tools::dumps;
use crate::{MAX_ROW, bad_dataset};

/// The name under which the template is compiled. Error messages use it as their subject.
pub const TEMPLATE_NAME: &str = "the model's chat template";
/// The most instructions that one rendering may run.
const FUEL: u64 = 5_000_000;

pub struct Jinja {
    environment: Environment<'static>,
    /// These go to every rendering, beside the messages and the tools.
    variables: Vec<(String, Value)>,
}

/// A buffer that refuses to grow past [`MAX_ROW`].
struct LimitedOutput(Vec<u8>);

impl Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if (self.0.len() + bytes.len()) as u64 > MAX_ROW.0 {
            return Err(io::Error::other(format!("its output is longer than the limit of {MAX_ROW}")));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn refuse(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Gives the date that Llama 3.1's template falls back on. Today's would make runs differ.
fn strftime_now(format: &str) -> String {
    let fields = [("%Y", "2024"), ("%m", "07"), ("%d", "26"), ("%b", "Jul"), ("%B", "July")];
    fields.iter().fold(format.to_owned(), |text, (field, value)| text.replace(field, value))
}

/// transformers' `generation` tags only mark the replies, so they become a condition that always holds.
fn without_generation_tags(source: &str) -> Result<String, minijinja::Error> {
    let tags = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").map_err(refuse)?;
    let replaced = tags.replace_all(source, |tag: &regex::Captures| {
        format!("{}{}{}", &tag[1], if tag.get(2).is_some() { "endif" } else { "if true" }, &tag[3])
    });
    Ok(replaced.into_owned())
}

impl Jinja {
    pub fn new(source: &str, variables: Vec<(String, Value)>) -> Result<Self> {
        let mut environment = Environment::new();
        let mut compile = || {
            environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
            environment.add_template_owned(TEMPLATE_NAME, without_generation_tags(source)?)
        };
        compile().map_err(|cause| bad_dataset(cause.to_string()))?;
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_filter("indent", indent);
        // minijinja can iterate over none, and Python cannot.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("raise_exception", |message: &str| Err::<(), _>(refuse(message)));
        Ok(Self { environment, variables })
    }

    pub fn render(&self, messages: &[Value], tools: Option<&Value>, add_generation_prompt: bool) -> Result<String> {
        let given = [
            ("messages", Value::from(messages.to_vec())),
            ("tools", tools.cloned().unwrap_or(Value::from(()))),
            ("documents", Value::from(())),
            ("add_generation_prompt", add_generation_prompt.into()),
        ];
        let variables = self.variables.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let context = Value::from_pairs(variables.chain(given));
        let mut output = LimitedOutput(Vec::new());
        let template = self.environment.get_template(TEMPLATE_NAME);
        template.and_then(|template| template.render_captured_to(context, &mut output).map(drop)).map_err(|cause| {
            let root = std::error::Error::source(&cause).map(|root| format!(": {root}")).unwrap_or_default();
            bad_dataset(format!("{TEMPLATE_NAME} failed: {cause}{root}"))
        })?;
        String::from_utf8(output.0).map_err(|cause| bad_dataset(cause.to_string()))
    }
}

/// Parses a row's JSON for a template. `dumps` enforces the limits on its depth and size.
pub fn json_value(json: &str) -> Result<Value> {
    let checked = dumps(json, None).map_err(bad_dataset)?;
    serde_json::from_str(&checked).map(with_python_floats).map_err(|cause| bad_dataset(cause.to_string()))
}

fn call_value(ToolCall { id, name, arguments }: &ToolCall) -> Result<Value> {
    let function = Value::from_pairs([("name", Value::from(name.as_str())), ("arguments", json_value(arguments)?)]);
    let mut members = Vec::new();
    if let Some(id) = id {
        members.push(("id", Value::from(id.as_str())));
    }
    members.push(("type", "function".into()));
    members.push(("function", function));
    Ok(Value::from_pairs(members))
}

/// Returns the message as a template sees it, with any reasoning under `reasoning_key`.
pub fn message_value(message: &Message, reasoning_key: &str) -> Result<Value> {
    let role = match message.role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let mut members = vec![("role", Value::from(role)), ("content", message.text.as_str().into())];
    let optional =
        [(reasoning_key, &message.reasoning_content), ("tool_call_id", &message.tool_call_id), ("name", &message.name)];
    members.extend(optional.into_iter().filter_map(|(key, text)| Some((key, text.as_deref()?.into()))));
    if !message.calls.is_empty() {
        members.push(("tool_calls", message.calls.iter().map(call_value).collect::<Result<Vec<_>>>()?.into()));
    }
    for (key, json) in &message.other_keys {
        // A value past the limits is reported as not read, like any other that the template does not write.
        if members.iter().all(|(taken, _)| taken != key)
            && let Ok(value) = json_value(json)
        {
            members.push((key, value));
        }
    }
    Ok(Value::from_pairs(members))
}
