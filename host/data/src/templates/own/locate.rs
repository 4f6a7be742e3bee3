//! Finds the replies in the text that a template has written.
//!
//! Most templates only append as a chat grows, so a reply lies between two shorter renderings. Others rewrite what came
//! before: they drop earlier reasoning, or move the system text to the last question. For those, a sentinel is added to
//! the message next to the reply, and the place where it turns up shows where that message ends or starts.

use std::ops::Range;

use fthost_types::Result;
use minijinja::Value;

use super::jinja::TEMPLATE_NAME;
use super::{OwnTemplate, common_prefix};
use crate::bad_dataset;
use crate::message::{Message, Role};

/// A text that no row is expected to hold, and no template to treat specially.
pub const SENTINEL: &str = "Zq7xJ";
/// How many bytes from the end of a reply may serve to find that end again.
const REPLY_END_LEN: usize = 32;

/// A chat in the form in which a template is given it, so that any prefix or variant of it can be rendered.
#[derive(Clone)]
pub struct Transcript<'a> {
    pub template: &'a OwnTemplate,
    pub messages: Vec<&'a Message>,
    /// Each of the messages as the template sees it.
    values: Vec<Value>,
    pub tools: Option<Value>,
}

/// The text that the template writes for the first `count` messages.
pub struct Rendering {
    pub text: String,
    count: usize,
    has_generation_prompt: bool,
}

/// Where a reply starts in a [`Rendering`].
pub struct ReplyStart {
    pub at: usize,
    /// The end of the generation prompt that the rendering does not have before the reply.
    pub missing_from_prompt: String,
}

fn replies_not_found() -> fthost_types::Error {
    let found = "writes the start of a chat differently as it grows, so its replies cannot be told apart";
    bad_dataset(format!("{TEMPLATE_NAME} {found}; name a template with `template`"))
}

impl<'a> Transcript<'a> {
    pub fn new(template: &'a OwnTemplate, messages: Vec<&'a Message>, tools: Option<Value>) -> Result<Self> {
        let values = messages.iter().map(|message| template.value(message)).collect::<Result<_>>()?;
        Ok(Self { template, messages, values, tools })
    }

    /// Returns the chat up to the message at `index`, with `last` in that message's place.
    pub fn ending_with<'b>(&self, index: usize, last: &'b Message) -> Result<Transcript<'b>>
    where
        'a: 'b,
    {
        let messages = self.messages[..index].iter().copied().chain([last]).collect();
        let values = self.values[..index].iter().cloned().chain([self.template.value(last)?]).collect();
        Ok(Transcript { template: self.template, messages, values, tools: self.tools.clone() })
    }

    pub fn render(&self, count: usize, has_generation_prompt: bool) -> Result<Rendering> {
        let text = self.template.jinja.render(&self.values[..count], self.tools.as_ref(), has_generation_prompt)?;
        Ok(Rendering { text, count, has_generation_prompt })
    }

    /// Renders the messages of `like` again, without the tools.
    pub fn render_without_tools(&self, like: &Rendering) -> Result<String> {
        self.template.jinja.render(&self.values[..like.count], None, like.has_generation_prompt)
    }

    /// Renders the messages of `like` again, with another text for the message at `index`.
    fn render_with_text(&self, like: &Rendering, index: usize, text: String) -> Option<String> {
        let mut values = self.values[..like.count].to_vec();
        values[index] = self.template.value(&Message { text, ..self.messages[index].clone() }).ok()?;
        self.template.jinja.render(&values, self.tools.as_ref(), like.has_generation_prompt).ok()
    }

    /// Returns where the text of the message at `index` ends.
    fn end_of_text(&self, rendering: &Rendering, index: usize) -> Option<usize> {
        let marked = self.render_with_text(rendering, index, format!("{}{SENTINEL}", self.messages[index].text))?;
        let (_, after) = marked.rsplit_once(SENTINEL)?;
        rendering.text.strip_suffix(after).map(str::len)
    }

    /// Returns where the text of the message at `index` starts.
    fn start_of_text(&self, rendering: &Rendering, index: usize) -> Option<usize> {
        let marked = self.render_with_text(rendering, index, format!("{SENTINEL}{}", self.messages[index].text))?;
        let (before, _) = marked.split_once(SENTINEL)?;
        rendering.text.starts_with(before).then_some(before.len())
    }

    /// Finds where the reply at `index` starts. That is where the generation prompt for it ends, or where the rendering
    /// departs from that prompt.
    pub fn reply_start(&self, rendering: &Rendering, index: usize) -> Result<ReplyStart> {
        let prompt = self.render(index, true)?;
        for missing in ["", &self.template.generation_prompt_tail] {
            if let Some(kept) = prompt.text.strip_suffix(missing).filter(|kept| rendering.text.starts_with(kept)) {
                return Ok(ReplyStart { at: kept.len(), missing_from_prompt: missing.to_owned() });
            }
        }
        // Only the two headers are compared: what stands after the previous message's text. The template may not
        // write that text where it was given, as with system text, so the whole texts are the last resort.
        let after_previous = |rendering| self.end_of_text(rendering, index.checked_sub(1)?);
        let (in_prompt, in_rendering) = match after_previous(&prompt).zip(after_previous(rendering)) {
            Some(places) => places,
            None if self.messages[..index].iter().all(|message| message.role == Role::System) => (0, 0),
            None => return Err(replies_not_found()),
        };
        let header = &prompt.text[in_prompt..];
        let shared = common_prefix(header, &rendering.text[in_rendering..]).len();
        if shared == 0 && !header.is_empty() {
            return Err(replies_not_found());
        }
        Ok(ReplyStart { at: in_rendering + shared, missing_from_prompt: header[shared..].to_owned() })
    }

    /// Returns the text of a rendering that ends with a reply, up to the end of that reply.
    pub fn up_to_end_of_last_reply<'r>(&self, rendering: &'r Rendering) -> &'r str {
        rendering.text.strip_suffix(&self.template.chat_suffix).unwrap_or(&rendering.text)
    }

    /// Whether a later system message has been written into what was taken for the reply at `index`. A template that
    /// gathers all system text at the top does that to a chat that begins with a reply.
    fn holds_later_system_text(&self, rendering: &Rendering, index: usize, reply: &Range<usize>) -> bool {
        let next_system = (index..rendering.count).find(|later| self.messages[*later].role == Role::System);
        next_system.and_then(|later| self.start_of_text(rendering, later)).is_some_and(|at| reply.contains(&at))
    }

    /// Finds where the reply at `index` ends, given where it starts.
    fn reply_end(&self, rendering: &Rendering, index: usize, start: usize) -> Result<usize> {
        if index + 1 == rendering.count && !rendering.has_generation_prompt {
            return Ok(self.up_to_end_of_last_reply(rendering).len().max(start));
        }
        let as_last = self.render(index + 1, false)?;
        let as_last = self.up_to_end_of_last_reply(&as_last);
        if rendering.text.starts_with(as_last) && as_last.len() >= start {
            return Ok(as_last.len());
        }

        // The reply is written differently once it is no longer the last. It still ends with the usual suffix of a
        // reply, or with the same text as when it was the last.
        let own_end = &as_last[as_last.ceil_char_boundary(as_last.len().saturating_sub(REPLY_END_LEN))..];
        let own_ends = own_end.char_indices().map(|(at, _)| &own_end[at..]).filter(|end| !end.trim().is_empty());
        let reply_suffix = self.template.earlier_reply_suffix.as_str();
        let next = (index + 1 < rendering.count).then(|| self.start_of_text(rendering, index + 1)).flatten();
        let end = match next.and_then(|next| rendering.text.get(start..next)) {
            Some(up_to_next) => {
                let mut endings =
                    [reply_suffix].into_iter().filter(|reply_suffix| !reply_suffix.is_empty()).chain(own_ends);
                endings.find_map(|ending| Some(up_to_next.rfind(ending)? + ending.len()))
            }
            None if reply_suffix.is_empty() || self.messages[index].text.contains(reply_suffix) => None,
            None => rendering.text[start..].find(reply_suffix).map(|at| at + reply_suffix.len()),
        };
        end.map(|end| start + end).ok_or_else(replies_not_found)
    }

    /// Returns where each reply of a rendering lies.
    pub fn replies(&self, rendering: &Rendering) -> Result<Vec<(Range<usize>, ReplyStart)>> {
        let mut replies = Vec::new();
        let mut previous_end = 0;
        for index in (0..rendering.count).filter(|index| self.messages[*index].role == Role::Assistant) {
            let start = self.reply_start(rendering, index)?;
            if start.at < previous_end {
                return Err(replies_not_found());
            }
            previous_end = self.reply_end(rendering, index, start.at)?;
            let range = start.at..previous_end;
            if replies.is_empty() && self.holds_later_system_text(rendering, index, &range) {
                return Err(replies_not_found());
            }
            replies.push((range, start));
        }
        Ok(replies)
    }
}
