//! Applies a template to a conversation, cuts it to length, and masks what is not trained.

use fthost_config::DataSettings;
use fthost_types::{EncodedRow, Error, Reason, Result, RowDetails, WeightedExample};

use crate::chat::Chat;
use crate::encoder::TemplatedChat;
use crate::message::Message;
use crate::omission::{Omission, Omissions};
use crate::templates::{RenderMode, TruncatedIds};
use crate::{Encoder, bad_dataset};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Example {
    pub ids: Vec<u32>,
    /// Unshifted, and none where the token is not trained.
    pub labels: Vec<Option<u32>>,
    /// The lengths of the examples that were packed into it, when it is read from a token file.
    pub parts: Vec<usize>,
}

impl From<Example> for WeightedExample {
    fn from(Example { ids, labels, .. }: Example) -> Self {
        let weight = |(at, label): (usize, &Option<u32>)| f32::from(u8::from(at > 0 && label.is_some()));
        Self { weights: labels.iter().enumerate().map(weight).collect(), tokens: ids }
    }
}

impl Example {
    /// Adds `ids`, as their own labels if they are `trained`.
    fn extend(&mut self, ids: &[u32], trained: bool) {
        self.ids.extend(ids);
        self.labels.extend(ids.iter().map(|id| trained.then_some(*id)));
    }
}

/// How much of a conversation `cutoff_len` took away.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Truncation {
    #[default]
    None,
    Reply,
    /// The end of a prompt, and so the assistant's header.
    Prompt,
}

impl Truncation {
    /// From whether a prompt and its reply were cut.
    fn of(truncation: [bool; 2]) -> Self {
        match truncation {
            [true, _] => Self::Prompt,
            [false, true] => Self::Reply,
            [false, false] => Self::None,
        }
    }
}

/// How a row's tokens differ from all that the row holds.
#[derive(Default)]
pub(crate) struct EncodingReport {
    pub truncation: Truncation,
    pub omissions: Omissions,
}

impl From<Truncation> for EncodingReport {
    fn from(truncation: Truncation) -> Self {
        Self { truncation, ..Self::default() }
    }
}

/// Refuses a chat that has lost its tools, where that cannot just be counted.
fn check_tools_are_kept(omissions: &Omissions) -> Result<()> {
    if omissions.contains(&Omission::Tools) || omissions.contains(&Omission::Calls) {
        let found = "has tools or calls of them, which the model's chat template leaves out";
        return Err(bad_dataset(format!("{found}; name a template with `template`")));
    }
    Ok(())
}

impl Encoder {
    /// Encodes a guest's chat. One that ends with the user or a tool ends with the assistant's header, and is never cut.
    pub fn encode_chat(&self, json: &str) -> Result<EncodedRow> {
        let chat = Chat::parse(json, self.named_template().is_none())?;
        let is_open = chat.turns.iter().any(|turn| turn.reply.is_none());
        let encoded = if is_open { self.encode_prompt(chat) } else { self.encode(chat) };
        let checked = encoded.and_then(|found| check_tools_are_kept(&found.1.omissions).map(|()| found));
        let (example, report) =
            checked.map_err(|error| Error::invalid(Reason::BadArgument, format!("chat: {error}")))?;
        self.queue_omission_notices(report.omissions);
        Ok(EncodedRow {
            example: example.into(),
            details: RowDetails { truncated: report.truncation != Truncation::None, ..RowDetails::default() },
        })
    }

    fn encode_prompt(&self, chat: Chat) -> Result<(Example, EncodingReport)> {
        let TemplatedChat { mut tokens, is_trained, mut omissions } =
            self.apply_template(chat, RenderMode::GenerationPrompt, usize::MAX)?;
        let mut example = Example::default();
        for (index, is_trained) in is_trained.into_iter().enumerate() {
            let [prompt, reply] = tokens(index, usize::MAX)?;
            example.extend(&prompt.ids, self.settings.train_on_prompt);
            example.extend(&reply.ids, is_trained && !self.settings.mask_history);
        }
        // A prompt for sampling is meant to be what a server would give the model.
        omissions.remove(&Omission::EarlierReasoning);
        Ok((example, EncodingReport { truncation: Truncation::None, omissions }))
    }

    /// Encodes the chat, and the same with `rejected` as its last reply. All before that is one prompt, cut alike for both.
    pub(crate) fn encode_pair(&self, chat: Chat, rejected: Message) -> Result<([Example; 2], EncodingReport)> {
        let budget = self.settings.row_len();
        let last = chat.turns.len() - 1;
        let mut other_chat = chat.clone();
        other_chat.turns[last].reply = Some(rejected);

        let TemplatedChat { mut tokens, mut omissions, .. } =
            self.apply_template(chat, RenderMode::LastReply, budget)?;
        let [mut prompt, mut chosen] = [budget; 2].map(TruncatedIds::with_limit);
        for index in 0..=last {
            let [said, reply] = tokens(index, budget)?;
            prompt.append(&said)?;
            if index < last { &mut prompt } else { &mut chosen }.append(&reply)?;
        }
        let mut other_turns = self.apply_template(other_chat, RenderMode::LastReply, budget)?;
        let [_, mut other] = (other_turns.tokens)(last, budget)?;
        omissions.merge(other_turns.omissions);
        check_tools_are_kept(&omissions)?;

        let final_eos = self.final_eos()?;
        [&mut chosen, &mut other].into_iter().try_for_each(|reply| reply.extend(final_eos.as_slice()))?;
        let longer = chosen.count.max(other.count);
        let (prompt_len, reply_len) = split_budget(prompt.count, longer, budget);
        let pair = [chosen, other].map(|reply| {
            let mut example = Example::default();
            example.extend(&prompt.ids[..prompt_len], false);
            example.extend(&reply.ids[..reply_len.min(reply.count)], true);
            example
        });
        Ok((
            pair,
            EncodingReport { truncation: Truncation::of([prompt_len < prompt.count, reply_len < longer]), omissions },
        ))
    }

    pub(crate) fn encode(&self, mut chat: Chat) -> Result<(Example, EncodingReport)> {
        let DataSettings { train_on_prompt, mask_history, preserve_thinking, .. } = self.settings;
        let final_eos = self.final_eos()?;
        let mut budget = self.settings.row_len() - usize::from(final_eos.is_some());
        // Under `mask_history` the last turn is the one that is trained, so it must be one with a reply.
        let unanswered = chat.turns.pop_if(|turn| mask_history && turn.reply.is_none());
        let mode = if mask_history && !preserve_thinking { RenderMode::LastReply } else { RenderMode::AllReplies };
        let TemplatedChat { mut tokens, is_trained, mut omissions } = self.apply_template(chat, mode, budget)?;
        if unanswered.is_some() {
            omissions.add(Omission::MessagesAfterLastReply);
        }

        // The budget goes to the oldest turns first, or to the newest if only that one is trained.
        let count = is_trained.len();
        let mut turns = Vec::new();
        let mut truncation = Truncation::None;
        for served in 0..count {
            if budget == 0 {
                truncation = truncation.max(Truncation::Reply);
                break;
            }
            let index = if mask_history { count - 1 - served } else { served };
            let [prompt, reply] = tokens(index, budget)?;
            let (prompt_len, reply_len) = split_budget(prompt.count, reply.count, budget);
            budget -= prompt_len + reply_len;
            truncation = truncation.max(Truncation::of([prompt_len < prompt.count, reply_len < reply.count]));

            let mut turn = Example::default();
            turn.extend(&prompt.ids[..prompt_len], train_on_prompt);
            turn.extend(&reply.ids[..reply_len], is_trained[index] && (served == 0 || !mask_history));
            if served > 0 && prompt_len > 0 && final_eos.is_some() {
                turn.labels[0] = final_eos;
            }
            turns.push(turn);
        }
        if mask_history {
            turns.reverse();
        }

        let ids = turns.iter().flat_map(|turn| turn.ids.iter().copied()).chain(final_eos).collect();
        let labels = turns.iter().flat_map(|turn| turn.labels.iter().copied()).chain(final_eos.map(Some)).collect();
        Ok((Example { ids, labels, parts: Vec::new() }, EncodingReport { truncation, omissions }))
    }
}

/// How many tokens of a prompt and of its reply fit in `budget`. A short one is kept whole, and two
/// long ones are cut in proportion.
fn split_budget(prompt: usize, reply: usize, budget: usize) -> (usize, usize) {
    let cap = if 2 * reply < budget {
        budget
    } else if 2 * prompt < budget {
        budget - prompt
    } else {
        (budget as f64 * (reply as f64 / (prompt + reply) as f64)) as usize
    };
    let reply = reply.min(cap);
    (prompt.min(budget - reply), reply)
}
