//! The [`Encoder`], which is a tokenizer together with the chat template that a config chooses.
//!
//! This file chooses the template, and applies it to get the token ids of each turn. `chat`, `document` and
//! `preference` turn ids into labelled examples, and `serving` finds the template to save with the trained model.

mod chat;
mod document;
mod named_jinja;
mod named_template;
mod preference;
mod serving;
mod tool_jinja;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use fthost_config::{DataSettings, RowKind};
use fthost_types::{Error, Reason, Result};

use crate::chat::Chat;
use crate::omission::{Omission, OmissionCounts, Omissions};
use crate::record::DropReason;
use crate::templates::defaults::without_default_system;
use crate::templates::named::{EMPTY, NamedTemplate, Piece};
use crate::templates::own::OwnTemplate;
use crate::templates::{RenderMode, TurnIds};
use crate::tokenizer::{DEFAULT_TEMPLATE, TOOL_USE_TEMPLATE, Tokenizer};

/// The chat templates that came with the model.
struct OwnTemplates {
    default: OwnTemplate,
    /// The template for chats with tools. An error in it matters only once a chat has tools.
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
        let Some(default) = compile(DEFAULT_TEMPLATE) else {
            let names: Vec<_> = tokenizer.chat_templates.keys().collect();
            let found = format!("the model has the chat templates {names:?}, and none named {DEFAULT_TEMPLATE:?}");
            return Err(Error::invalid(Reason::BadModel, format!("{found}; name a template with `template`")));
        };
        Ok(Self { default: default?, tool_use: compile(TOOL_USE_TEMPLATE) })
    }

    fn for_chat(&self, chat: &Chat) -> Result<&OwnTemplate> {
        match &self.tool_use {
            Some(tool_use) if chat.tools.is_some() => tool_use.as_ref().map_err(Error::clone),
            _ => Ok(&self.default),
        }
    }
}

enum ChatTemplate {
    /// One of LLaMA-Factory's templates, which a config names with `template`.
    Named(&'static NamedTemplate),
    /// The model's own Jinja templates.
    Own(Box<OwnTemplates>),
}

/// Turns chats and documents into token ids and labels.
pub struct Encoder {
    tokenizer: Rc<Tokenizer>,
    template: ChatTemplate,
    pub(crate) settings: DataSettings,
    /// The notices that the user has not been given yet.
    notices: RefCell<Vec<String>>,
    /// The omissions of the chats that were encoded one at a time. Each kind gets one notice.
    reported: RefCell<OmissionCounts>,
    /// Whether any chat so far has had tools, tool calls or tool results.
    has_seen_tools: Cell<bool>,
}

/// Takes a turn's index and a limit, and returns at least that many ids of the turn's prompt and of its reply, if they
/// have that many. It may be called only once for each turn.
type TokenizeTurn<'a> = Box<dyn FnMut(usize, usize) -> Result<TurnIds> + 'a>;

/// A chat to which the template has been applied. A named template tokenizes a turn only when it is asked for.
struct TemplatedChat<'a> {
    tokenize_turn: TokenizeTurn<'a>,
    /// For each turn, whether its reply may be trained.
    is_trained: Vec<bool>,
    omissions: Omissions,
}

/// Returns the tokenizer as LLaMA-Factory leaves it: a token that a named template makes the EOS strips no white space.
fn tokenizer_for(template: &ChatTemplate, tokenizer: Rc<Tokenizer>) -> Result<Rc<Tokenizer>> {
    let ChatTemplate::Named(template) = template else { return Ok(tokenizer) };
    let new_eos = template.new_eos().and_then(|name| tokenizer.id(name));
    let Some(new_eos) = new_eos.filter(|id| Some(*id) != tokenizer.eos) else { return Ok(tokenizer) };
    Ok(tokenizer.without_stripping(new_eos)?.map_or(tokenizer, Rc::new))
}

impl Encoder {
    /// Refuses a template that does not suit the tokenizer or the settings.
    pub fn new(tokenizer: Rc<Tokenizer>, settings: &DataSettings) -> Result<Self> {
        let mut notices = tokenizer.notices.clone();
        let template = match settings.template.as_deref() {
            Some(name) => ChatTemplate::Named(NamedTemplate::find(name)?),
            None if settings.row_kind() == RowKind::Document => ChatTemplate::Named(&EMPTY),
            None if tokenizer.chat_templates.is_empty() => {
                notices.push(
                    "the model has no chat template, so `template: empty` is used: messages are joined with nothing \
                     between them, and no EOS ends a reply; set `template`, for example to default"
                        .to_owned(),
                );
                ChatTemplate::Named(&EMPTY)
            }
            None => ChatTemplate::Own(OwnTemplates::new(&tokenizer, settings)?.into()),
        };
        match &template {
            ChatTemplate::Named(NamedTemplate { name, efficient_eos: true, .. }) if settings.train_on_prompt => {
                return Err(Error::unsupported(format!("train_on_prompt is not supported with template {name}")));
            }
            ChatTemplate::Own(own) if own.default.reply_suffix.trim().is_empty() => notices.push(
                "the model's chat template writes nothing after a reply, so no token is trained that would end one; \
                 name a template with `template`"
                    .to_owned(),
            ),
            _ => {}
        }
        let encoder = Self {
            tokenizer: tokenizer_for(&template, tokenizer)?,
            template,
            settings: settings.clone(),
            notices: notices.into(),
            reported: RefCell::default(),
            has_seen_tools: Cell::new(false),
        };
        encoder.check_template_tokens()?;
        Ok(encoder)
    }

    /// Finds any token that the template needs and the tokenizer lacks, so that no row is blamed for it later.
    fn check_template_tokens(&self) -> Result<()> {
        match self.settings.row_kind() {
            RowKind::Chat | RowKind::Pair | RowKind::Feedback => {
                if let Some(name) = self.named_template().and_then(|template| template.end_of_turn) {
                    self.required_token(name)?;
                }
                self.minimal_chat_ids()?;
            }
            RowKind::Document => {
                self.encode_document("", &mut |_| Ok(()))?;
            }
        }
        Ok(())
    }

    /// Returns what the user should hear about the tokenizer, the template, and the chats encoded since the last call.
    pub fn take_notices(&self) -> Vec<String> {
        self.notices.take()
    }

    /// Queues a notice for each kind of omission that no chat has had before.
    pub(crate) fn queue_omission_notices(&self, omissions: Omissions) {
        let new = self.reported.borrow_mut().count(omissions);
        let describe = |omission: &Omission| format!("in at least one chat, {}", omission.description());
        self.notices.borrow_mut().extend(new.iter().map(describe));
    }

    fn named_template(&self) -> Option<&'static NamedTemplate> {
        if let ChatTemplate::Named(template) = self.template { Some(template) } else { None }
    }

    pub fn settings(&self) -> &DataSettings {
        &self.settings
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Returns why a chat is dropped, if its messages do not alternate and the template cannot write them in that
    /// order.
    pub(crate) fn drop_reason(&self, chat: &Chat) -> Option<DropReason> {
        let order_violation = chat.order_violation.as_ref()?;
        let ChatTemplate::Own(own) = &self.template else { return Some(order_violation.clone()) };
        let error = own.for_chat(chat).and_then(|template| template.lay_out(chat, false)).err()?;
        Some(DropReason {
            reason: order_violation.reason.clone(),
            detail: format!("{}, and {error:.300}", order_violation.detail),
        })
    }

    /// Returns the token ids of a minimal chat of one turn. Nearly all of them are the template's own, so they show
    /// which special tokens the model must know.
    pub fn minimal_chat_ids(&self) -> Result<Vec<u32>> {
        let is_named = self.named_template().is_some();
        let system = if is_named { "-" } else { "" };
        // Some of the models' own templates refuse an empty message.
        let text = if is_named { "" } else { "-" };
        let mut chat = Chat { system: system.to_owned(), ..Chat::default() };
        chat.add_pair(text.to_owned(), text.to_owned());
        let mut templated = self.apply_template(chat, RenderMode::AllReplies, usize::MAX)?;
        let TurnIds { prompt, reply } = (templated.tokenize_turn)(0, usize::MAX)?;
        Ok([prompt.ids, reply.ids].concat())
    }

    fn missing_token_error(&self, token: &str) -> Error {
        let name = self.named_template().map_or("the model's own", |template| template.name);
        let is_stop_word = self.named_template().is_some_and(|template| template.stop_tokens.contains(&token));
        let or_add = if is_stop_word { ", or set `resize_vocab: true` to add the token and train it" } else { "" };
        Error::invalid(
            Reason::BadValue,
            format!(
                "template: {name} needs {token}, which the model's tokenizer lacks; choose the model's template, \
                 or remove the key to use the one in its files{or_add}"
            ),
        )
    }

    fn required_token(&self, name: &str) -> Result<u32> {
        self.tokenizer.id(name).ok_or_else(|| self.missing_token_error(name))
    }

    fn required_eos(&self) -> Result<u32> {
        self.tokenizer.eos.ok_or_else(|| self.missing_token_error("an eos_token"))
    }

    /// Returns the EOS that ends a row, if the template has `efficient_eos` and so puts none after each reply.
    fn final_eos(&self) -> Result<Option<u32>> {
        match self.named_template() {
            Some(template) if template.efficient_eos => self.required_eos().map(Some),
            _ => Ok(None),
        }
    }

    /// Strips BOS from the start of a chat's system text and first prompt, if the template writes a BOS too.
    fn remove_duplicate_bos(&self, chat: &mut Chat) {
        let template_writes_bos = match &self.template {
            ChatTemplate::Named(template) => {
                template.prefix.iter().chain(template.user).any(|piece| matches!(piece, Piece::Bos))
            }
            ChatTemplate::Own(own) => own.default.begins_with_bos,
        };
        if !template_writes_bos {
            return;
        }
        let strip_in_place = |text: &mut String| {
            let bos_len = text.len() - self.tokenizer.strip_bos(text).len();
            text.drain(..bos_len);
        };
        if let Some(first) = chat.turns.iter_mut().find_map(|turn| turn.prompt.first_mut()) {
            strip_in_place(&mut first.text);
        }
        strip_in_place(&mut chat.system);
    }

    /// Applies the template. No prompt and no reply will be asked for more than `limit` ids.
    fn apply_template(&self, mut chat: Chat, mode: RenderMode, limit: usize) -> Result<TemplatedChat<'_>> {
        self.remove_duplicate_bos(&mut chat);
        if chat.uses_tools() {
            self.has_seen_tools.set(true);
        }
        let mut is_trained = chat.trained_replies();
        let mut omissions = Omissions::default();
        if chat.replaced_system {
            omissions.add(Omission::SystemColumn);
        }
        if chat.replaced_prompt {
            omissions.add(Omission::PromptColumn);
        }
        for key in chat.all_messages().flat_map(|message| &message.unread_inner_keys) {
            omissions.add_key(key);
        }

        let tokenize_turn: TokenizeTurn = match &self.template {
            ChatTemplate::Named(template) => {
                self.add_named_omissions(template, &chat, mode, &mut omissions);
                Box::new(move |index, limit| self.tokenize_named_turn(template, &chat, index, mode, limit))
            }
            ChatTemplate::Own(own) => {
                let layout = own.for_chat(&chat)?.lay_out(&chat, mode == RenderMode::GenerationPrompt)?;
                for (is_trained, turn) in is_trained.iter_mut().zip(&layout.turns) {
                    *is_trained &= !turn.lacks_calls;
                }
                // Any text that the template writes after the last turn is kept, as one more turn that is not trained.
                if mode == RenderMode::AllReplies && !self.settings.mask_history {
                    is_trained.resize(layout.turns.len(), false);
                }
                let mut turns = layout.tokenize(&self.tokenizer, limit)?;
                omissions.merge(layout.omissions);
                Box::new(move |index, _| Ok(std::mem::replace(&mut turns[index], TurnIds::with_limit(0))))
            }
        };
        Ok(TemplatedChat { tokenize_turn, is_trained, omissions })
    }

    /// Returns the stop words of the template called `name`, in the order in which LLaMA-Factory adds them to a
    /// tokenizer.
    pub fn stop_words(name: &str) -> Result<Vec<&'static str>> {
        let template = NamedTemplate::find(name)?;
        let mut words = template.stop_tokens.to_vec();
        // An end of turn comes first only where it becomes the EOS.
        words.sort_by_key(|word| template.efficient_eos && template.end_of_turn == Some(word));
        Ok(words)
    }

    /// Returns the tokens that end a reply when sampling. The template's own come first, and then EOS. The last is the
    /// token with which a model's own template ends tool calls, if that is another.
    pub fn stop_ids(&self) -> Vec<u32> {
        let mut ids: Vec<_> = match &self.template {
            ChatTemplate::Named(template) => {
                template.stop_tokens.iter().filter_map(|name| self.tokenizer.id(name)).collect()
            }
            ChatTemplate::Own(own) => {
                let reply_suffix = self.tokenizer.ids(&own.default.reply_suffix).unwrap_or_default();
                reply_suffix.into_iter().filter(|id| self.tokenizer.is_added_token(*id)).take(1).collect()
            }
        };
        let end_of_calls = match &self.template {
            ChatTemplate::Named(_) => None,
            ChatTemplate::Own(own) => own.default.end_of_calls,
        };
        for id in self.tokenizer.eos.into_iter().chain(end_of_calls) {
            if !ids.contains(&id) {
                ids.push(id);
            }
        }
        ids
    }

    /// Returns the token that ends the trained replies, if that is not the tokenizer's EOS. The saved model must then
    /// declare it as its EOS.
    pub fn eos_override(&self) -> Option<u32> {
        let has_end_of_turn = self.named_template().is_none_or(|template| template.new_eos().is_some());
        if self.settings.row_kind() == RowKind::Document || !has_end_of_turn {
            return None;
        }
        let end_of_turn = *self.stop_ids().first()?;
        (Some(end_of_turn) != self.tokenizer.eos).then_some(end_of_turn)
    }
}
