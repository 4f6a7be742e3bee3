//! A tokenizer together with the template that a config chooses: it gives the tokens of each turn of a chat.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use fthost_config::{DataSettings, RowKind};
use fthost_types::{Error, Reason, Result};

use crate::Tokenizer;
use crate::chat::Chat;
use crate::message::Role;
use crate::omission::{Omission, OmissionCounts, Omissions};
use crate::record::Dropped;
use crate::templates::defaults::without_default_system;
use crate::templates::named::{EMPTY, Piece, Template};
use crate::templates::own::OwnTemplate;
use crate::templates::{Focus, Tokens};
use crate::tokenizer::{DEFAULT_TEMPLATE, TOOL_USE_TEMPLATE};

/// The chat templates that came with the model.
struct OwnTemplates {
    default: OwnTemplate,
    /// A fault in this one matters only once a chat has tools.
    tool_use: Option<Result<OwnTemplate>>,
}

impl OwnTemplates {
    fn new(tokenizer: &Tokenizer, settings: &DataSettings) -> Result<Self> {
        let compile = |name: &str| {
            let source = tokenizer.chat_templates.get(name)?;
            let source =
                if settings.default_system.is_some() { without_default_system(source) } else { source.clone() };
            Some(OwnTemplate::new(&source, name == TOOL_USE_TEMPLATE, tokenizer, settings))
        };
        let no_default = || {
            let names: Vec<_> = tokenizer.chat_templates.keys().collect();
            let found = format!("the model has the chat templates {names:?}, and none named {DEFAULT_TEMPLATE:?}");
            Error::invalid(Reason::BadModel, format!("{found}; name a template with `template`"))
        };
        Ok(Self { default: compile(DEFAULT_TEMPLATE).ok_or_else(no_default)??, tool_use: compile(TOOL_USE_TEMPLATE) })
    }

    fn for_chat(&self, chat: &Chat) -> Result<&OwnTemplate> {
        match &self.tool_use {
            Some(tool_use) if chat.tools.is_some() => tool_use.as_ref().map_err(Error::clone),
            _ => Ok(&self.default),
        }
    }
}

enum Style {
    Named(&'static Template),
    Own(Box<OwnTemplates>),
}

pub struct Encoder {
    pub(crate) tokenizer: Rc<Tokenizer>,
    style: Style,
    pub(crate) settings: DataSettings,
    /// What the user has not been told yet.
    notices: RefCell<Vec<String>>,
    /// The omissions of the chats that were encoded one at a time. Each kind gets one notice.
    reported: RefCell<OmissionCounts>,
    /// Whether any chat so far has had tools, calls or results.
    pub(crate) has_seen_tools: Cell<bool>,
}

/// Gives a turn's prompt and reply, by its index. It need keep no more than so many tokens of each.
type TurnTokens<'a> = Box<dyn FnMut(usize, usize) -> Result<[Tokens; 2]> + 'a>;

/// A chat under a template.
pub(crate) struct Turns<'a> {
    pub tokens: TurnTokens<'a>,
    /// For each turn, whether its reply may be trained.
    pub is_trained: Vec<bool>,
    pub omissions: Omissions,
}

impl Encoder {
    pub fn new(tokenizer: Rc<Tokenizer>, settings: &DataSettings) -> Result<Self> {
        let chats = settings.row_kind() == RowKind::Chat;
        let mut notices = tokenizer.notices.clone();
        let style = match settings.template.as_deref() {
            Some(name) => Style::Named(Template::find(name)?),
            None if !chats => Style::Named(&EMPTY),
            None if tokenizer.chat_templates.is_empty() => {
                notices.push(
                    "the model has no chat template, so `template: empty` is used: messages are joined with nothing \
                     between them, and no EOS ends a reply; set `template`, for example to default"
                        .to_owned(),
                );
                Style::Named(&EMPTY)
            }
            None => Style::Own(OwnTemplates::new(&tokenizer, settings)?.into()),
        };
        let encoder = Self {
            tokenizer,
            style,
            settings: settings.clone(),
            notices: notices.into(),
            reported: RefCell::default(),
            has_seen_tools: Cell::new(false),
        };
        if let Some(Template { name, .. }) =
            encoder.named().filter(|template| template.single_eos && settings.train_on_prompt)
        {
            return Err(Error::unsupported(format!("train_on_prompt is not supported with template {name}")));
        }
        // Any missing token is found now, so that no row is blamed for it.
        if chats {
            encoder.named().and_then(|template| template.marker).map(|marker| encoder.token(marker)).transpose()?;
            encoder.framing()?;
        } else {
            encoder.encode_document("", &mut |_| Ok(()))?;
        }
        if matches!(&encoder.style, Style::Own(own) if own.default.closing.trim().is_empty()) {
            encoder.notices.borrow_mut().push(
                "the model's chat template writes nothing after a reply, so no token is trained that would end one; \
                 name a template with `template`"
                    .to_owned(),
            );
        }
        Ok(encoder)
    }

    /// Returns what the user should hear about the tokenizer, the template, and the chats encoded since the last call.
    pub fn take_notices(&self) -> Vec<String> {
        self.notices.take()
    }

    /// Queues a notice for each kind of omission that no chat has had before.
    pub(crate) fn report(&self, omissions: Omissions) {
        let new = self.reported.borrow_mut().count(omissions);
        let describe = |omission: &Omission| format!("in at least one chat, {}", omission.description());
        self.notices.borrow_mut().extend(new.iter().map(describe));
    }

    pub(crate) fn named(&self) -> Option<&'static Template> {
        if let Style::Named(template) = self.style { Some(template) } else { None }
    }

    pub fn settings(&self) -> &DataSettings {
        &self.settings
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Returns why a chat is dropped, if its messages are out of turn and the template cannot write them so.
    pub(crate) fn refusal(&self, chat: &Chat) -> Option<Dropped> {
        let out_of_turn = chat.out_of_turn.as_ref()?;
        let Style::Own(own) = &self.style else { return Some(out_of_turn.clone()) };
        let error = own.for_chat(chat).and_then(|template| template.lay_out(chat, false)).err()?;
        Some(Dropped {
            reason: out_of_turn.reason.clone(),
            detail: format!("{}, and {error:.300}", out_of_turn.detail),
        })
    }

    /// Returns the tokens of a chat in which next to nothing is said.
    pub fn framing(&self) -> Result<Vec<u32>> {
        let mut chat = Chat { system: self.named().map_or("", |_| "-").to_owned(), ..Chat::default() };
        // Some of the models' own templates refuse an empty message.
        let text = self.named().map_or("-", |_| "");
        chat.add_pair(text.to_owned(), text.to_owned());
        let [prompt, reply] = (self.turns(chat, Focus::All, usize::MAX)?.tokens)(0, usize::MAX)?;
        Ok([prompt.ids, reply.ids].concat())
    }

    fn lacks(&self, token: &str) -> Error {
        let name = self.named().map_or("the model's own", |template| template.name);
        Error::invalid(
            Reason::BadValue,
            format!("template: {name} needs {token}, which the model's tokenizer lacks; choose the model's template"),
        )
    }

    pub(crate) fn token(&self, name: &str) -> Result<u32> {
        self.tokenizer.id(name).ok_or_else(|| self.lacks(name))
    }

    pub(crate) fn eos(&self) -> Result<u32> {
        self.tokenizer.eos.ok_or_else(|| self.lacks("an eos_token"))
    }

    /// Returns the token that ends a row whose replies have no end of their own.
    pub(crate) fn last_eos(&self) -> Result<Option<u32>> {
        self.named().filter(|template| template.single_eos).map(|_| self.eos()).transpose()
    }

    /// Takes BOS off the start of a chat's text if the template writes one too.
    fn remove_second_bos(&self, chat: &mut Chat) {
        let begins_with_bos = match &self.style {
            Style::Named(template) => {
                template.prefix.iter().chain(template.user).any(|piece| matches!(piece, Piece::Bos))
            }
            Style::Own(own) => own.default.begins_with_bos,
        };
        let first = chat.turns.iter_mut().flat_map(|turn| &mut turn.prompt).map(|message| &mut message.text).take(1);
        for text in first.chain([&mut chat.system]).filter(|_| begins_with_bos) {
            text.drain(..text.len() - self.tokenizer.without_bos(text).len());
        }
    }

    pub(crate) fn turns(&self, mut chat: Chat, focus: Focus, keep: usize) -> Result<Turns<'_>> {
        self.remove_second_bos(&mut chat);
        if chat.tools.is_some()
            || chat.messages().any(|message| message.role == Role::Tool || !message.calls.is_empty())
        {
            self.has_seen_tools.set(true);
        }
        let mut is_trained = chat.trained_replies();
        let mut omissions = Omissions::default();
        if chat.replaced_system {
            omissions.add(Omission::SystemColumn);
        }
        for message in chat.system_message.as_deref().into_iter().chain(chat.messages()) {
            message.unread_inner_keys.iter().for_each(|key| omissions.add_key(key));
        }
        let tokens: TurnTokens = match &self.style {
            Style::Named(template) => {
                self.add_named_omissions(template, &chat, focus, &mut omissions);
                Box::new(move |index, keep| self.named_turn(template, &chat, index, focus, keep))
            }
            Style::Own(own) => {
                let layout = own.for_chat(&chat)?.lay_out(&chat, focus == Focus::Next)?;
                for (is_trained, turn) in is_trained.iter_mut().zip(&layout.turns) {
                    *is_trained &= !turn.lacks_calls;
                }
                if focus == Focus::All && !self.settings.mask_history {
                    is_trained.resize(layout.turns.len(), false);
                }
                let mut all = layout.tokenize(&self.tokenizer, keep)?;
                omissions.merge(layout.omissions);
                Box::new(move |index, _| Ok(std::mem::replace(&mut all[index], [0; 2].map(Tokens::keeping))))
            }
        };
        Ok(Turns { tokens, is_trained, omissions })
    }

    /// Returns the tokens that end a reply, the template's own first.
    pub fn stop_ids(&self) -> Vec<u32> {
        let mut ids: Vec<_> = match &self.style {
            Style::Named(template) => template.stops.iter().filter_map(|name| self.tokenizer.id(name)).collect(),
            Style::Own(own) => {
                let closing = self.tokenizer.ids(&own.default.closing).unwrap_or_default();
                closing.into_iter().filter(|id| self.tokenizer.is_marker(*id)).take(1).collect()
            }
        };
        ids.extend(self.tokenizer.eos.filter(|eos| !ids.contains(eos)));
        ids
    }

    /// Returns the token that ends what is trained, if that is not the tokenizer's EOS.
    pub fn new_eos(&self) -> Option<u32> {
        let own = self.stop_ids().first().copied().filter(|_| self.settings.row_kind() == RowKind::Chat);
        own.filter(|id| {
            Some(*id) != self.tokenizer.eos && self.named().is_none_or(|template| template.marker.is_some())
        })
    }
}
