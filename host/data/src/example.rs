//! Applies a template to a conversation, cuts it to length, and masks what is not trained.

use fthost_config::{DataSettings, Stage};
use fthost_protocol::{Error, Result};

use crate::Tokenizer;
use crate::alpaca::Conversation;
use crate::template::{Piece, Template};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Example {
    pub ids: Vec<u32>,
    /// Unshifted, and none where the token is not trained.
    pub labels: Vec<Option<u32>>,
    /// The lengths of the examples that were packed into it, when it is read from a token file.
    pub parts: Vec<usize>,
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

pub struct Encoder<'a> {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) template: Template,
    pub(crate) settings: &'a DataSettings,
}

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: Tokenizer, settings: &'a DataSettings) -> Result<Self> {
        let chats = settings.stage == Stage::Sft;
        let template = Template::find(settings.template.as_deref(), chats && tokenizer.has_chat_template)?;
        if template.single_eos && settings.train_on_prompt {
            return Err(Error::unsupported(format!(
                "train_on_prompt is not supported with template {}",
                template.name
            )));
        }
        let encoder = Self { tokenizer, template, settings };
        // Finds any missing token now, so that no row is blamed for it.
        if chats {
            template.marker.map(|marker| encoder.token(marker)).transpose()?;
            encoder.encode(&Conversation { system: "-".to_owned(), turns: vec![Default::default()] })?;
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

    /// The prompt and the reply of one turn.
    fn turn(&self, conversation: &Conversation, index: usize) -> Result<[Tokens; 2]> {
        let (template, [user, assistant]) = (&self.template, &conversation.turns[index]);
        let [mut prompt, mut reply] = [self.settings.row_len(); 2].map(Tokens::keeping);
        let mut content = Vec::new();
        if index == 0 {
            self.render(template.prefix, &[], &mut prompt)?;
            let default = self.settings.default_system.as_deref().unwrap_or(template.default_system);
            match (if conversation.system.is_empty() { default } else { &conversation.system }, template.system) {
                ("", _) => {}
                (system, [Piece::Around(before, after)]) if template.system_in_user => {
                    content.extend([before, system, after])
                }
                (system, pieces) => self.render(pieces, &[system], &mut prompt)?,
            }
        }
        content.push(user);
        self.render(template.user, &content, &mut prompt)?;
        self.render(template.assistant, &[assistant], &mut reply)?;
        Ok([prompt, reply])
    }

    pub(crate) fn encode(&self, conversation: &Conversation) -> Result<(Example, Cut)> {
        let DataSettings { train_on_prompt, mask_history, .. } = *self.settings;
        let last_eos = self.template.single_eos.then(|| self.eos()).transpose()?;
        let (mut room, mut cut) = (self.settings.row_len() - usize::from(last_eos.is_some()), Cut::Nothing);

        // The budget goes to the oldest turns first, or to the newest if only that one is trained.
        let (count, mut turns) = (conversation.turns.len(), Vec::new());
        for served in 0..count {
            if room == 0 {
                cut = cut.max(Cut::Reply);
                break;
            }
            let [prompt, reply] = self.turn(conversation, if mask_history { count - 1 - served } else { served })?;
            let (prompt_len, reply_len) = share(prompt.count, reply.count, room);
            room -= prompt_len + reply_len;
            if prompt_len < prompt.count {
                cut = Cut::Prompt;
            } else if reply_len < reply.count {
                cut = cut.max(Cut::Reply);
            }

            let ids = [&prompt.ids[..prompt_len], &reply.ids[..reply_len]].concat();
            let trained = |at| if at < prompt_len { train_on_prompt } else { served == 0 || !mask_history };
            let mut labels: Vec<_> = ids.iter().enumerate().map(|(at, id)| trained(at).then_some(*id)).collect();
            if served > 0 && prompt_len > 0 && last_eos.is_some() {
                labels[0] = last_eos;
            }
            turns.push(Example { ids, labels, parts: Vec::new() });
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
