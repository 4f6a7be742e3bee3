//! Applies a template to a conversation, cuts it to length, and masks what is not trained.

use std::rc::Rc;

use fthost_config::{DataSettings, Stage};
use fthost_protocol::{EncodedRow, Error, Result, RowDetails, Weighted};

use crate::conversation::{Conversation, Said, Turn};
use crate::template::{Piece, Template};
use crate::{Tokenizer, chat};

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

/// The first tokens of a text, and how many it has in all.
struct Tokens {
    ids: Vec<u32>,
    count: usize,
    keep: usize,
}

impl Tokens {
    fn keeping(keep: usize) -> Self {
        Self { ids: Vec::new(), count: 0, keep }
    }

    fn extend(&mut self, ids: &[u32]) -> Result<()> {
        self.count += ids.len();
        self.ids.extend(ids.iter().take(self.keep - self.ids.len()));
        Ok(())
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

pub struct Encoder {
    pub(crate) tokenizer: Rc<Tokenizer>,
    pub(crate) template: Template,
    pub(crate) settings: DataSettings,
}

impl Encoder {
    pub fn new(tokenizer: Rc<Tokenizer>, settings: &DataSettings) -> Result<Self> {
        let chats = settings.stage == Stage::Sft;
        let template = Template::find(settings.template.as_deref(), chats && tokenizer.has_chat_template)?;
        if template.single_eos && settings.train_on_prompt {
            return Err(Error::unsupported(format!(
                "train_on_prompt is not supported with template {}",
                template.name
            )));
        }
        let encoder = Self { tokenizer, template, settings: settings.clone() };
        // Finds any missing token now, so that no row is blamed for it.
        if chats {
            template.marker.map(|marker| encoder.token(marker)).transpose()?;
            let turns = vec![Turn::from(<[String; 2]>::default())];
            encoder.encode(&Conversation { system: "-".to_owned(), turns, ..Conversation::default() })?;
        } else {
            encoder.encode_document("", &mut |_| Ok(()))?;
        }
        Ok(encoder)
    }

    fn lacks(&self, token: &str) -> Error {
        let name = self.template.name;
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

    fn render(&self, pieces: &[Piece], content: &[&str], tokens: &mut Tokens) -> Result<()> {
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

    fn render_prompt(&self, conversation: &Conversation, index: usize, tokens: &mut Tokens) -> Result<()> {
        let (template, Said { text, of_tool }, mut content) =
            (&self.template, &conversation.turns[index].prompt, Vec::new());
        if index == 0 {
            self.render(template.prefix, &[], tokens)?;
            let default = self.settings.default_system.as_deref().unwrap_or(template.default_system);
            let system = if conversation.system.is_empty() { default } else { &conversation.system };
            match ([system, &conversation.tools], template.system) {
                (["", ""], _) => {}
                ([system, tools], [Piece::Around(before, after)]) if template.system_in_user => {
                    content.extend([before, system, tools, after])
                }
                (texts, pieces) => self.render(pieces, &texts, tokens)?,
            }
        }
        content.push(text);
        self.render(template.tool_result.filter(|_| *of_tool).unwrap_or(template.user), &content, tokens)
    }

    fn render_reply(&self, reply: Option<&Said>, tokens: &mut Tokens) -> Result<()> {
        let Some(Said { text, of_tool }) = reply else { return Ok(()) };
        self.render(self.template.tool_call.filter(|_| *of_tool).unwrap_or(self.template.assistant), &[text], tokens)
    }

    /// The prompt and the reply of one turn, of which it keeps at most `keep` tokens each.
    fn turn(&self, conversation: &Conversation, index: usize, keep: usize) -> Result<[Tokens; 2]> {
        let [mut prompt, mut reply] = [keep; 2].map(Tokens::keeping);
        self.render_prompt(conversation, index, &mut prompt)?;
        self.render_reply(conversation.turns[index].reply.as_ref(), &mut reply)?;
        Ok([prompt, reply])
    }

    /// The tokens that end a reply.
    pub fn stop_ids(&self) -> Vec<u32> {
        let mut ids: Vec<_> = self.template.stops.iter().filter_map(|name| self.tokenizer.id(name)).collect();
        ids.extend(self.tokenizer.eos.filter(|eos| !ids.contains(eos)));
        ids
    }

    /// A chat that ends with the user or a tool ends with the assistant's header, and is never cut.
    pub fn encode_chat(&self, json: &str) -> Result<EncodedRow> {
        let conversation = chat::read(json, self.template.tool_format)?;
        let (mut example, mut cut) = (Example::default(), Cut::Nothing);
        if conversation.turns.iter().all(|turn| turn.reply.is_some()) {
            (example, cut) = self.encode(&conversation)?;
        } else {
            for index in 0..conversation.turns.len() {
                let [prompt, reply] = self.turn(&conversation, index, usize::MAX)?;
                example.extend(&prompt.ids, self.settings.train_on_prompt);
                example.extend(&reply.ids, !self.settings.mask_history);
            }
        }
        Ok(EncodedRow {
            example: example.into(),
            details: RowDetails { truncated: cut != Cut::Nothing, ..RowDetails::default() },
        })
    }

    /// The conversation, and the same with `rejected` as its last reply. All before that is one prompt, cut alike for both.
    pub(crate) fn encode_pair(&self, conversation: &Conversation, rejected: String) -> Result<([Example; 2], Cut)> {
        let (room, last) = (self.settings.row_len(), conversation.turns.len() - 1);
        let [mut prompt, mut chosen, mut other] = [room; 3].map(Tokens::keeping);
        for (index, turn) in conversation.turns.iter().enumerate() {
            self.render_prompt(conversation, index, &mut prompt)?;
            self.render_reply(turn.reply.as_ref(), if index < last { &mut prompt } else { &mut chosen })?;
        }
        self.render_reply(Some(&rejected.into()), &mut other)?;
        if self.template.single_eos {
            [&mut chosen, &mut other].into_iter().try_for_each(|reply| reply.extend(&[self.eos()?]))?;
        }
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

    pub(crate) fn encode(&self, conversation: &Conversation) -> Result<(Example, Cut)> {
        let DataSettings { train_on_prompt, mask_history, .. } = self.settings;
        let last_eos = self.template.single_eos.then(|| self.eos()).transpose()?;
        let (mut room, mut cut) = (self.settings.row_len() - usize::from(last_eos.is_some()), Cut::Nothing);

        // The budget goes to the oldest turns first, or to the newest if only that one is trained.
        let (count, mut turns) = (conversation.turns.len(), Vec::new());
        for served in 0..count {
            if room == 0 {
                cut = cut.max(Cut::Reply);
                break;
            }
            let [prompt, reply] =
                self.turn(conversation, if mask_history { count - 1 - served } else { served }, room)?;
            let (prompt_len, reply_len) = share(prompt.count, reply.count, room);
            room -= prompt_len + reply_len;
            cut = cut.max(Cut::of([prompt_len < prompt.count, reply_len < reply.count]));

            let mut turn = Example::default();
            turn.extend(&prompt.ids[..prompt_len], train_on_prompt);
            turn.extend(&reply.ids[..reply_len], served == 0 || !mask_history);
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
