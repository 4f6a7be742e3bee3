//! Cuts a rendered chat into prompts and replies, and restores what a reply must be trained with.
//!
//! Templates are written for serving, and some drop what they need not show again. Two such losses are undone: the
//! reasoning of the last trained reply, and system text or tools that only the generation prompt has.

use fthost_types::{Error, Reason, Result};

use super::OwnTemplate;
use super::coverage::{Coverage, contains_field};
use super::jinja::{TEMPLATE_NAME, json_value};
use super::locate::{Rendering, Transcript};
use crate::chat::Chat;
use crate::message::{Message, Role, THINK_TAGS};
use crate::omission::{Omission, Omissions};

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

/// A chat's whole text, with one entry for each of its turns. One more holds any text that the template writes after them.
pub struct Layout {
    pub turns: Vec<TurnText>,
    pub omissions: Omissions,
}

/// Returns a prompt without the empty thought at its end. Some templates write only the closing tag of one.
fn without_closed_thought(prompt: &str) -> &str {
    let Some(before) = prompt.trim_end().strip_suffix(END_THINK_TAG) else { return prompt };
    before.trim_end().strip_suffix(THINK_TAG).unwrap_or(before)
}

/// Returns a reply without the empty thought at its start, or without the half of one that the prompt left to it.
fn without_empty_thought(reply: &str) -> &str {
    let inside = reply.trim_start().strip_prefix(THINK_TAG).unwrap_or(reply);
    inside.trim_start().strip_prefix(END_THINK_TAG).map_or(reply, |answer| answer.trim_start_matches('\n'))
}

/// Cuts a rendering into a turn for each reply. The last turn has no reply, and holds whatever text is left.
fn cut_into_turns(transcript: &Transcript, rendering: &Rendering) -> Result<Vec<TurnText>> {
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

fn writes_tools(transcript: &Transcript, rendering: &Rendering) -> bool {
    transcript.tools.is_none() || transcript.render_without_tools(rendering).ok().as_ref() != Some(&rendering.text)
}

impl OwnTemplate {
    /// With `add_generation_prompt`, a chat whose last turn has no reply ends with the assistant's header.
    pub fn lay_out(&self, chat: &Chat, add_generation_prompt: bool) -> Result<Layout> {
        if chat.turns.len() > MAX_TURNS {
            return Err(Error::invalid(
                Reason::TooLarge,
                format!("has more than the limit of {MAX_TURNS} turns for {TEMPLATE_NAME}"),
            ));
        }
        let system = [&chat.system, &self.default_system].into_iter().find(|text| !text.is_empty());
        // An empty system message stays, since it keeps some templates from writing a system text of their own.
        let system = match chat.system_message.clone() {
            Some(message) => Some(Message { text: system.cloned().unwrap_or_default(), ..*message }),
            None => system.map(|text| Message::new(Role::System, text.clone())),
        };
        let tools = chat.tools.as_deref().map(json_value).transpose().map_err(|error| error.at("tools"))?;
        let transcript = Transcript::new(self, system.iter().chain(chat.messages()).collect(), tools)?;
        let count = transcript.messages.len();
        // The index of each turn's reply among the messages.
        let replies: Vec<usize> =
            (0..count).filter(|index| transcript.messages[*index].role == Role::Assistant).collect();

        let whole = transcript.render(count, add_generation_prompt)?;
        let mut turns = cut_into_turns(&transcript, &whole)?;
        let mut has_tools = writes_tools(&transcript, &whole);
        drop(whole);
        let mut coverage = Coverage::of(&transcript, count, add_generation_prompt);
        let last_trained = replies.iter().rposition(|index| !transcript.messages[*index].is_untrained);
        let last_trained = last_trained.filter(|_| !add_generation_prompt);

        if let Some(last) = last_trained {
            let has_system =
                system.as_ref().is_none_or(|system| coverage.writes_text(0, system, &joined(&turns[..=last])));
            if !has_system || !has_tools {
                let in_prompt = Coverage::of(&transcript, replies[last], true);
                let prompt = transcript.render(replies[last], true)?;
                let gains_system =
                    !has_system && system.iter().any(|system| in_prompt.writes_text(0, system, &prompt.text));
                let gains_tools = !has_tools && writes_tools(&transcript, &prompt);
                if gains_system || gains_tools {
                    replace_prompt(&mut turns, cut_into_turns(&transcript, &prompt)?);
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
        if let Some(last) =
            last_trained.map(|last| &turns[last]).filter(|last| !last.missing_from_prompt.trim().is_empty())
        {
            omissions.add(Omission::PromptEnd(last.missing_from_prompt.clone()));
        }
        if !has_tools {
            omissions.add(Omission::Tools);
        }
        let text = joined(&turns);
        for (index, message) in transcript.messages.iter().enumerate() {
            coverage.report(index, message, &text, &mut omissions);
        }
        for (turn, index) in turns.iter().zip(&replies) {
            let answer = transcript.messages[*index].reasoning_and_answer().1;
            if !contains_field(&turn.reply, answer) && coverage.writes_text(*index, transcript.messages[*index], &text)
            {
                omissions.add(Omission::TextOutsideReply);
            }
        }
        if turns.len() > chat.turns.len() {
            turns.pop_if(|turn| turn.prompt.is_empty());
        }
        Ok(Layout { turns, omissions })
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
        let (Some(thought), answer) = message.reasoning_and_answer() else { return Ok(()) };
        // The answer may repeat the reasoning, so the reply must hold it besides the answer.
        let shows_thought = |reply: &str| {
            let (before, after) = reply.rsplit_once(answer.trim()).unwrap_or((reply, ""));
            contains_field(before, thought) || contains_field(after, thought)
        };
        if shows_thought(&turn.reply) {
            return Ok(());
        } else if !self.trains_reasoning {
            omissions.add(Omission::ReasoningTurnedOff);
            return Ok(());
        } else if !must_keep_reasoning {
            omissions.add(Omission::EarlierReasoning);
            return Ok(());
        }

        // The template may write the reasoning if the reply is the last, and has it under the template's own key.
        let reasoning = self.reasoning_key.map(|_| thought.to_owned());
        let separated = Message { text: answer.to_owned(), reasoning, ..message.clone() };
        let shortened = transcript.ending_with(index, &separated)?;
        let rendering = shortened.render(index + 1, false)?;
        let start = shortened.reply_start(&rendering, index)?;
        let header = &rendering.text[..start.at];
        let reply = shortened.up_to_end_of_last_reply(&rendering).get(start.at..).unwrap_or_default();

        if shows_thought(reply) {
            turn.take_reply_as_last(header, reply, &self.generation_prompt_tail);
            turn.missing_from_prompt = start.missing_from_prompt;
        } else if !turn.insert_thought(thought, reply) {
            omissions.add(Omission::ReasoningBetweenTags);
        }
        Ok(())
    }
}

fn opens_thought(prompt: &str) -> bool {
    prompt.trim_end().ends_with(THINK_TAG)
}

impl TurnText {
    /// Takes the `reply` that the template writes after `header` when that reply is the last. An earlier reply may have
    /// an empty thought in its prompt, where the last has an open one:
    ///
    /// ```text
    /// before  <assistant><think></think>⟦No.⟧
    /// after   <assistant><think>\n⟦7 times 13.</think>No.⟧
    /// ```
    fn take_reply_as_last(&mut self, header: &str, reply: &str, generation_prompt_tail: &str) {
        let prompt = without_closed_thought(&self.prompt);
        self.prompt = if header.ends_with(generation_prompt_tail) && !prompt.ends_with(generation_prompt_tail) {
            [prompt, generation_prompt_tail].concat()
        } else if let Some(tag) = header.rfind(THINK_TAG).filter(|_| opens_thought(header)) {
            [prompt.trim_end().strip_suffix(THINK_TAG).unwrap_or(prompt), &header[tag..]].concat()
        } else {
            prompt.to_owned()
        };
        self.reply = reply.to_owned();
    }

    /// Writes `thought` before a `reply` that the template has written without it. Returns whether the generation prompt
    /// opens the thought, as in the first of these. Otherwise the reply opens it.
    ///
    /// ```text
    /// <assistant><think>\n⟦7 times 13.\n</think>\n\nNo.⟧
    /// <assistant>⟦<think>\n7 times 13.\n</think>\n\nNo.⟧
    /// ```
    fn insert_thought(&mut self, thought: &str, reply: &str) -> bool {
        let generation_prompt = [self.prompt.as_str(), &self.missing_from_prompt].concat();
        let is_opened = opens_thought(&generation_prompt);
        if is_opened {
            self.prompt = generation_prompt;
            self.missing_from_prompt.clear();
        } else {
            self.prompt.truncate(without_closed_thought(&self.prompt).len());
            self.missing_from_prompt = generation_prompt[self.prompt.len()..].to_owned();
        }
        let [opening, reply_suffix] = THINK_TAGS;
        self.reply =
            [if is_opened { "" } else { opening }, thought, reply_suffix, without_empty_thought(reply)].concat();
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
