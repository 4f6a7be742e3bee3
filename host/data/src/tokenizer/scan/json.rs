//! Reads `tokenizer.json` and `vocab.json` as streams.

use std::fmt;
use std::io::{BufReader, Read, Seek};

use fthost_files::InputFile;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use tokenizers::AddedToken;

use super::EntrySink;
use crate::tokenizer::files::MAX_VOCABULARY_FILE;

/// What `tokenizer.json` says besides its vocabulary, as far as ids depend on it.
#[derive(Deserialize)]
pub(super) struct Outline {
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    pub model: ModelOutline,
}

#[derive(Deserialize)]
pub(super) struct ModelOutline {
    merges: Option<IgnoredAny>,
    byte_fallback: Option<bool>,
}

impl ModelOutline {
    /// Older files name no type of model, but only BPE has merges.
    pub fn is_bpe(&self) -> bool {
        self.merges.is_some()
    }

    pub fn has_byte_fallback(&self) -> bool {
        self.byte_fallback == Some(true)
    }
}

fn reader(input: &InputFile) -> serde_json::Result<impl Read> {
    let mut file = &input.file;
    file.rewind().map_err(serde_json::Error::io)?;
    Ok(BufReader::new(file.take(MAX_VOCABULARY_FILE.0)))
}

pub(super) fn read_outline(input: &InputFile) -> serde_json::Result<Outline> {
    serde_json::from_reader(reader(input)?)
}

/// Hands `sink` each entry of the vocabulary that the keys of `path` lead to.
pub(super) fn read_vocabulary(input: &InputFile, path: &[&str], sink: EntrySink) -> serde_json::Result<()> {
    VocabularyReader { path, sink }.deserialize(&mut serde_json::Deserializer::from_reader(reader(input)?))
}

struct VocabularyReader<'a> {
    /// The keys that are still to be followed.
    path: &'a [&'a str],
    sink: EntrySink<'a>,
}

impl<'de> DeserializeSeed<'de> for VocabularyReader<'_> {
    type Value = ();

    fn deserialize<Json: Deserializer<'de>>(self, json: Json) -> Result<(), Json::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for VocabularyReader<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a vocabulary")
    }

    /// A map either leads to the vocabulary, or gives each token's id.
    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<(), Map::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match self.path {
                [] => (self.sink)(&key, map.next_value()?),
                [next, path @ ..] if *next == key => map.next_value_seed(VocabularyReader { path, sink: self.sink })?,
                _ => map.next_value::<IgnoredAny>().map(drop)?,
            }
        }
        Ok(())
    }

    /// A unigram model lists its tokens with their scores, in the order of their ids.
    fn visit_seq<List: SeqAccess<'de>>(self, mut list: List) -> Result<(), List::Error> {
        let mut id = 0;
        while let Some((text, IgnoredAny)) = list.next_element::<(String, IgnoredAny)>()? {
            (self.sink)(&text, id);
            id += 1;
        }
        Ok(())
    }
}
