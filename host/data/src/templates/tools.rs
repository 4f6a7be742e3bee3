//! The formats in which each family of models is told about tools, and calls them. The texts are those that the models
//! were trained with, as LLaMA-Factory gives them, so they must match byte for byte.

use std::sync::LazyLock;

use indexmap::IndexMap;
use regex::Regex;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::gemma4_tools;
use super::own::python::python_float;
use crate::message::ToolCall;
use crate::record::JsonType;
use crate::tag_pair::TagPair;

/// The most bytes of JSON in all of a chat's tools together, or in the arguments of one call.
const MAX_JSON: usize = 128 << 10;
/// The most bytes that such JSON may take once it is formatted, with any indentation.
const MAX_FORMATTED: usize = 512 << 10;
const MAX_DEPTH: usize = 32;

pub const GLM_AFTER_TOOL: &str = "\n在调用上述函数时，请使用 Json 格式表示调用的参数。";
const PHI4_MINI_TOOL_TAGS: TagPair = TagPair { open: "<|tool|>", close: "<|/tool|>" };
/// These tags surround the list of a reply's calls in LFM2's format.
pub const LFM2_CALL_LIST: TagPair = TagPair { open: "<|tool_call_start|>[", close: "]<|tool_call_end|>" };

/// A formatted text, or the end of a sentence that says why it cannot be formatted.
pub(super) type TextOrCause = Result<String, String>;

/// A format for tools. `Plain` is LLaMA-Factory's `default`, in the style of ReAct.
#[derive(Clone, Copy, PartialEq)]
pub enum ToolFormat {
    Plain,
    Gemma4,
    Glm,
    Lfm2,
    Llama3,
    Mistral,
    /// The tools stand as their JSON between two tokens, and calls are written as in `Plain`.
    Phi4Mini,
    Qwen,
    Qwen35,
}

#[derive(Deserialize)]
struct Tool {
    name: String,
    #[serde(default)]
    description: String,
    #[serde(default)]
    parameters: Schema,
}

/// The parts of a JSON Schema that [`ToolFormat::Plain`] writes.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Schema {
    r#type: Option<Box<RawValue>>,
    description: String,
    properties: IndexMap<String, Schema>,
    required: Vec<String>,
    r#enum: Vec<Box<RawValue>>,
    items: Option<Box<Schema>>,
}

pub(super) fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, String> {
    if json.len() > MAX_JSON {
        return Err(format!("is longer than the limit of {} KiB", MAX_JSON >> 10));
    }
    serde_json::from_str(json).map_err(|cause| cause.to_string())
}

fn too_long() -> String {
    format!("is longer than the limit of {} KiB once it is laid out", MAX_FORMATTED >> 10)
}

/// Returns a string without its quotes, or the JSON of any other value.
fn unquoted(value: &RawValue) -> String {
    serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned())
}

/// Returns a JSON number as Python writes it: `2.50` becomes `2.5`, and `0.00001` becomes `1e-05`.
fn spell_number(number: &str) -> String {
    match number.parse::<f64>() {
        Ok(float) if number.contains(['.', 'e', 'E']) && float.is_finite() => python_float(float),
        _ => number.to_owned(),
    }
}

/// Returns the `type` of a JSON Schema as Python prints it, which for a list of types is `['string', 'null']`.
pub(super) fn type_text(json: &RawValue) -> String {
    match serde_json::from_str::<Vec<String>>(json.get()) {
        Ok(names) if !names.is_empty() => format!("['{}']", names.join("', '")),
        _ => unquoted(json),
    }
}

/// Formats valid JSON as Python's `json.dumps` does, with its keys in their order. It works on the tokens of the text,
/// so no tree is built.
pub fn dumps(json: &str, indent: Option<usize>) -> TextOrCause {
    static TOKENS: LazyLock<Result<Regex, regex::Error>> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|\[\s*\]|\{\s*\}|[\[\]{},:]|[^\s\[\]{},:]+"#));
    let tokens = TOKENS.as_ref().map_err(ToString::to_string)?;
    let mut out = String::new();
    let mut depth = 0;
    // With an indent, each item starts a line. Without one, `inline` stands there.
    let separator = |depth: usize, inline: &str| match indent {
        Some(width) => format!("\n{}", " ".repeat(width * depth)),
        None => inline.to_owned(),
    };
    for token in tokens.find_iter(json).map(|token| token.as_str()) {
        match token {
            "[" | "{" => depth += 1,
            "]" | "}" => depth = usize::saturating_sub(depth, 1),
            _ => {}
        }
        if out.len() > MAX_FORMATTED {
            return Err(too_long());
        }
        if depth > MAX_DEPTH {
            return Err(format!("is nested deeper than the limit of {MAX_DEPTH}"));
        }
        out += &match token {
            "[" | "{" => token.to_owned() + &separator(depth, ""),
            "]" | "}" => separator(depth, "") + token,
            "," => token.to_owned() + &separator(depth, " "),
            ":" => ": ".to_owned(),
            // A string is parsed and written again, which turns an escape such as `\u00e9` into its character.
            _ if token.starts_with('"') => json!(parse::<String>(token)?).to_string(),
            _ if JsonType::of(token) == JsonType::Number => spell_number(token),
            // What is left is a keyword, or an empty list or object, which may have spaces inside.
            _ => token.split_whitespace().collect(),
        };
    }
    Ok(out)
}

/// Formats each argument of a call with `write`. It takes the argument's name, its value, and whether that value is a
/// string. Any other value is given as JSON.
fn format_arguments(json: &str, write: fn(&str, &str, bool) -> String) -> Result<Vec<String>, String> {
    let mut texts = Vec::new();
    for (name, value) in parse::<IndexMap<String, &RawValue>>(json)? {
        let is_string = JsonType::of(value.get()) == JsonType::String;
        let value = if is_string { parse(value.get())? } else { dumps(value.get(), None)? };
        texts.push(write(&name, &value, is_string));
    }
    Ok(texts)
}

impl Tool {
    fn plain_description(&self) -> String {
        let kind = |schema: &Schema| schema.r#type.as_deref().map(type_text).unwrap_or_default();
        let mut text = format!("> Tool Name: {}\nTool Description: {}\nTool Args:\n", self.name, self.description);
        for (name, schema) in &self.parameters.properties {
            let required = if self.parameters.required.contains(name) { ", required" } else { "" };
            text += &format!("  - {name} ({}{required}): {}", kind(schema), schema.description);
            if !schema.r#enum.is_empty() {
                let values: Vec<_> = schema.r#enum.iter().map(|value| unquoted(value)).collect();
                text += &format!(", should be one of [{}]", values.join(", "));
            }
            if let Some(items) = &schema.items {
                text += &format!(", where each item should be {}", kind(items));
            }
            text += "\n";
        }
        text + "\n"
    }
}

impl ToolFormat {
    /// Returns the text that follows the system text, for a JSON list of tools. A tool may be a bare function, or be
    /// wrapped in `{"type": "function", "function": ...}`. `is_quoted` says that the row has the JSON in a string.
    pub fn describe_tools(self, json: &str, is_quoted: bool) -> TextOrCause {
        #[derive(Deserialize)]
        struct Wrapper<'a> {
            #[serde(borrow)]
            function: Option<&'a RawValue>,
            #[serde(borrow)]
            r#type: Option<&'a RawValue>,
        }
        let mut names = Vec::new();
        let mut texts = Vec::new();
        for given in parse::<Vec<&RawValue>>(json)?.into_iter().map(RawValue::get) {
            let wrapper = parse::<Wrapper>(given)?;
            let (function, wrapped) = match wrapper.function {
                Some(function) => (function.get(), given.to_owned()),
                // A bare function that names its type itself gets no wrapper.
                None if wrapper.r#type.is_some_and(|kind| unquoted(kind) == "function") => (given, given.to_owned()),
                None => (given, format!(r#"{{"type": "function", "function": {given}}}"#)),
            };
            let name = parse::<ToolName>(function)?.name;
            texts.push(match self {
                Self::Plain => parse::<Tool>(function)?.plain_description(),
                Self::Glm => format!("\n\n## {name}\n\n{}{GLM_AFTER_TOOL}", dumps(function, Some(4))?),
                Self::Llama3 => dumps(&wrapped, Some(4))? + "\n\n",
                Self::Mistral | Self::Qwen => dumps(&wrapped, None)?,
                Self::Gemma4 => gemma4_tools::declaration(function)?,
                Self::Lfm2 | Self::Qwen35 => dumps(function, None)?,
                Self::Phi4Mini => dumps(given, None)?,
            });
            names.push(name);
        }
        if texts.iter().map(String::len).sum::<usize>() > MAX_FORMATTED {
            return Err(too_long());
        }
        if names.is_empty() {
            return Ok(String::new());
        }
        if self == Self::Phi4Mini && is_quoted {
            return Ok(PHI4_MINI_TOOL_TAGS.wrap(json));
        }
        Ok(self.wrap_in_instructions(&names.join(", "), &texts.join(self.tool_separator())))
    }

    pub fn tool_separator(self) -> &'static str {
        match self {
            Self::Plain | Self::Glm | Self::Llama3 => "",
            Self::Lfm2 | Self::Mistral | Self::Phi4Mini => ", ",
            Self::Gemma4 | Self::Qwen | Self::Qwen35 => "\n",
        }
    }

    /// Puts the family's instructions around the tools' joined `names` and their joined descriptions.
    pub fn wrap_in_instructions(self, names: &str, tools: &str) -> String {
        match self {
            Self::Plain => format!(
                "You have access to the following tools:\n{tools}Use the following format if using a tool:\n```\n\
                 Action: tool name (one of [{names}])\nAction Input: the input to the tool, in a JSON format representing the \
                 kwargs (e.g. ```{{\"input\": \"hello world\", \"num_beams\": 5}}```)\n```\n"
            ),
            Self::Glm => format!(
                "你是一个名为 ChatGLM 的人工智能助手。你是基于智谱 AI 公司训练的语言模型 GLM-4 模型开发的，\
                 你的任务是针对用户的问题和要求提供适当的答复和支持。\n\n# 可用工具{tools}"
            ),
            // The date is the one that Llama 3.1's own template falls back on. Today's would make runs differ.
            Self::Llama3 => format!(
                "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\nYou have access to the following functions. \
                 To call a function, please respond with JSON for a function call. Respond in the format {{\"name\": function \
                 name, \"parameters\": dictionary of argument name and its value}}. Do not use variables.\n\n{tools}"
            ),
            Self::Mistral => format!("[AVAILABLE_TOOLS] [{tools}][/AVAILABLE_TOOLS]"),
            Self::Qwen => format!(
                "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\nYou are provided with \
                 function signatures within <tools></tools> XML tags:\n<tools>\n{tools}\n</tools>\n\nFor each function call, return \
                 a json object with function name and arguments within <tool_call></tool_call> XML tags:\n<tool_call>\n\
                 {{\"name\": <function-name>, \"arguments\": <args-json-object>}}\n</tool_call>"
            ),
            Self::Qwen35 => format!(
                "\n\n# Tools\n\nYou have access to the following functions:\n\n<tools>\n{tools}\n</tools>\n\n\
                 If you choose to call a function ONLY reply in the following format with NO suffix:\n\n\
                 <tool_call>\n<function=example_function_name>\n\
                 <parameter=example_parameter_1>\nvalue_1\n</parameter>\n\
                 <parameter=example_parameter_2>\nThis is the value for the second parameter\nthat can span\n\
                 multiple lines\n</parameter>\n</function>\n</tool_call>\n\n<IMPORTANT>\nReminder:\n\
                 - Function calls MUST follow the specified format: an inner <function=...></function> block must be \
                 nested within <tool_call></tool_call> XML tags\n\
                 - Required parameters MUST be specified\n\
                 - You may provide optional reasoning for your function call in natural language BEFORE the function \
                 call, but NOT after\n\
                 - If there is no function call available, answer the question like normal with your current \
                 knowledge and do not tell the user about function calls\n</IMPORTANT>"
            ),
            Self::Gemma4 => tools.to_owned(),
            Self::Lfm2 => format!("List of tools: <|tool_list_start|>[{tools}]<|tool_list_end|>"),
            Self::Phi4Mini => PHI4_MINI_TOOL_TAGS.wrap(&format!("[{tools}]")),
        }
    }

    /// Whether a call's arguments are written one by one, and not as JSON. They must then be an object.
    pub fn lists_arguments(self) -> bool {
        matches!(self, Self::Gemma4 | Self::Lfm2 | Self::Qwen35)
    }

    fn format_call(self, ToolCall { name, arguments, .. }: &ToolCall) -> TextOrCause {
        let arguments = dumps(parse::<&RawValue>(arguments)?.get(), None)?;
        let kind = JsonType::of(&arguments);
        if self.lists_arguments() && kind != JsonType::Object {
            return Err(format!("the arguments of the call of {name:.40?} are {kind}; this template takes an object"));
        }
        let object = |key| format!(r#"{{"name": {}, "{key}": {arguments}}}"#, json!(name));
        Ok(match self {
            Self::Plain | Self::Phi4Mini => format!("Action: {name}\nAction Input: {arguments}"),
            Self::Gemma4 => format!("<|tool_call>call:{name}{}<tool_call|>", gemma4_tools::value(&arguments)?),
            Self::Glm => format!("{name}\n{arguments}"),
            Self::Lfm2 => {
                let keywords = format_arguments(&arguments, |key, value, is_string| {
                    if is_string { format!("{key}=\"{value}\"") } else { format!("{key}={value}") }
                })?;
                format!("{name}({})", keywords.join(", "))
            }
            Self::Llama3 => object("parameters"),
            Self::Mistral => object("arguments"),
            Self::Qwen => format!("<tool_call>\n{}\n</tool_call>", object("arguments")),
            Self::Qwen35 => {
                let parameters = format_arguments(&arguments, |key, value, _| {
                    format!("<parameter={key}>\n{value}\n</parameter>\n")
                })?;
                format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", parameters.concat())
            }
        })
    }

    /// Returns the text with which the assistant makes these calls.
    pub fn format_calls(self, calls: &[ToolCall]) -> TextOrCause {
        let texts = calls.iter().map(|call| self.format_call(call)).collect::<Result<Vec<_>, String>>()?;
        match (self, texts.len()) {
            (Self::Glm, 2..) => Err("this template takes one tool call at a time".to_owned()),
            (Self::Llama3, 2..) | (Self::Mistral, _) => Ok(format!("[{}]", texts.join(", "))),
            (Self::Lfm2, _) => Ok(LFM2_CALL_LIST.wrap(&texts.join(", "))),
            (Self::Gemma4, _) => Ok(texts.concat()),
            _ => Ok(texts.join("\n")),
        }
    }

    /// Returns the text between the results of two tools in one prompt.
    pub fn result_separator(self) -> &'static str {
        if matches!(self, Self::Qwen | Self::Qwen35) { "\n</tool_response>\n<tool_response>\n" } else { "\n" }
    }
}

#[derive(Deserialize)]
struct ToolName {
    name: String,
}
