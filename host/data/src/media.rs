//! Recognizes images, videos and audio in a row. fthost trains on text only, and a reply about a picture that the model
//! never saw would teach it to make things up. So such a row is refused, and never trained without its media.

use fthost_types::{Error, Result};

use crate::bad_dataset;
use crate::message::Message;
use crate::record::{Record, is_same_name};

/// The names under which datasets keep media, as a column or as a key of a message or of one of its parts.
const MEDIA_NAMES: [&str; 6] = ["image", "images", "video", "videos", "audio", "audios"];
/// The texts that LLaMA-Factory's multimodal templates replace with a row's media.
const PLACEHOLDERS: [&str; 3] = ["<image>", "<video>", "<audio>"];
/// The first bytes of PNG, JPEG, GIF, WebP, WAV, AVI, FLAC, Ogg and Matroska files.
const SIGNATURES: [&[u8]; 9] = [
    b"\x89PNG",
    b"\xff\xd8\xff\xe0",
    b"\xff\xd8\xff\xe1",
    b"\xff\xd8\xff\xdb",
    b"GIF8",
    b"RIFF",
    b"fLaC",
    b"OggS",
    b"\x1a\x45\xdf\xa3",
];
/// A binary value of up to this many bytes may be a hash, which begins with a signature only by chance.
const MAX_HASH_LEN: usize = 64;

/// Returns the error for media under `name`, which is a column or a key.
pub fn refusal(name: &str) -> Error {
    bad_dataset(format!("has {name:?}; only text is supported, so remove the rows that have images, videos or audio"))
}

pub fn is_media_name(name: &str) -> bool {
    MEDIA_NAMES.iter().any(|known| is_same_name(known, name))
}

/// Whether binary data begins as a common file of an image, a video or audio does.
pub fn is_media_file(bytes: &[u8]) -> bool {
    let is_mp4 = bytes.get(4..8) == Some(b"ftyp");
    bytes.len() > MAX_HASH_LEN && (is_mp4 || SIGNATURES.iter().any(|signature| bytes.starts_with(signature)))
}

/// Whether a JSON value holds nothing but nulls and empty strings, in any lists and objects. Files mark a row without
/// media in many such ways, as with `[null]` or `{"bytes": null, "path": ""}`.
fn holds_nothing(json: &str) -> bool {
    // A table's cell spells its list inside a string.
    let mut rest = if json.starts_with("\"[") { json.trim_matches('"') } else { json };
    loop {
        rest = rest.trim_start_matches(|letter: char| letter.is_whitespace() || "[]{},".contains(letter));
        if rest.is_empty() {
            return true;
        }
        let after_key = || rest.strip_prefix('"')?.split_once('"')?.1.trim_start().strip_prefix(':');
        match after_key().or_else(|| rest.strip_prefix("null")).or_else(|| rest.strip_prefix("\"\"")) {
            Some(after) => rest = after,
            None => return false,
        }
    }
}

/// Refuses a row, a message or a part of one, if a member whose name `is_media` holds anything.
pub fn check_members(record: &Record, is_media: impl Fn(&str) -> bool) -> Result<()> {
    match record.members().find(|(name, json)| is_media(name) && !holds_nothing(json)) {
        Some((name, _)) => Err(refusal(name)),
        None => Ok(()),
    }
}

/// Refuses a message that has a placeholder for media. `template` is the name of a multimodal template.
pub fn check_placeholders(message: &Message, template: &str) -> Result<()> {
    let mut texts = vec![message.text.as_str()];
    texts.extend(message.reasoning_content.as_deref());
    texts.extend(message.calls.iter().map(|call| call.arguments.as_str()));
    match PLACEHOLDERS.iter().find(|placeholder| texts.iter().any(|text| text.contains(*placeholder))) {
        Some(placeholder) => Err(bad_dataset(format!(
            "has {placeholder}, which the template {template} takes for the place of media; only text is supported, \
             so remove it, or leave `template` unset to keep it as text under the model's own template"
        ))),
        None => Ok(()),
    }
}
