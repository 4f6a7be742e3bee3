//! Splits a dialogue in the format of Anthropic's hh-rlhf, `\n\nHuman: ...\n\nAssistant: ...`, into its messages.

use fthost_types::Result;

use crate::bad_dataset;
use crate::message::{Message, Role};
use crate::record::MAX_ITEMS;

const SPEAKERS: [(&str, Role); 2] = [("Human:", Role::User), ("Assistant:", Role::Assistant)];

/// Returns the speaker whose marker begins `text`, and the text after the marker.
fn strip_speaker(text: &str) -> Option<(Role, &str)> {
    SPEAKERS.iter().find_map(|(marker, role)| Some((*role, text.strip_prefix(marker)?)))
}

/// Returns where the next message begins, which is at a marker after an empty line.
fn next_message(text: &str) -> Option<usize> {
    let mut line_starts = text.match_indices('\n').map(|(at, _)| at + 1);
    line_starts.find(|&start| {
        let follows_empty_line = text[..start].ends_with("\n\n") || text[..start].ends_with("\n\r\n");
        follows_empty_line && strip_speaker(&text[start..]).is_some()
    })
}

/// Returns the messages of `text`, if it begins with the human's marker and has the assistant's too.
pub fn parse(text: &str) -> Result<Option<Vec<Message>>> {
    let mut next = strip_speaker(text.trim_start()).filter(|(role, _)| *role == Role::User);
    let mut messages = Vec::new();
    while let Some((role, rest)) = next {
        if messages.len() == MAX_ITEMS {
            return Err(bad_dataset(format!("has more than the limit of {MAX_ITEMS} messages")));
        }
        let (said, rest) = rest.split_at(next_message(rest).unwrap_or(rest.len()));
        messages.push(Message::new(role, said.trim().to_owned()));
        next = strip_speaker(rest);
    }
    Ok(messages.iter().any(|message| message.role == Role::Assistant).then_some(messages))
}
