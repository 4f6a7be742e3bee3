//! Applies a template to a conversation, cuts it to length, and masks what is not trained.

use fthost_config::DataSettings;
use fthost_types::{EncodedRow, Error, Reason, Result, RowDetails, WeightedExample};

use crate::chat::Chat;
use crate::encoder::Turns;
use crate::message::Message;
use crate::omission::{Omission, Omissions};
use crate::templates::{Focus, Tokens};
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
pub(crate) enum Cut {
    #[default]
    Nothing,
    Reply,
    /// The end of a prompt, and so the assistant's header.
    Prompt,
}

impl Cut {
    /// From whether a prompt and its reply were cut.
    fn of(cut: [bool; 2]) -> Self {
        match cut {
            [true, _] => Self::Prompt,
            [false, true] => Self::Reply,
            [false, false] => Self::Nothing,
        }
    }
}

/// How a row's tokens differ from all that the row holds.
#[derive(Default)]
pub(crate) struct Losses {
    pub cut: Cut,
    pub omissions: Omissions,
}

impl From<Cut> for Losses {
    fn from(cut: Cut) -> Self {
        Self { cut, ..Self::default() }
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
        let chat = Chat::parse(json, self.named().is_none())?;
        let is_open = chat.turns.iter().any(|turn| turn.reply.is_none());
        let encoded = if is_open { self.encode_prompt(chat) } else { self.encode(chat) };
        let checked = encoded.and_then(|found| check_tools_are_kept(&found.1.omissions).map(|()| found));
        let (example, losses) =
            checked.map_err(|error| Error::invalid(Reason::BadArgument, format!("chat: {error}")))?;
        self.report(losses.omissions);
        Ok(EncodedRow {
            example: example.into(),
            details: RowDetails { truncated: losses.cut != Cut::Nothing, ..RowDetails::default() },
        })
    }

    fn encode_prompt(&self, chat: Chat) -> Result<(Example, Losses)> {
        let Turns { mut tokens, is_trained, mut omissions } = self.turns(chat, Focus::Next, usize::MAX)?;
        let mut example = Example::default();
        for (index, is_trained) in is_trained.into_iter().enumerate() {
            let [prompt, reply] = tokens(index, usize::MAX)?;
            example.extend(&prompt.ids, self.settings.train_on_prompt);
            example.extend(&reply.ids, is_trained && !self.settings.mask_history);
        }
        // A prompt for sampling is meant to be what a server would give the model.
        omissions.remove(&Omission::EarlierReasoning);
        Ok((example, Losses { cut: Cut::Nothing, omissions }))
    }

    /// Encodes the chat, and the same with `rejected` as its last reply. All before that is one prompt, cut alike for both.
    pub(crate) fn encode_pair(&self, chat: Chat, rejected: Message) -> Result<([Example; 2], Losses)> {
        let room = self.settings.row_len();
        let last = chat.turns.len() - 1;
        let mut other_chat = chat.clone();
        other_chat.turns[last].reply = Some(rejected);

        let Turns { mut tokens, mut omissions, .. } = self.turns(chat, Focus::Last, room)?;
        let [mut prompt, mut chosen] = [room; 2].map(Tokens::keeping);
        for index in 0..=last {
            let [said, reply] = tokens(index, room)?;
            prompt.append(&said)?;
            if index < last { &mut prompt } else { &mut chosen }.append(&reply)?;
        }
        let mut other_turns = self.turns(other_chat, Focus::Last, room)?;
        let [_, mut other] = (other_turns.tokens)(last, room)?;
        omissions.merge(other_turns.omissions);
        check_tools_are_kept(&omissions)?;

        let last_eos = self.last_eos()?;
        [&mut chosen, &mut other].into_iter().try_for_each(|reply| reply.extend(last_eos.as_slice()))?;
        let longer = chosen.count.max(other.count);
        let (prompt_len, reply_len) = share(prompt.count, longer, room);
        let pair = [chosen, other].map(|reply| {
            let mut example = Example::default();
            example.extend(&prompt.ids[..prompt_len], false);
            example.extend(&reply.ids[..reply_len.min(reply.count)], true);
            example
        });
        Ok((pair, Losses { cut: Cut::of([prompt_len < prompt.count, reply_len < longer]), omissions }))
    }

    pub(crate) fn encode(&self, mut chat: Chat) -> Result<(Example, Losses)> {
        let DataSettings { train_on_prompt, mask_history, preserve_thinking, .. } = self.settings;
        let last_eos = self.last_eos()?;
        let mut room = self.settings.row_len() - usize::from(last_eos.is_some());
        // Under `mask_history` the last turn is the one that is trained, so it must be one with a reply.
        let unanswered = chat.turns.pop_if(|turn| mask_history && turn.reply.is_none());
        let focus = if mask_history && !preserve_thinking { Focus::Last } else { Focus::All };
        let Turns { mut tokens, is_trained, mut omissions } = self.turns(chat, focus, room)?;
        if unanswered.is_some() {
            omissions.add(Omission::MessagesAfterLastReply);
        }

        // The budget goes to the oldest turns first, or to the newest if only that one is trained.
        let count = is_trained.len();
        let mut turns = Vec::new();
        let mut cut = Cut::Nothing;
        for served in 0..count {
            if room == 0 {
                cut = cut.max(Cut::Reply);
                break;
            }
            let index = if mask_history { count - 1 - served } else { served };
            let [prompt, reply] = tokens(index, room)?;
            let (prompt_len, reply_len) = share(prompt.count, reply.count, room);
            room -= prompt_len + reply_len;
            cut = cut.max(Cut::of([prompt_len < prompt.count, reply_len < reply.count]));

            let mut turn = Example::default();
            turn.extend(&prompt.ids[..prompt_len], train_on_prompt);
            turn.extend(&reply.ids[..reply_len], is_trained[index] && (served == 0 || !mask_history));
            if served > 0 && prompt_len > 0 && last_eos.is_some() {
                turn.labels[0] = last_eos;
            }
            turns.push(turn);
        }
        if mask_history {
            turns.reverse();
        }

        let ids = turns.iter().flat_map(|turn| turn.ids.iter().copied()).chain(last_eos).collect();
        let labels = turns.iter().flat_map(|turn| turn.labels.iter().copied()).chain(last_eos.map(Some)).collect();
        Ok((Example { ids, labels, parts: Vec::new() }, Losses { cut, omissions }))
    }
}

/// How many tokens of a prompt and of its reply fit in `room`. A short one is kept whole, and two
/// long ones are cut in proportion.
fn share(prompt: usize, reply: usize, room: usize) -> (usize, usize) {
    let cap = if 2 * reply < room {
        room
    } else if 2 * prompt < room {
        room - prompt
    } else {
        (room as f64 * (reply as f64 / (prompt + reply) as f64)) as usize
    };
    let reply = reply.min(cap);
    (prompt.min(room - reply), reply)
}
