//! BLEU-4 over characters, as NLTK's `sentence_bleu` computes it with smoothing method 3.

use std::collections::HashMap;

const MAX_ORDER: usize = 4;

/// Returns `brevity penalty · (p₁ p₂ p₃ p₄)^¼`, from 0 to 1, where pₙ is the precision of the n-grams.
pub fn character_bleu(prediction: &str, label: &str) -> f64 {
    let prediction: Vec<char> = prediction.chars().collect();
    let label: Vec<char> = label.chars().collect();
    let mut mean_log_precision = 0.0;
    // The k-th order without a match counts as having 1 / 2^k of one.
    let mut smoothed_matches = 1.0;
    for order in 1..=MAX_ORDER {
        let matches = match count_matches(&prediction, &label, order) {
            0 if order == 1 => return 0.0,
            0 => {
                smoothed_matches /= 2.0;
                smoothed_matches
            }
            count => count as f64,
        };
        let ngrams = prediction.windows(order).len().max(1);
        mean_log_precision += (matches / ngrams as f64).ln() / MAX_ORDER as f64;
    }
    let brevity_penalty = (1.0 - label.len() as f64 / prediction.len() as f64).exp().min(1.0);
    brevity_penalty * mean_log_precision.exp()
}

/// Counts the n-grams that the texts share, each as often as it occurs in the text that has fewer of it.
fn count_matches(first: &[char], second: &[char], order: usize) -> usize {
    let (shorter, longer) = if first.len() <= second.len() { (first, second) } else { (second, first) };
    let mut unmatched: HashMap<&[char], usize> = HashMap::new();
    for ngram in shorter.windows(order) {
        *unmatched.entry(ngram).or_default() += 1;
    }
    let mut matches = 0;
    for ngram in longer.windows(order) {
        if let Some(count @ 1..) = unmatched.get_mut(ngram) {
            *count -= 1;
            matches += 1;
        }
    }
    matches
}
