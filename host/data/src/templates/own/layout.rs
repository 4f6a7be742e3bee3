//! Cuts a rendered chat into prompts and replies, and restores what a reply must be trained with.
//!
//! Templates are written for serving, and some drop what they need not show again. Two such losses are undone: the
//! reasoning of the last trained reply, and system text or tools that only the generation prompt has.

use fthost_protocol::{Error, Result};

use super::OwnTemplate;
use super::coverage::{Coverage, holds};
use super::jinja::{NAME, json_value};
use super::locate::{Rendering, Transcript};
use crate::chat::Chat;
use crate::message::{Message, Role, THOUGHT};
use crate::omission::{Omission, Omissions};

const MAX_TURNS: usize = 512;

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
    let Some(before) = prompt.trim_end().strip_suffix(THOUGHT[1].trim()) else { return prompt };
    before.trim_end().strip_suffix(THOUGHT[0].trim()).unwrap_or(before)
}

/// Returns a reply without the empty thought at its start, or without the half of one that the prompt left to it.
fn without_empty_thought(reply: &str) -> &str {
    let inside = reply.trim_start().strip_prefix(THOUGHT[0].trim()).unwrap_or(reply);
    inside.trim_start().strip_prefix(THOUGHT[1].trim()).map_or(reply, |answer| answer.trim_start_matches('\n'))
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
                "too-large",
                format!("has more than the limit of {MAX_TURNS} turns for {NAME}"),
            ));
        }
        let system = [&chat.system, &self.default_system].into_iter().find(|text| !text.is_empty());
        let system = system.map(|text| Message::of(Role::System, text.clone()));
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
            let must_reason = self.preserve_thinking || Some(number) == last_trained;
            self.settle_reasoning(&transcript, *index, turn, must_reason, &mut omissions)?;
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
            let answer = transcript.messages[*index].thought_and_answer().1;
            if !holds(&turn.reply, answer) && coverage.writes_text(*index, transcript.messages[*index], &text) {
                omissions.add(Omission::TextOutsideReply);
            }
        }
        if turns.len() > chat.turns.len() {
            turns.pop_if(|turn| turn.prompt.is_empty());
        }
        Ok(Layout { turns, omissions })
    }

    /// Puts a reply's reasoning back if the template has left it out, or else records that it has.
    fn settle_reasoning(
        &self,
        transcript: &Transcript,
        index: usize,
        turn: &mut TurnText,
        must_reason: bool,
        omissions: &mut Omissions,
    ) -> Result<()> {
        let message = transcript.messages[index];
        let (Some(thought), answer) = message.thought_and_answer() else { return Ok(()) };
        // The answer may repeat the reasoning, so the reply must hold it besides the answer.
        let shows_thought = |reply: &str| {
            let (before, after) = reply.rsplit_once(answer.trim()).unwrap_or((reply, ""));
            holds(before, thought) || holds(after, thought)
        };
        if shows_thought(&turn.reply) {
            return Ok(());
        } else if !self.trains_reasoning {
            omissions.add(Omission::ReasoningTurnedOff);
            return Ok(());
        } else if !must_reason {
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
        let reply = shortened.through_last_reply(&rendering).get(start.at..).unwrap_or_default();

        let mut prompt = without_closed_thought(&turn.prompt).to_owned();
        let opens_thought = |text: &str| text.trim_end().ends_with(THOUGHT[0].trim());
        if shows_thought(reply) {
            if header.ends_with(&self.only_before_last) && !prompt.ends_with(&self.only_before_last) {
                prompt += &self.only_before_last;
            } else if opens_thought(header) {
                prompt = prompt.trim_end_matches(THOUGHT[0].trim()).trim_end_matches(THOUGHT[0]).to_owned();
                prompt += header.rfind(THOUGHT[0].trim()).map_or("", |tag| &header[tag..]);
            }
            turn.reply = reply.to_owned();
        } else {
            if opens_thought(&format!("{prompt}{}", turn.missing_from_prompt)) {
                prompt += &turn.missing_from_prompt;
            }
            let opening = if opens_thought(&prompt) { "" } else { THOUGHT[0] };
            if !opens_thought(&prompt) {
                omissions.add(Omission::ReasoningBetweenTags);
            }
            turn.reply = [opening, thought, THOUGHT[1], without_empty_thought(reply)].concat();
        }
        turn.prompt = prompt;
        turn.missing_from_prompt.clear();
        Ok(())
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
