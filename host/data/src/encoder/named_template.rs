//! Applies a named template as LLaMA-Factory does: each piece of the template is tokenized by itself.

use fthost_types::Result;

use super::Encoder;
use crate::chat::Chat;
use crate::message::{Message, Role, THINK_TAGS};
use crate::omission::{Omission, Omissions};
use crate::tag_pair::TagPair;
use crate::templates::named::{NamedTemplate, Piece};
use crate::templates::{RenderMode, TruncatedIds, TurnIds};
use crate::{bad_dataset, media};

/// Removes every block of reasoning from a reply's text.
fn strip_reasoning(mut text: &str, tags: TagPair) -> String {
    let mut stripped = String::new();
    while let Some((before, after)) = tags.find_in(text).and_then(|block| text.split_once(block.with_tags)) {
        stripped += before;
        text = after;
    }
    stripped += text;
    stripped.trim_start_matches('\n').to_owned()
}

/// Whether the turn at `index` is only context for the last turn, which is the one that is trained or sampled.
fn is_history(chat: &Chat, index: usize, mode: RenderMode) -> bool {
    mode != RenderMode::AllReplies && index + 1 < chat.turns.len()
}

impl Encoder {
    /// Refuses messages with a placeholder such as `<image>`, if the template would put media in its place.
    pub(crate) fn check_media_placeholders<'a>(&self, mut messages: impl Iterator<Item = &'a Message>) -> Result<()> {
        let Some(template) = self.named_template().filter(|template| template.is_multimodal) else { return Ok(()) };
        messages.try_for_each(|message| media::check_placeholders(message, template.name))
    }

    /// Adds what a named template leaves out of `chat` to `omissions`.
    pub(super) fn add_named_omissions(
        &self,
        template: &NamedTemplate,
        chat: &Chat,
        mode: RenderMode,
        omissions: &mut Omissions,
    ) {
        let is_called =
            |name: &String| chat.messages().flat_map(|message| &message.calls).any(|call| call.name == *name);
        for message in chat.all_messages() {
            // The name in a tool's result only repeats that of the call.
            if message.name.as_ref().is_some_and(|name| message.role != Role::Tool || !is_called(name)) {
                omissions.add(Omission::Name);
            }
            for (key, _) in &message.other_keys {
                omissions.add_key(key);
            }
        }
        for (index, turn) in chat.turns.iter().enumerate() {
            let Some(reply) = &turn.reply else { continue };
            if template.think_tags != THINK_TAGS && reply.has_reasoning_in_text() {
                omissions.add(Omission::ThinkTagsInAnswer);
            }
            // Only a reasoning template looks for reasoning inside a reply's text. The others leave the text as it is.
            let block = template.think_tags.find_in(&reply.text).filter(|_| template.is_reasoning);
            let reasoning = reply.reasoning_content.as_deref().or(block.map(|block| block.inner));
            if reasoning.is_none_or(|reasoning| reasoning.trim().is_empty()) {
                continue;
            }
            if !self.settings.thinking.keeps_reasoning() {
                omissions.add(Omission::ReasoningTurnedOff);
            } else if is_history(chat, index, mode) && !self.settings.preserve_thinking {
                omissions.add(Omission::EarlierReasoning);
            } else if !template.is_reasoning {
                omissions.add(Omission::ReasoningBetweenTags);
            }
        }
    }

    /// Tokenizes `pieces` into `out`. The texts in `content`, joined, are the message that the pieces surround.
    fn tokenize_pieces(&self, pieces: &[Piece], content: &[&str], out: &mut TruncatedIds) -> Result<()> {
        let sink = &mut |ids: &[u32]| {
            out.extend(ids);
            Ok(())
        };
        for piece in pieces {
            match *piece {
                Piece::Text(text) => self.tokenizer.encode(text, sink)?,
                Piece::Around(before, after) => {
                    let texts = [&[before], content, &[after]].concat();
                    self.tokenizer.encode(&texts.concat(), sink)?;
                }
                Piece::Token(name) => sink(&[self.required_token(name)?])?,
                Piece::Bos => sink(self.tokenizer.bos.as_slice())?,
                Piece::Eos => sink(&[self.required_eos()?])?,
            }
        }
        Ok(())
    }

    /// Tokenizes the prompt of the turn at `index`. The first also has the prefix, the system text and the tools.
    fn tokenize_prompt(
        &self,
        template: &NamedTemplate,
        chat: &Chat,
        index: usize,
        out: &mut TruncatedIds,
    ) -> Result<()> {
        let tools = match &chat.tools {
            Some(json) if index == 0 => {
                let described = template.tool_format.describe_tools(json, chat.are_tools_quoted);
                described.map_err(|cause| bad_dataset(format!("tools: {cause}")))?
            }
            _ => String::new(),
        };
        let mut content: Vec<&str> = Vec::new();
        if index == 0 {
            self.tokenize_pieces(template.prefix, &[], out)?;
            let default_system = self.settings.default_system.as_deref().unwrap_or(template.default_system);
            let system = if chat.system.is_empty() { default_system } else { &chat.system };
            if !system.is_empty() || !tools.is_empty() {
                match template.system {
                    [Piece::Around(before, after)] if template.system_in_user => {
                        content.extend([before, system, &tools, after])
                    }
                    pieces => self.tokenize_pieces(pieces, &[system, &tools], out)?,
                }
            }
        }

        // A prompt has several messages only if they are the results of several tools.
        let messages = &chat.turns[index].prompt;
        for (position, message) in messages.iter().enumerate() {
            if position > 0 {
                content.push(template.tool_format.result_separator());
            }
            content.push(&message.text);
        }
        let pieces = match template.tool_result {
            Some(tool_result) if messages[0].role == Role::Tool => tool_result,
            _ => template.user,
        };
        self.tokenize_pieces(pieces, &content, out)
    }

    /// Tokenizes the turn at `index`, and keeps at most `limit` ids each of its prompt and of its reply.
    pub(super) fn tokenize_named_turn(
        &self,
        template: &NamedTemplate,
        chat: &Chat,
        index: usize,
        mode: RenderMode,
        limit: usize,
    ) -> Result<TurnIds> {
        let thinking = self.settings.thinking;
        let is_history = is_history(chat, index, mode);
        let keeps_reasoning = thinking.keeps_reasoning() && (!is_history || self.settings.preserve_thinking);
        let reply = chat.turns[index].reply.as_ref();
        let text = reply.map(|reply| reply_text(template, reply, keeps_reasoning)).transpose()?;

        let mut turn = TurnIds::with_limit(limit);
        self.tokenize_prompt(template, chat, index, &mut turn.prompt)?;

        // A reasoning template gives a reply without reasoning an empty block of it. That block is trained as the
        // start of the reply, or else it ends the prompt and so turns reasoning off.
        let tags = template.think_tags;
        let has_think_tag = text.as_deref().is_some_and(|text| tags.any_in(text));
        if template.is_reasoning && !has_think_tag && !is_history {
            if !thinking.trains_empty_reasoning() {
                turn.prompt.extend(&self.tokenizer.ids(&tags.wrap(""))?);
            } else if reply.is_some() {
                turn.reply.extend(&self.tokenizer.ids(&tags.wrap(""))?);
            }
        }

        if let Some((reply, text)) = reply.zip(text) {
            let pieces = match template.tool_call {
                Some(tool_call) if !reply.calls.is_empty() => tool_call,
                _ => template.assistant,
            };
            self.tokenize_pieces(pieces, &[&text], &mut turn.reply)?;
        }
        Ok(turn)
    }
}

/// Returns all that the assistant says in a reply: its reasoning if that is kept, its answer, and its tool calls.
fn reply_text(template: &NamedTemplate, reply: &Message, keeps_reasoning: bool) -> Result<String> {
    let mut text = match &reply.reasoning_content {
        Some(reasoning) if keeps_reasoning => template.think_tags.wrap(reasoning.trim_matches('\n')) + &reply.text,
        _ => reply.text.clone(),
    };
    if template.is_reasoning && !keeps_reasoning {
        text = strip_reasoning(&text, template.think_tags);
    }
    if !reply.calls.is_empty() {
        let calls = template.tool_format.format_calls(&reply.calls).map_err(bad_dataset)?;
        text += reply.before_calls;
        text += &calls;
    }
    Ok(text)
}
