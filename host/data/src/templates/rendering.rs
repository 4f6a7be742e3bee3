//! Applies a named template as LLaMA-Factory does, a piece at a time.

use fthost_types::Result;

use super::named::{NamedTemplate, Piece};
use super::{RenderMode, TruncatedIds};
use crate::chat::Chat;
use crate::message::{Message, Role, THINK_TAGS, enclosed};
use crate::omission::{Omission, Omissions};
use crate::{Encoder, bad_dataset};

fn without_thoughts(mut text: &str) -> String {
    let mut rest = String::new();
    while let Some((before, after)) = enclosed(text, THINK_TAGS).and_then(|[whole, _]| text.split_once(whole)) {
        rest += before;
        text = after;
    }
    (rest + text).trim_start_matches('\n').to_owned()
}

/// Whether a turn only leads up to the one that matters.
fn is_history(chat: &Chat, index: usize, mode: RenderMode) -> bool {
    mode != RenderMode::AllReplies && index + 1 < chat.turns.len()
}

impl Encoder {
    pub(crate) fn add_named_omissions(
        &self,
        template: &NamedTemplate,
        chat: &Chat,
        mode: RenderMode,
        omissions: &mut Omissions,
    ) {
        let is_called =
            |name: &String| chat.messages().flat_map(|message| &message.calls).any(|call| call.name == *name);
        for message in chat.system_message.as_deref().into_iter().chain(chat.messages()) {
            // The name in a tool's result only repeats that of the call.
            if message.name.as_ref().is_some_and(|name| message.role != Role::Tool || !is_called(name)) {
                omissions.add(Omission::Name);
            }
            message.other_keys.iter().for_each(|(key, _)| omissions.add_key(key));
        }
        for (index, turn) in chat.turns.iter().enumerate() {
            let Some(reply) = turn.reply.as_ref().filter(|reply| reply.reasoning_and_answer().0.is_some()) else {
                continue;
            };
            // A template that does not think leaves a reply's text as it is.
            if reply.reasoning.is_none() && !(template.is_reasoning && enclosed(&reply.text, THINK_TAGS).is_some()) {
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

    fn render(&self, pieces: &[Piece], content: &[&str], tokens: &mut TruncatedIds) -> Result<()> {
        let sink = &mut |ids: &[u32]| tokens.extend(ids);
        pieces.iter().try_for_each(|piece| match *piece {
            Piece::Text(text) => self.tokenizer.encode(text, sink),
            Piece::Around(before, after) => {
                self.tokenizer.encode(&[&[before], content, &[after]].concat().concat(), sink)
            }
            Piece::Token(name) => sink(&[self.token(name)?]),
            Piece::Bos => sink(self.tokenizer.bos.as_slice()),
            Piece::Eos => sink(&[self.eos()?]),
        })
    }

    fn render_prompt(
        &self,
        template: &NamedTemplate,
        chat: &Chat,
        index: usize,
        tokens: &mut TruncatedIds,
    ) -> Result<()> {
        let prompt = &chat.turns[index].prompt;
        let tools = chat.tools.as_deref().filter(|_| index == 0);
        let tools = tools.map(|json| template.tool_format.describe_tools(json)).transpose();
        let tools = tools.map_err(|cause| bad_dataset(format!("tools: {cause}")))?.unwrap_or_default();
        let mut content = Vec::new();
        if index == 0 {
            self.render(template.prefix, &[], tokens)?;
            let default = self.settings.default_system.as_deref().unwrap_or(template.default_system);
            match ([if chat.system.is_empty() { default } else { &chat.system }, &tools], template.system) {
                (["", ""], _) => {}
                ([system, tools], [Piece::Around(before, after)]) if template.system_in_user => {
                    content.extend([before, system, tools, after])
                }
                (texts, pieces) => self.render(pieces, &texts, tokens)?,
            }
        }
        content.extend(prompt.iter().flat_map(|said| [template.tool_format.result_separator(), &said.text]).skip(1));
        self.render(
            template.tool_result.filter(|_| prompt[0].role == Role::Tool).unwrap_or(template.user),
            &content,
            tokens,
        )
    }

    fn reply_text(&self, template: &NamedTemplate, reply: &Message, keeps_thought: bool) -> Result<String> {
        let mut text = match &reply.reasoning {
            Some(thought) if keeps_thought => {
                [THINK_TAGS[0], thought.trim_matches('\n'), THINK_TAGS[1], &reply.text].concat()
            }
            _ => reply.text.clone(),
        };
        if template.is_reasoning && !keeps_thought {
            text = without_thoughts(&text);
        }
        if !reply.calls.is_empty() {
            text.extend([reply.before_calls, &template.tool_format.format_calls(&reply.calls).map_err(bad_dataset)?]);
        }
        Ok(text)
    }

    /// The prompt and the reply of one turn, of which it keeps at most `keep` tokens each.
    pub(crate) fn named_turn(
        &self,
        template: &NamedTemplate,
        chat: &Chat,
        index: usize,
        mode: RenderMode,
        keep: usize,
    ) -> Result<[TruncatedIds; 2]> {
        let [mut prompt, mut tokens] = [keep; 2].map(TruncatedIds::with_limit);
        let thinking = self.settings.thinking;
        let is_history = is_history(chat, index, mode);
        let reply = &chat.turns[index].reply;
        let keeps_thought = thinking.keeps_reasoning() && (!is_history || self.settings.preserve_thinking);
        let text = reply.as_ref().map(|reply| self.reply_text(template, reply, keeps_thought)).transpose()?;
        self.render_prompt(template, chat, index, &mut prompt)?;
        let has_thought = text.as_ref().is_some_and(|text| THINK_TAGS.iter().any(|mark| text.contains(mark.trim())));
        if template.is_reasoning
            && !has_thought
            && !is_history
            && (text.is_some() || !thinking.trains_empty_reasoning())
        {
            let owner = if thinking.trains_empty_reasoning() { &mut tokens } else { &mut prompt };
            self.tokenizer.encode(&THINK_TAGS.concat(), &mut |ids| owner.extend(ids))?;
        }
        if let Some((reply, text)) = reply.as_ref().zip(text) {
            self.render(
                template.tool_call.filter(|_| !reply.calls.is_empty()).unwrap_or(template.assistant),
                &[&text],
                &mut tokens,
            )?;
        }
        Ok([prompt, tokens])
    }
}
