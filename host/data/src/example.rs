//! Applies a template to a conversation, cuts it to length, and masks what is not trained.

use std::rc::Rc;

use fthost_config::{DataSettings, Stage};
use fthost_protocol::{EncodedRow, Error, Result, RowDetails, Weighted};

use crate::Tokenizer;
use crate::chat::{Chat, Message};
use crate::templates::named::{EMPTY, Piece, Template};
use crate::templates::own::OwnTemplate;
use crate::templates::{Focus, Tokens};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Example {
    pub ids: Vec<u32>,
    /// Unshifted, and none where the token is not trained.
    pub labels: Vec<Option<u32>>,
    /// The lengths of the examples that were packed into it, when it is read from a token file.
    pub parts: Vec<usize>,
}

impl From<Example> for Weighted {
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cut {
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

enum Style {
    Named(&'static Template),
    Own(Box<OwnTemplate>),
}

pub struct Encoder {
    pub(crate) tokenizer: Rc<Tokenizer>,
    style: Style,
    pub(crate) settings: DataSettings,
}

/// Gives a turn's prompt and reply, by its index. It need keep no more than so many tokens of each.
type Turns<'a> = Box<dyn FnMut(usize, usize) -> Result<[Tokens; 2]> + 'a>;

impl Encoder {
    pub fn new(tokenizer: Rc<Tokenizer>, settings: &DataSettings) -> Result<Self> {
        let chats = settings.stage == Stage::Sft;
        let style = match (settings.template.as_deref(), tokenizer.chat_template.as_deref().filter(|_| chats)) {
            (Some(name), _) => Style::Named(Template::find(name)?),
            (None, Some(source)) => Style::Own(OwnTemplate::new(source, &tokenizer, settings)?.into()),
            (None, None) => Style::Named(&EMPTY),
        };
        let encoder = Self { tokenizer, style, settings: settings.clone() };
        if let Some(Template { name, .. }) =
            encoder.named().filter(|template| template.single_eos && settings.train_on_prompt)
        {
            return Err(Error::unsupported(format!("train_on_prompt is not supported with template {name}")));
        }
        // Finds any missing token now, so that no row is blamed for it.
        if chats {
            encoder.named().and_then(|template| template.marker).map(|marker| encoder.token(marker)).transpose()?;
            encoder.framing()?;
        } else {
            encoder.encode_document("", &mut |_| Ok(()))?;
        }
        Ok(encoder)
    }

    pub(crate) fn named(&self) -> Option<&'static Template> {
        if let Style::Named(template) = self.style { Some(template) } else { None }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The tokens of a chat in which next to nothing is said.
    pub fn framing(&self) -> Result<Vec<u32>> {
        let mut chat = Chat { system: self.named().map_or("", |_| "-").to_owned(), ..Chat::default() };
        // Some of the models' own templates refuse an empty message.
        let text = self.named().map_or("-", |_| "");
        chat.add_pair(text.to_owned(), text.to_owned());
        let [prompt, reply] = self.turns(chat, Focus::All, usize::MAX)?(0, usize::MAX)?;
        Ok([prompt.ids, reply.ids].concat())
    }

    fn lacks(&self, token: &str) -> Error {
        let name = self.named().map_or("the model's own", |template| template.name);
        Error::invalid(
            "bad-value",
            format!("template: {name} needs {token}, which the model's tokenizer lacks; choose the model's template"),
        )
    }

    pub(crate) fn token(&self, name: &str) -> Result<u32> {
        self.tokenizer.id(name).ok_or_else(|| self.lacks(name))
    }

    pub(crate) fn eos(&self) -> Result<u32> {
        self.tokenizer.eos.ok_or_else(|| self.lacks("an eos_token"))
    }

    /// What ends a row whose replies have no end of their own.
    fn last_eos(&self) -> Result<Option<u32>> {
        self.named().filter(|template| template.single_eos).map(|_| self.eos()).transpose()
    }

    fn turns(&self, mut chat: Chat, focus: Focus, keep: usize) -> Result<Turns<'_>> {
        let begins_with_bos = match &self.style {
            Style::Named(template) => {
                template.prefix.iter().chain(template.user).any(|piece| matches!(piece, Piece::Bos))
            }
            Style::Own(template) => template.begins_with_bos,
        };
        let first = chat.turns.iter_mut().flat_map(|turn| &mut turn.prompt).map(|message| &mut message.text).take(1);
        for text in first.chain([&mut chat.system]).filter(|_| begins_with_bos) {
            text.drain(..text.len() - self.tokenizer.without_bos(text).len());
        }
        Ok(match &self.style {
            Style::Named(template) => Box::new(move |index, keep| self.named_turn(template, &chat, index, focus, keep)),
            Style::Own(template) => {
                let mut all = template.turns(&chat, &self.tokenizer, keep)?;
                Box::new(move |index, _| Ok(std::mem::replace(&mut all[index], [0; 2].map(Tokens::keeping))))
            }
        })
    }

    /// The tokens that end a reply, the template's own first.
    pub fn stop_ids(&self) -> Vec<u32> {
        let mut ids: Vec<_> = match &self.style {
            Style::Named(template) => template.stops.iter().filter_map(|name| self.tokenizer.id(name)).collect(),
            Style::Own(template) => {
                let closing = self.tokenizer.ids(&template.closing).unwrap_or_default();
                closing.into_iter().filter(|id| self.tokenizer.is_marker(*id)).take(1).collect()
            }
        };
        ids.extend(self.tokenizer.eos.filter(|eos| !ids.contains(eos)));
        ids
    }

    /// The token that ends what is trained, if that is not the tokenizer's EOS.
    pub fn new_eos(&self) -> Option<u32> {
        let own = self.stop_ids().first().copied().filter(|_| self.settings.stage == Stage::Sft);
        own.filter(|id| {
            Some(*id) != self.tokenizer.eos && self.named().is_none_or(|template| template.marker.is_some())
        })
    }

    /// A chat that ends with the user or a tool ends with the assistant's header, and is never cut.
    pub fn encode_chat(&self, json: &str) -> Result<EncodedRow> {
        let (chat, mut example, mut cut) = (Chat::parse(json)?, Example::default(), Cut::Nothing);
        let is_trained = chat.trained_replies();
        let encode = || {
            if chat.turns.iter().all(|turn| turn.reply.is_some()) {
                return self.encode(chat).map(|found| (example, cut) = found);
            }
            let mut turns = self.turns(chat, Focus::Last, usize::MAX)?;
            is_trained.iter().enumerate().try_for_each(|(index, is_trained)| {
                let [prompt, reply] = turns(index, usize::MAX)?;
                example.extend(&prompt.ids, self.settings.train_on_prompt);
                example.extend(&reply.ids, *is_trained && !self.settings.mask_history);
                Ok(())
            })
        };
        encode().map_err(|error| Error::invalid("bad-argument", format!("chat: {error}")))?;
        Ok(EncodedRow {
            example: example.into(),
            details: RowDetails { truncated: cut != Cut::Nothing, ..RowDetails::default() },
        })
    }

    /// The chat, and the same with `rejected` as its last reply. All before that is one prompt, cut alike for both.
    pub(crate) fn encode_pair(&self, chat: Chat, rejected: Message) -> Result<([Example; 2], Cut)> {
        let (room, last, mut other_chat) = (self.settings.row_len(), chat.turns.len() - 1, chat.clone());
        other_chat.turns[last].reply = Some(rejected);
        let ([mut prompt, mut chosen], mut turns) =
            ([room; 2].map(Tokens::keeping), self.turns(chat, Focus::Last, room)?);
        for index in 0..=last {
            let [said, reply] = turns(index, room)?;
            prompt.append(&said)?;
            if index < last { &mut prompt } else { &mut chosen }.append(&reply)?;
        }
        let [_, mut other] = self.turns(other_chat, Focus::Last, room)?(last, room)?;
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
        Ok((pair, Cut::of([prompt_len < prompt.count, reply_len < longer])))
    }

    pub(crate) fn encode(&self, chat: Chat) -> Result<(Example, Cut)> {
        let (DataSettings { train_on_prompt, mask_history, preserve_thinking, .. }, last_eos) =
            (&self.settings, self.last_eos()?);
        let (mut room, mut cut) = (self.settings.row_len() - usize::from(last_eos.is_some()), Cut::Nothing);
        let is_trained = chat.trained_replies();
        let mut source =
            self.turns(chat, if *mask_history && !preserve_thinking { Focus::Last } else { Focus::All }, room)?;
        let (train_on_prompt, mask_history) = (*train_on_prompt, *mask_history);

        // The budget goes to the oldest turns first, or to the newest if only that one is trained.
        let (count, mut turns) = (is_trained.len(), Vec::new());
        for served in 0..count {
            if room == 0 {
                cut = cut.max(Cut::Reply);
                break;
            }
            let index = if mask_history { count - 1 - served } else { served };
            let [prompt, reply] = source(index, room)?;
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
        Ok((Example { ids, labels, parts: Vec::new() }, cut))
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
