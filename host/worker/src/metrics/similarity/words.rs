//! Splits a text into words exactly as Python's `jieba.cut` does.
//!
//! jieba-rs has the same dictionary and model for Chinese. But it counts more characters as Chinese, and it keeps
//! `well-known` and `a.b` whole, which would change the scores of English. So it is given only the runs of characters
//! that need it, and its words of ASCII are split again.

use std::sync::LazyLock;

use fthost_types::Bytes;
use jieba_rs::Jieba;
use regex::Regex;

/// The memory to plan for the dictionary. It peaks at about 40 MiB while it is built from its compressed text.
pub const DICTIONARY_BYTES: Bytes = Bytes::mib(48);

/// The dictionary is built only once a text needs it.
static JIEBA: LazyLock<Jieba> = LazyLock::new(Jieba::new);

/// A word of ASCII is a run of letters and digits with any decimals and percent sign, or a run of punctuation.
static ASCII_WORD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[a-zA-Z0-9]+(?:\.[0-9]+)?%?|[^a-zA-Z0-9]+").expect("the pattern is valid"));

/// Whether jieba may join this character with its neighbours. Any other is a word by itself.
fn may_join(character: char) -> bool {
    character.is_ascii_alphanumeric()
        || matches!(character, '\u{4e00}'..='\u{9fd5}' | '+' | '#' | '&' | '.' | '_' | '%' | '-')
}

/// Returns the words of `text`. White space counts as words too, so together they are the whole text.
pub fn split(text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let len = if may_join(first) {
            let len = rest.find(|character| !may_join(character)).unwrap_or(rest.len());
            split_run(&rest[..len], &mut words);
            len
        } else {
            let len = if rest.starts_with("\r\n") { 2 } else { first.len_utf8() };
            words.push(&rest[..len]);
            len
        };
        rest = &rest[len..];
    }
    words
}

/// Appends the words of a run of characters that [`may_join`].
fn split_run<'a>(run: &'a str, words: &mut Vec<&'a str>) {
    let ascii_words = |text: &'a str| ASCII_WORD.find_iter(text).map(|word| word.as_str());
    // The dictionary's only words of ASCII are `AT&T` and the names of C# and C++.
    if run.is_ascii() && !run.contains(['&', '#', '+']) {
        words.extend(ascii_words(run));
        return;
    }
    for token in JIEBA.cut(run, true) {
        if token.word.is_ascii() && !JIEBA.has_word(token.word) {
            words.extend(ascii_words(token.word));
        } else {
            words.push(token.word);
        }
    }
}
