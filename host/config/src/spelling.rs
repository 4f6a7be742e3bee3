//! Finds the name that a misspelt one was meant to be, for "did you mean" hints.

use strsim::osa_distance;

/// The longest name that is compared, since a comparison takes quadratic time. No key, template or dataset has a longer
/// one.
const MAX_NAME_LEN: usize = 200;

/// Returns the candidate of which `name` is a misspelling, if there is one.
///
/// A wrong suggestion is worse than none. So there is none for a name that is merely similar (`gemma3` and `llama3`),
/// for another version (`llama4` and `llama3`), or where two candidates are equally near.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if name.len() > MAX_NAME_LEN {
        return None;
    }
    let typed = words(name);
    let mut matches = Vec::new();
    for candidate in candidates {
        if candidate.len() <= MAX_NAME_LEN
            && let Some(typos) = count_typos(&typed, &words(candidate))
        {
            matches.push((typos, candidate));
        }
    }
    matches.sort_unstable();
    matches.dedup();
    match matches[..] {
        [(best, _), (second, _), ..] if best == second => None,
        [(_, candidate), ..] => Some(candidate),
        [] => None,
    }
}

/// Splits a name into its lower-case words, without their separators.
fn words(name: &str) -> Vec<String> {
    name.split(['_', '-', ' ']).filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// Returns the number of typos that turn the words `meant` into `typed`, or `None` if they are different names.
fn count_typos(typed: &[String], meant: &[String]) -> Option<usize> {
    let typed_text = typed.concat();
    let meant_text = meant.concat();
    if typed_text == meant_text {
        return Some(0);
    }
    // Words in another order count as one typo, and so do characters that look alike.
    let merge_lookalikes = |text: &str| text.replace('1', "l").replace('0', "o");
    let has_same_words = typed.iter().all(|word| meant.contains(word)) && meant.iter().all(|word| typed.contains(word));
    if has_same_words || merge_lookalikes(&typed_text) == merge_lookalikes(&meant_text) {
        return Some(1);
    }
    // Other digits mean another version, and not a typo.
    let digits = |text: &str| text.replace(|letter: char| !letter.is_ascii_digit(), "");
    if digits(&typed_text) != digits(&meant_text) {
        return None;
    }
    if typed.len() != meant.len() {
        // The one typo must be an extra or a missing separator. A whole extra word, as in `name_x`, is too much.
        let is_typo =
            typed_text.len().abs_diff(meant_text.len()) <= 1 && osa_distance(&typed.join("_"), &meant.join("_")) == 1;
        return is_typo.then_some(1);
    }
    let mut typos = 0;
    for (typed_word, meant_word) in typed.iter().zip(meant) {
        typos += typos_in_word(typed_word, meant_word)?;
    }
    (typos <= 2).then_some(typos)
}

/// Returns the edit distance between two words, or `None` if it is too large for their length.
///
/// A short word allows no typo at all: `top_a` is not `top_k`, and `alpaca_de` is not `alpaca_da`.
fn typos_in_word(typed: &str, meant: &str) -> Option<usize> {
    let allowed = match typed.chars().count().max(meant.chars().count()) {
        0..=2 => 0,
        3..=8 => 1,
        _ => 2,
    };
    let typos = osa_distance(typed, meant);
    (typos <= allowed).then_some(typos)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 10] =
        ["llama2", "llama3", "chatml", "chatglm3", "qwen", "qwen3", "alpaca_en", "max_new_tokens", "cat", "car"];

    #[test]
    fn a_typo_gets_the_intended_name() {
        for (typed, meant) in [
            ("chatmI", "chatml"),
            ("chatm1", "chatml"),
            ("ChatML", "chatml"),
            ("chat_ml", "chatml"),
            ("lama3", "llama3"),
            ("llama-2", "llama2"),
            ("qwne3", "qwen3"),
            ("alpaka_en", "alpaca_en"),
            ("max_newxtokens", "max_new_tokens"),
            ("new_max_tokens", "max_new_tokens"),
        ] {
            assert_eq!(nearest(typed, NAMES), Some(meant), "{typed}");
        }
    }

    #[test]
    fn another_name_gets_no_suggestion() {
        for typed in ["gemma3", "llama4", "llama", "qwen2_vl", "qwen_x", "alpaca_zh", "min_new_tokens", "cab", "", "_"]
        {
            assert_eq!(nearest(typed, NAMES), None, "{typed}");
        }
    }
}
