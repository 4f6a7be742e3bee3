//! Reads a JSON object with OpenAI's `messages` and `tools`.

use std::collections::BTreeMap;

use fthost_protocol::{Error, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::conversation::{Conversation, Said, Turn};
use crate::tools::{Call, ToolFormat};

/// No template shows the last two.
const KNOWN_KEYS: [&str; 5] = ["role", "content", "tool_calls", "tool_call_id", "name"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Chat<'a> {
    #[serde(borrow)]
    messages: Vec<&'a RawValue>,
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
struct Message<'a> {
    role: Role,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    #[serde(borrow)]
    tool_calls: Option<Vec<ToolCall<'a>>>,
}

#[derive(Deserialize)]
struct ToolCall<'a> {
    #[serde(borrow)]
    function: Call<'a>,
}

/// A text, or a list of parts that are texts.
fn text(content: &RawValue) -> Result<String, String> {
    #[derive(Deserialize)]
    struct Part {
        text: String,
    }
    let of_parts = |_| {
        serde_json::from_str::<Vec<Part>>(content.get()).map(|parts| parts.into_iter().map(|part| part.text).collect())
    };
    serde_json::from_str(content.get())
        .or_else(of_parts)
        .map_err(|_| "content is neither a text nor a list of text parts".to_owned())
}

pub fn read(json: &str, format: ToolFormat) -> Result<Conversation> {
    let wrong = |cause: String| Error::invalid("bad-argument", format!("chat: {cause}"));
    let chat: Chat = serde_json::from_str(json).map_err(|cause| wrong(cause.to_string()))?;
    let tools = chat.tools.map(|tools| format.describe(tools.get())).transpose();
    let mut conversation = Conversation {
        tools: tools.map_err(|cause| wrong(format!("tools: {cause}")))?.unwrap_or_default(),
        ..Default::default()
    };
    for (index, message) in chat.messages.into_iter().enumerate() {
        add(&mut conversation, message, index == 0, format)
            .map_err(|cause| Error { index: Some(index), ..wrong(format!("messages[{index}]: {cause}")) })?;
    }
    if conversation.turns.is_empty() {
        return Err(wrong("messages has none from the user".to_owned()));
    }
    Ok(conversation)
}

fn add(conversation: &mut Conversation, message: &RawValue, is_first: bool, format: ToolFormat) -> Result<(), String> {
    let Message { role, content, tool_calls } =
        serde_json::from_str(message.get()).map_err(|cause| cause.to_string())?;
    let keys: BTreeMap<String, &RawValue> = serde_json::from_str(message.get()).map_err(|cause| cause.to_string())?;
    let matters = |(key, value): &(&String, &&RawValue)| {
        !(KNOWN_KEYS.contains(&key.as_str())
            || ["null", "[]", "\"\""].contains(&value.get())
            || (*key == "weight" && value.get() == "1"))
    };
    if let Some((key, _)) = keys.iter().find(matters) {
        return Err(format!("has {key:?}, which is not honoured; expected only {}", KNOWN_KEYS.join(", ")));
    }
    let calls: Vec<_> = tool_calls.into_iter().flatten().map(|call| call.function).collect();
    if content.is_none() && calls.is_empty() {
        return Err("content is missing".to_owned());
    }
    let mut text = content.map(text).transpose()?.unwrap_or_default();
    match (role, conversation.turns.last_mut().filter(|turn| turn.reply.is_none())) {
        (Role::Assistant, Some(open)) => {
            if !calls.is_empty() {
                text = [text, format.calls(&calls)?].join("\n").trim_start_matches('\n').to_owned();
            }
            open.reply = Some(Said { text, of_tool: !calls.is_empty() });
        }
        _ if !calls.is_empty() => return Err("has tool_calls, but is not a reply of the assistant".to_owned()),
        (Role::System, _) if is_first => conversation.system = text,
        (Role::Tool, Some(open)) if open.prompt.of_tool => open.prompt.text.extend([format.between_results(), &text]),
        (Role::User | Role::Tool, None) => {
            conversation.turns.push(Turn { prompt: Said { text, of_tool: role == Role::Tool }, reply: None });
        }
        _ => {
            return Err(
                "is out of turn; after a system message, the user or tools alternate with the assistant".to_owned()
            );
        }
    }
    Ok(())
}
