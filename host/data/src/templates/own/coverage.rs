//! Finds what a template leaves out of a chat.
//!
//! Looking for a field's text in the output is not enough, because a short text may stand there for another reason.
//! So the chat is rendered once more with a numbered sentinel in each field, and a field counts as written only if its
//! sentinel turns up and its own text does too.

use std::collections::HashSet;

use super::locate::{SENTINEL, Transcript};
use crate::message::{Message, Role};
use crate::omission::{Omission, Omissions};
use crate::record::{self, JsonType};

/// Whether `text` holds the first and the last line of `field`, as they are or inside a JSON string. A template may
/// trim a field or indent its lines, so the whole of it is not looked for.
pub fn contains_field(text: &str, field: &str) -> bool {
    let mut lines = field.lines().map(str::trim).filter(|line| !line.is_empty());
    [lines.next(), lines.next_back()].into_iter().flatten().all(|line| {
        let quoted = || serde_json::Value::from(line).to_string();
        text.contains(line)
            || quoted().get(1..).and_then(|rest| rest.strip_suffix('"')).is_some_and(|bare| text.contains(bare))
    })
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Field {
    Text,
    Name,
    Call(usize),
    OtherKey(usize),
}

/// Which fields of which messages a template writes.
pub struct Coverage {
    /// The fields whose sentinels did not turn up, each with the index of its message.
    unwritten: HashSet<(usize, Field)>,
}

/// Appends numbered sentinels to fields, and remembers which field has which number.
#[derive(Default)]
struct Sentinels {
    fields: Vec<(usize, Field)>,
}

impl Sentinels {
    fn mark(&mut self, text: &mut String, index: usize, field: Field) {
        *text += &format!("{SENTINEL}{}J", self.fields.len());
        self.fields.push((index, field));
    }

    fn marked_copy(&mut self, index: usize, message: &Message) -> Message {
        let mut copy = message.clone();
        if !message.answer().trim().is_empty() {
            self.mark(&mut copy.text, index, Field::Text);
        }
        // The name in a tool's result repeats that of the call, and a template may look one up by the other.
        if let Some(name) = copy.name.as_mut().filter(|_| message.role != Role::Tool) {
            self.mark(name, index, Field::Name);
        }
        for (number, call) in copy.calls.iter_mut().enumerate() {
            self.mark(&mut call.name, index, Field::Call(number));
        }
        for (number, (_, json)) in copy.other_keys.iter_mut().enumerate() {
            // Only a string can carry a sentinel. Any other value gets a number that never turns up.
            let is_string = JsonType::of(json) == JsonType::String;
            let mut text = if is_string { record::text(json).unwrap_or_default() } else { String::new() };
            self.mark(&mut text, index, Field::OtherKey(number));
            if is_string {
                *json = serde_json::Value::from(text).to_string();
            }
        }
        copy
    }
}

impl Coverage {
    /// Finds what is written for the first `count` messages. If the template refuses the sentinels, only the fields'
    /// own texts are looked for.
    pub fn of(transcript: &Transcript, count: usize, add_generation_prompt: bool) -> Self {
        let mut sentinels = Sentinels::default();
        let marked = transcript.messages[..count]
            .iter()
            .enumerate()
            .map(|(index, message)| transcript.template.value(&sentinels.marked_copy(index, message)));
        let marked = marked.collect::<Result<Vec<_>, _>>();
        let jinja = &transcript.template.jinja;
        let Ok(text) =
            marked.and_then(|values| jinja.render(&values, transcript.tools.as_ref(), add_generation_prompt))
        else {
            return Self { unwritten: HashSet::new() };
        };
        let numbers = text.split(SENTINEL).skip(1).filter_map(|rest| rest.split_once('J')?.0.parse().ok());
        let written: HashSet<usize> = numbers.collect();
        let unwritten = sentinels.fields.into_iter().enumerate().filter(|(number, _)| !written.contains(number));
        Self { unwritten: unwritten.map(|(_, field)| field).collect() }
    }

    /// Replaces what is known of the first `count` messages with what `other` says of them.
    pub fn replace_start(&mut self, count: usize, other: Self) {
        self.unwritten.retain(|(index, _)| *index >= count);
        self.unwritten.extend(other.unwritten);
    }

    fn writes(&self, index: usize, field: Field, text: &str, own_text: &str) -> bool {
        !self.unwritten.contains(&(index, field)) && contains_field(text, own_text)
    }

    pub fn writes_text(&self, index: usize, message: &Message, text: &str) -> bool {
        self.writes(index, Field::Text, text, message.answer())
    }

    pub fn writes_calls(&self, index: usize, message: &Message, text: &str) -> bool {
        message.calls.iter().enumerate().all(|(number, call)| self.writes(index, Field::Call(number), text, &call.name))
    }

    /// Adds what `text` lacks of the message at `index`, apart from its reasoning.
    pub fn report(&self, index: usize, message: &Message, text: &str, omissions: &mut Omissions) {
        if !self.writes_text(index, message, text) {
            omissions.add(if message.role == Role::System { Omission::System } else { Omission::Text });
        }
        if !self.writes_calls(index, message, text) {
            omissions.add(Omission::Calls);
        }
        if message.name.as_ref().is_some_and(|name| !self.writes(index, Field::Name, text, name)) {
            omissions.add(Omission::Name);
        }
        for (number, (key, json)) in message.other_keys.iter().enumerate() {
            let own_text = record::text(json).unwrap_or_else(|_| json.clone());
            if !self.writes(index, Field::OtherKey(number), text, &own_text) {
                omissions.add_key(key);
            }
        }
    }
}
