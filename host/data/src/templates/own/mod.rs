//! A model's own chat template, rendered as transformers renders it.
//!
//! A chat is rendered and tokenized whole, so that its ids are those of `apply_chat_template`. A template does not say
//! where its replies are, nor what it leaves out. [`locate`] and [`coverage`] find both by rendering variants of the
//! chat, and [`layout`] puts back what must be trained.

mod call_probe;
mod coverage;
pub mod jinja;
mod layout;
mod locate;
pub mod python;

use fthost_config::DataSettings;
use fthost_types::{Error, Reason, Result};
use minijinja::Value;

use self::call_probe::OwnThinkTags;
use self::jinja::{Jinja, TEMPLATE_NAME, json_value, message_value};
pub use self::layout::Layout;
use crate::message::{Message, REASONING_KEYS, Role, THINK_TAGS};
use crate::{Tokenizer, bad_dataset};

// These unlikely texts stand for the messages of the chats that a template is probed with.
const PROBE_REPLY: &str = "Zq7";
const PROBE_FOLLOW_UP: &str = "Zq8";
const PROBE_REASONING: &str = "Zq9";
/// A template for tool use may fail without tools, so it is probed with these.
pub const PROBE_TOOLS: &str = r#"[{"type": "function", "function": {"name": "look_up", "description": "Looks up.",
    "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}},
    "required": ["word"]}}}]"#;

pub struct OwnTemplate {
    jinja: Jinja,
    default_system: String,
    /// Whether reasoning is trained at all.
    trains_reasoning: bool,
    /// Whether the reasoning of earlier replies is trained too.
    preserve_thinking: bool,
    /// The key of a message from which the template writes reasoning, if there is one.
    reasoning_key: Option<&'static str>,
    /// Whether the template writes reasoning, and marks it with something other than `</think>`.
    has_own_think_tags: bool,
    /// The texts around such reasoning, if the template writes it only before tool calls, as Gemma 4's does.
    think_tags_before_calls: Option<OwnThinkTags>,
    /// The token that ends a reply's tool calls, if it is not what ends other replies. gpt-oss has `<|call|>`.
    pub end_of_calls: Option<u32>,
    /// The text that ends the last reply of a chat, such as `<|im_end|>\n`.
    pub reply_suffix: String,
    /// The text that ends a reply when another message follows it.
    earlier_reply_suffix: String,
    /// The text that the template appends to every chat, whoever spoke last. Some always write the assistant's header.
    chat_suffix: String,
    /// The end of the generation prompt that earlier replies do not have before them, such as `<think>\n`.
    generation_prompt_tail: String,
    pub begins_with_bos: bool,
}

/// Returns the start that two texts share, without the first half of a marker such as `<|end|>` or `[INST]`.
fn common_prefix<'a>(text: &'a str, other: &str) -> &'a str {
    let len = text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    let shared = &text[..text.floor_char_boundary(len)];
    match shared.rfind(['<', '[', '>', ']']) {
        Some(open) if len < text.len() && shared[open..].starts_with(['<', '[']) => &shared[..open],
        _ => shared,
    }
}

/// Splits a text after its first marker and the white space that follows it.
fn split_after_marker(text: &str) -> (&str, &str) {
    let rest = text.split_once(['>', ']']).map_or("", |(_, rest)| rest.trim_start());
    text.split_at(text.len() - rest.len())
}

/// Returns the variables that transformers gives a template, when it is called with these settings.
pub fn variables(tokenizer: &Tokenizer, settings: &DataSettings) -> Vec<(String, Value)> {
    let mut variables: Vec<_> =
        tokenizer.roles.iter().map(|(role, text)| (role.clone(), text.as_str().into())).collect();
    if let Some(is_on) = settings.thinking.asked() {
        variables.push(("enable_thinking".to_owned(), is_on.into()));
    }
    if settings.preserve_thinking {
        variables.push(("preserve_thinking".to_owned(), true.into()));
    }
    variables
}

impl OwnTemplate {
    /// Set `for_tools` for a template that only chats with tools are given to.
    pub fn new(source: &str, for_tools: bool, tokenizer: &Tokenizer, settings: &DataSettings) -> Result<Self> {
        let build = || {
            let mut template = Self {
                jinja: Jinja::new(source, variables(tokenizer, settings))?,
                default_system: settings.default_system.clone().unwrap_or_default(),
                trains_reasoning: settings.thinking.keeps_reasoning(),
                preserve_thinking: settings.preserve_thinking,
                reasoning_key: None,
                has_own_think_tags: false,
                think_tags_before_calls: None,
                end_of_calls: None,
                reply_suffix: String::new(),
                earlier_reply_suffix: String::new(),
                chat_suffix: String::new(),
                generation_prompt_tail: String::new(),
                begins_with_bos: false,
            };
            let tools = if for_tools { Some(json_value(PROBE_TOOLS)?) } else { None };
            template.probe(tools.as_ref(), tokenizer)?;
            template.probe_calls(tokenizer);
            Ok(template)
        };
        build().map_err(|error: Error| {
            Error::invalid(Reason::BadModel, format!("{error}; name a template with `template`"))
        })
    }

    /// Learns what the template writes around a reply, by rendering minimal chats.
    fn probe(&mut self, tools: Option<&Value>, tokenizer: &Tokenizer) -> Result<()> {
        let plain = |role, text: &str| message_value(&Message::new(role, text.to_owned()), "");
        let messages =
            [plain(Role::User, "a")?, plain(Role::Assistant, PROBE_REPLY)?, plain(Role::User, PROBE_FOLLOW_UP)?];
        let prompt = self.jinja.render(&messages[..1], tools, true)?;
        let answered = self.jinja.render(&messages[..2], tools, false)?;
        let continued = self.jinja.render(&messages, tools, true)?;
        let (Some((_, reply_suffix)), Some((before, after))) =
            (answered.rsplit_once(PROBE_REPLY), continued.split_once(PROBE_REPLY))
        else {
            return Err(bad_dataset(format!("{TEMPLATE_NAME} leaves the assistant's replies out")));
        };

        // What follows the reply's first marker is not part of the reply, if it ends a chat without any reply too.
        let (first_marker, rest) = split_after_marker(reply_suffix);
        let is_eos = tokenizer.roles.get("eos_token").is_some_and(|eos| eos == rest.trim());
        let follows_user = self.jinja.render(&messages[..1], tools, false).is_ok_and(|text| text.ends_with(rest));
        let reply_suffix = if follows_user && !is_eos && !after.starts_with(reply_suffix) {
            self.chat_suffix = rest.to_owned();
            first_marker
        } else {
            reply_suffix
        };
        self.reply_suffix = reply_suffix.to_owned();
        self.earlier_reply_suffix = match common_prefix(reply_suffix, after) {
            // The two differ from their first marker on, as `<|return|>` and `<|end|>` do.
            "" if !reply_suffix.is_empty() => split_after_marker(after).0.to_owned(),
            shared => shared.to_owned(),
        };
        self.generation_prompt_tail = prompt.strip_prefix(before).unwrap_or_default().to_owned();
        self.begins_with_bos = tokenizer.strip_bos(&answered) != answered;

        let mut with_reasoning = Message::new(Role::Assistant, PROBE_REPLY.to_owned());
        with_reasoning.reasoning_content = Some(PROBE_REASONING.to_owned());
        for key in REASONING_KEYS {
            let reply = message_value(&with_reasoning, key)?;
            let text = self.jinja.render(&[messages[0].clone(), reply], tools, false).unwrap_or_default();
            if text.contains(PROBE_REASONING) {
                self.reasoning_key = Some(key);
                self.has_own_think_tags = !THINK_TAGS.any_in(&text);
                break;
            }
        }
        Ok(())
    }

    /// Returns the message as this template is given it.
    fn value(&self, message: &Message) -> Result<Value> {
        message_value(message, self.reasoning_key.unwrap_or(REASONING_KEYS[0]))
    }
}
