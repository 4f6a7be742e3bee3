//! ROUGE-1, ROUGE-2 and ROUGE-L over jieba's words, with all the habits of the Python package rouge_chinese.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

use super::words;

/// A sentence ends after the first group of either pattern. The package's other two patterns cannot match a text that
/// has a space between all its words.
static SENTENCE_ENDS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    ["([。！？?])([^”’])", r"(\.{6})([^”’])"].map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
});

/// Each score is from 0 to 1.
#[derive(Default)]
pub struct FScores {
    pub unigrams: f64,
    pub bigrams: f64,
    pub longest_subsequence: f64,
}

/// All scores are 0 if either text has nothing but white space.
pub fn f_scores(prediction: &str, label: &str) -> FScores {
    let prediction = sentence_lines(prediction);
    let label = sentence_lines(label);
    if prediction.is_empty() || label.is_empty() {
        return FScores::default();
    }
    let prediction = scored_words(&prediction);
    let label = scored_words(&label);
    FScores {
        unigrams: ngram_f_score(&prediction, &label, 1),
        bigrams: ngram_f_score(&prediction, &label, 2),
        longest_subsequence: f_score(longest_common_subsequence(&prediction, &label), prediction.len(), label.len()),
    }
}

/// Python's white space also has the four separators of ASCII.
fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\x1c'..='\x1f')
}

/// Returns the text with a space between its words, a sentence on each line, and no white space at its end.
fn sentence_lines(text: &str) -> String {
    let mut lines = words::split(text).join(" ");
    for pattern in &*SENTENCE_ENDS {
        lines = pattern.replace_all(&lines, "$1\n$2").into_owned();
    }
    lines.truncate(lines.trim_end_matches(is_space).len());
    lines
}

/// A line that has white space and nothing else counts as one empty word.
fn scored_words(lines: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for line in lines.split('\n').filter(|line| !line.is_empty()) {
        let words_before = words.len();
        words.extend(line.split(is_space).filter(|word| !word.is_empty()));
        if words.len() == words_before {
            words.push("");
        }
    }
    words
}

/// An n-gram counts once, however often it occurs.
fn ngram_f_score(prediction: &[&str], label: &[&str], n: usize) -> f64 {
    let predicted: HashSet<_> = prediction.windows(n).collect();
    let expected: HashSet<_> = label.windows(n).collect();
    f_score(predicted.intersection(&expected).count(), predicted.len(), expected.len())
}

/// The harmonic mean of precision, `shared / predicted`, and recall, `shared / expected`.
fn f_score(shared: usize, predicted: usize, expected: usize) -> f64 {
    if shared == 0 {
        return 0.0;
    }
    let precision = shared as f64 / predicted as f64;
    let recall = shared as f64 / expected as f64;
    2.0 * ((precision * recall) / (precision + recall + 1e-8))
}

/// Returns the length of the longest common subsequence. It keeps only one row of the usual table.
fn longest_common_subsequence(first: &[&str], second: &[&str]) -> usize {
    let mut lengths = vec![0; second.len() + 1];
    for word in first {
        let mut diagonal = 0;
        for (column, other) in second.iter().enumerate() {
            let above = lengths[column + 1];
            lengths[column + 1] = if word == other { diagonal + 1 } else { above.max(lengths[column]) };
            diagonal = above;
        }
    }
    lengths[second.len()]
}
