//! Finds what a misspelt name was meant to be.

use strsim::osa_distance;

/// No key, template or dataset has a longer name, and comparing two names takes quadratic time.
const MAX_NAME_LEN: usize = 200;

/// The candidate of which `name` is a slip of the finger, for "did you mean".
///
/// A wrong suggestion is worse than none. So there is none for a name that is merely similar (`gemma3` and `llama3`),
/// for another version (`llama4` and `llama3`), or where two candidates are equally near.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if name.len() > MAX_NAME_LEN {
        return None;
    }
    let typed = words(name);
    let mut matches: Vec<(usize, &str)> = candidates
        .into_iter()
        .filter(|candidate| candidate.len() <= MAX_NAME_LEN)
        .filter_map(|candidate| Some((count_typos(&typed, &words(candidate))?, candidate)))
        .collect();
    matches.sort_unstable();
    matches.dedup();
    match matches[..] {
        [(best, _), (second, _), ..] if best == second => None,
        [(_, candidate), ..] => Some(candidate),
        [] => None,
    }
}

/// The lower-case words of a name, without their separators.
fn words(name: &str) -> Vec<String> {
    name.split(['_', '-', ' ']).filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// The number of typos that turn `meant` into `typed`, or `None` if they are different names.
fn count_typos(typed: &[String], meant: &[String]) -> Option<usize> {
    let typed_text = typed.concat();
    let meant_text = meant.concat();
    if typed_text == meant_text {
        return Some(0);
    }
    let by_shape = |text: &str| text.replace('1', "l").replace('0', "o");
    let has_same_words = typed.iter().all(|word| meant.contains(word)) && meant.iter().all(|word| typed.contains(word));
    if has_same_words || by_shape(&typed_text) == by_shape(&meant_text) {
        return Some(1);
    }
    let digits = |text: &str| text.replace(|letter: char| !letter.is_ascii_digit(), "");
    if digits(&typed_text) != digits(&meant_text) {
        return None;
    }
    if typed.len() != meant.len() {
        // A separator was hit or missed, which leaves no room for a longer word such as the `x` of `name_x`.
        let is_typo =
            typed_text.len().abs_diff(meant_text.len()) <= 1 && osa_distance(&typed.join("_"), &meant.join("_")) == 1;
        return is_typo.then_some(1);
    }
    let typos: usize = typed.iter().zip(meant).map(|(typed, meant)| typos_in_word(typed, meant)).sum::<Option<_>>()?;
    (typos <= 2).then_some(typos)
}

/// A short word has no room for a typo: `top_a` is not `top_k`, and `alpaca_de` is not `alpaca_da`.
fn typos_in_word(typed: &str, meant: &str) -> Option<usize> {
    let allowed = match typed.chars().count().max(meant.chars().count()) {
        0..=2 => 0,
        3..=8 => 1,
        _ => 2,
    };
    Some(osa_distance(typed, meant)).filter(|typos| *typos <= allowed)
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
