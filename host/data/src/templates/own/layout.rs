//! Splits a rendered chat into prompts and replies, and restores what a reply must be trained with.
//!
//! Templates are written for serving, and some drop what they need not show again. Two such omissions are undone: the
//! reasoning of the last trained reply, and system text or tools that only the generation prompt has.

use std::ops::Range;

use fthost_types::{Error, Reason, Result};

use super::OwnTemplate;
use super::call_probe::OwnThinkTags;
use super::coverage::{Coverage, contains_field};
use super::jinja::{TEMPLATE_NAME, json_value};
use super::locate::{Rendering, Transcript};
use crate::chat::Chat;
use crate::message::{Message, Role, THINK_TAGS};
use crate::omission::{Omission, Omissions};
use crate::templates::TurnIds;
use crate::tokenizer::Tokenizer;

const MAX_TURNS: usize = 512;
const THINK_TAG: &str = "<think>";
const END_THINK_TAG: &str = "</think>";

#[derive(Default)]
pub struct TurnText {
    pub prompt: String,
    pub reply: String,
    /// The end of the generation prompt that `prompt` lacks.
    missing_from_prompt: String,
    /// Whether the reply lacks tool calls that its message has. Training on it would teach the model not to make them.
    pub lacks_calls: bool,
}

/// A chat's whole text, with one entry for each of its turns. One more holds any text that the template writes after
/// them.
pub struct Layout {
    pub turns: Vec<TurnText>,
    pub omissions: Omissions,
}

impl Layout {
    /// Returns the layout of a text that no template has written.
    pub fn of_one_turn(prompt: &str, reply: &str) -> Self {
        let turn = TurnText { prompt: prompt.to_owned(), reply: reply.to_owned(), ..TurnText::default() };
        Self { turns: vec![turn], omissions: Omissions::default() }
    }

    /// Tokenizes the whole text at once, and divides its tokens among the turns. At most `limit` ids are kept of each
    /// prompt and of each reply.
    pub fn tokenize(&self, tokenizer: &Tokenizer, limit: usize) -> Result<Vec<TurnIds>> {
        // The text is a sequence of parts. The even ones are prompts, and the odd ones are replies.
        let is_prompt = |part: usize| part.is_multiple_of(2);
        let mut text = String::new();
        let mut part_ends = Vec::new();
        for turn in &self.turns {
            for part in [&turn.prompt, &turn.reply] {
                text += part;
                part_ends.push(text.len());
            }
        }
        let mut turns: Vec<_> = self.turns.iter().map(|_| TurnIds::with_limit(limit)).collect();
        let mut part = 0;
        tokenizer.encode_with_offsets(&text, &mut |id, bytes| {
            let bytes = if tokenizer.is_added_token(id) { without_white_space(&text, bytes) } else { bytes };
            // A token that is partly a reply's belongs to the reply.
            let is_past =
                |part| if is_prompt(part) { bytes.end > part_ends[part] } else { bytes.start >= part_ends[part] };
            while part + 1 < part_ends.len() && is_past(part) {
                part += 1;
            }
            let turn = &mut turns[part / 2];
            let ids = if is_prompt(part) { &mut turn.prompt } else { &mut turn.reply };
            ids.extend(&[id]);
            Ok(())
        })?;
        Ok(turns)
    }
}

/// Narrows the range of a token to its own text. One that strips white space, as Phi's `<|assistant|>` does, may
/// otherwise reach into the reply beside it.
fn without_white_space(text: &str, bytes: Range<usize>) -> Range<usize> {
    let Some(token) = text.get(bytes.clone()).filter(|token| !token.trim().is_empty()) else { return bytes };
    let start = bytes.end - token.trim_start().len();
    start..start + token.trim().len()
}

/// Returns a prompt without the empty `<think>` block at its end. Some templates write only the closing tag of one.
fn strip_trailing_empty_think(prompt: &str) -> &str {
    let Some(before) = prompt.trim_end().strip_suffix(END_THINK_TAG) else { return prompt };
    before.trim_end().strip_suffix(THINK_TAG).unwrap_or(before)
}

/// Returns a reply without the empty `<think>` block at its start, or without the half of one that the prompt left to
/// it.
fn strip_leading_empty_think(reply: &str) -> &str {
    let inside = reply.trim_start().strip_prefix(THINK_TAG).unwrap_or(reply);
    inside.trim_start().strip_prefix(END_THINK_TAG).map_or(reply, |answer| answer.trim_start_matches('\n'))
}

/// Splits a rendering into a turn for each reply. One more turn follows, with no reply, and holds whatever text is
/// left.
fn split_into_turns(transcript: &Transcript, rendering: &Rendering) -> Result<Vec<TurnText>> {
    let mut turns = Vec::new();
    let mut done = 0;
    for (range, start) in transcript.replies(rendering)? {
        turns.push(TurnText {
            prompt: rendering.text[done..range.start].to_owned(),
            reply: rendering.text[range.clone()].to_owned(),
            missing_from_prompt: start.missing_from_prompt,
            lacks_calls: false,
        });
        done = range.end;
    }
    turns.push(TurnText { prompt: rendering.text[done..].to_owned(), ..TurnText::default() });
    Ok(turns)
}

fn joined(turns: &[TurnText]) -> String {
    Vec::from_iter(turns.iter().flat_map(|turn| [turn.prompt.as_str(), &turn.reply])).concat()
}

/// Whether the template writes the chat's tools, if it has any. It does if leaving them out changes the rendering.
fn writes_tools(transcript: &Transcript, rendering: &Rendering) -> bool {
    transcript.tools.is_none() || transcript.render_without_tools(rendering).ok().as_ref() != Some(&rendering.text)
}

/// Adds to `omissions` each field of a message that `turns` lack, and each answer that they have outside its own reply.
/// `replies` has the index of each turn's reply among the messages.
fn add_unwritten_fields(
    transcript: &Transcript,
    coverage: &Coverage,
    turns: &[TurnText],
    replies: &[usize],
    omissions: &mut Omissions,
) {
    let text = joined(turns);
    for (index, message) in transcript.messages.iter().enumerate() {
        coverage.report(index, message, &text, omissions);
    }
    for (turn, &index) in turns.iter().zip(replies) {
        let message = transcript.messages[index];
        if !contains_field(&turn.reply, message.answer()) && coverage.writes_text(index, message, &text) {
            omissions.add(Omission::TextOutsideReply);
        }
    }
}

impl OwnTemplate {
    /// Renders a chat, and splits the text into turns. With `add_generation_prompt`, a chat whose last turn has no
    /// reply ends with the assistant's header.
    pub fn lay_out(&self, chat: &Chat, add_generation_prompt: bool) -> Result<Layout> {
        if chat.turns.len() > MAX_TURNS {
            return Err(Error::invalid(
                Reason::TooLarge,
                format!("has more than the limit of {MAX_TURNS} turns for {TEMPLATE_NAME}"),
            ));
        }
        let system = self.system_message(chat);
        let tools = chat.tools.as_deref().map(json_value).transpose().map_err(|error| error.at("tools"))?;
        let transcript = Transcript::new(self, system.iter().chain(chat.messages()).collect(), tools)?;
        let count = transcript.messages.len();
        // The index of each turn's reply among the messages.
        let replies: Vec<usize> =
            (0..count).filter(|index| transcript.messages[*index].role == Role::Assistant).collect();

        let whole = transcript.render(count, add_generation_prompt)?;
        let mut turns = split_into_turns(&transcript, &whole)?;
        let mut has_tools = writes_tools(&transcript, &whole);
        drop(whole);
        let mut coverage = Coverage::of(&transcript, count, add_generation_prompt);
        let last_trained = replies.iter().rposition(|index| !transcript.messages[*index].is_untrained);
        let last_trained = last_trained.filter(|_| !add_generation_prompt);

        // Some templates write the system text or the tools only into a generation prompt. Then the generation prompt
        // for the last trained reply takes the place of all that comes before that reply.
        if let Some(last) = last_trained {
            let has_system =
                system.as_ref().is_none_or(|system| coverage.writes_text(0, system, &joined(&turns[..=last])));
            if !has_system || !has_tools {
                let in_prompt = Coverage::of(&transcript, replies[last], true);
                let prompt = transcript.render(replies[last], true)?;
                let gains_system =
                    !has_system && system.as_ref().is_some_and(|system| in_prompt.writes_text(0, system, &prompt.text));
                let gains_tools = !has_tools && writes_tools(&transcript, &prompt);
                if gains_system || gains_tools {
                    replace_prompt(&mut turns, split_into_turns(&transcript, &prompt)?);
                    coverage.replace_start(replies[last], in_prompt);
                    has_tools |= gains_tools;
                }
            }
        }

        let mut omissions = Omissions::default();
        for (number, (turn, index)) in turns.iter_mut().zip(&replies).enumerate() {
            let must_keep_reasoning = self.preserve_thinking || Some(number) == last_trained;
            self.restore_reasoning(&transcript, *index, turn, must_keep_reasoning, &mut omissions)?;
            turn.lacks_calls = !coverage.writes_calls(*index, transcript.messages[*index], &turn.reply);
        }
        if let Some(last) = last_trained {
            let missing = &turns[last].missing_from_prompt;
            if !missing.trim().is_empty() {
                omissions.add(Omission::PromptEnd(missing.clone()));
            }
        }
        if !has_tools {
            omissions.add(Omission::Tools);
        }
        add_unwritten_fields(&transcript, &coverage, &turns, &replies, &mut omissions);
        if turns.len() > chat.turns.len() {
            turns.pop_if(|turn| turn.prompt.is_empty());
        }
        Ok(Layout { turns, omissions })
    }

    /// Returns the system message that the template is given: the chat's own, or else one with `default_system`.
    fn system_message(&self, chat: &Chat) -> Option<Message> {
        let text = if chat.system.is_empty() { &self.default_system } else { &chat.system };
        match chat.system_message.as_deref() {
            // An empty system message stays, since it keeps some templates from writing a system text of their own.
            Some(message) => Some(Message { text: text.clone(), ..message.clone() }),
            None if text.is_empty() => None,
            None => Some(Message::new(Role::System, text.clone())),
        }
    }

    /// Puts a reply's reasoning back if the template has left it out, or else records that it has.
    fn restore_reasoning(
        &self,
        transcript: &Transcript,
        index: usize,
        turn: &mut TurnText,
        must_keep_reasoning: bool,
        omissions: &mut Omissions,
    ) -> Result<()> {
        let message = transcript.messages[index];
        let (Some(reasoning), answer) = message.reasoning_and_answer() else { return Ok(()) };
        // The answer may repeat the reasoning, so the reply must hold it besides the answer.
        let shows_reasoning = |reply: &str| {
            let (before, after) = reply.rsplit_once(answer.trim()).unwrap_or((reply, ""));
            contains_field(before, reasoning) || contains_field(after, reasoning)
        };
        if shows_reasoning(&turn.reply) {
            if self.has_own_think_tags && message.has_reasoning_in_text() {
                omissions.add(Omission::ThinkTagsInAnswer);
            }
            return Ok(());
        } else if !self.trains_reasoning {
            omissions.add(Omission::ReasoningTurnedOff);
            return Ok(());
        } else if !must_keep_reasoning {
            omissions.add(Omission::EarlierReasoning);
            return Ok(());
        }

        // The template may write the reasoning if the reply is the last, and has it under the template's own key.
        let reasoning_content = self.reasoning_key.is_some().then(|| reasoning.to_owned());
        let separated = Message { text: answer.to_owned(), reasoning_content, ..message.clone() };
        let shortened = transcript.ending_with(index, &separated)?;
        let rendering = shortened.render(index + 1, false)?;
        let start = shortened.reply_start(&rendering, index)?;
        let header = &rendering.text[..start.at];
        let reply = shortened.up_to_end_of_last_reply(&rendering).get(start.at..).unwrap_or_default();

        if shows_reasoning(reply) {
            turn.take_reply_as_last(header, reply, &self.generation_prompt_tail);
            turn.missing_from_prompt = start.missing_from_prompt;
        } else if let Some(OwnThinkTags { open, close }) = &self.think_tags_before_calls {
            let is_opened = turn.prompt.ends_with(open);
            turn.reply = [if is_opened { "" } else { open }, reasoning, close, reply].concat();
            if turn.missing_from_prompt == *open {
                turn.missing_from_prompt.clear();
            }
        } else if !turn.insert_reasoning(reasoning, reply) {
            omissions.add(Omission::ReasoningBetweenTags);
        }
        Ok(())
    }
}

fn ends_with_open_think(prompt: &str) -> bool {
    prompt.trim_end().ends_with(THINK_TAG)
}

impl TurnText {
    /// Takes the `reply` that the template writes after `header` when that reply is the last. An earlier reply may have
    /// an empty `<think>` block in its prompt, where the last has an open one:
    ///
    /// ```text
    /// before  <assistant><think></think>⟦No.⟧
    /// after   <assistant><think>\n⟦7 times 13.</think>No.⟧
    /// ```
    fn take_reply_as_last(&mut self, header: &str, reply: &str, generation_prompt_tail: &str) {
        let prompt = strip_trailing_empty_think(&self.prompt);
        self.prompt = if header.ends_with(generation_prompt_tail) && !prompt.ends_with(generation_prompt_tail) {
            [prompt, generation_prompt_tail].concat()
        } else if let Some(tag) = header.rfind(THINK_TAG).filter(|_| ends_with_open_think(header)) {
            [prompt.trim_end().strip_suffix(THINK_TAG).unwrap_or(prompt), &header[tag..]].concat()
        } else {
            prompt.to_owned()
        };
        self.reply = reply.to_owned();
    }

    /// Writes `reasoning` before a `reply` that the template has written without it. Returns whether the generation
    /// prompt opens the `<think>` block, as in the first of these. Otherwise the reply opens it.
    ///
    /// ```text
    /// <assistant><think>\n⟦7 times 13.\n</think>\n\nNo.⟧
    /// <assistant>⟦<think>\n7 times 13.\n</think>\n\nNo.⟧
    /// ```
    fn insert_reasoning(&mut self, reasoning: &str, reply: &str) -> bool {
        let generation_prompt = [self.prompt.as_str(), &self.missing_from_prompt].concat();
        let is_opened = ends_with_open_think(&generation_prompt);
        if is_opened {
            self.prompt = generation_prompt;
            self.missing_from_prompt.clear();
        } else {
            self.prompt.truncate(strip_trailing_empty_think(&self.prompt).len());
            self.missing_from_prompt = generation_prompt[self.prompt.len()..].to_owned();
        }
        let open = if is_opened { "" } else { THINK_TAGS.open };
        self.reply = [open, reasoning, THINK_TAGS.close, strip_leading_empty_think(reply)].concat();
        is_opened
    }
}

/// Replaces all that comes before one reply with `prompt`, the turns of the generation prompt for that reply.
fn replace_prompt(turns: &mut [TurnText], prompt: Vec<TurnText>) {
    let last = prompt.len() - 1;
    for (number, (turn, new)) in turns.iter_mut().zip(prompt).enumerate() {
        if number < last {
            *turn = new;
        } else {
            turn.prompt = new.prompt.strip_suffix(&turn.missing_from_prompt).unwrap_or(&new.prompt).to_owned();
        }
    }
}
