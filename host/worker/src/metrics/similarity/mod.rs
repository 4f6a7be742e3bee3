//! Scores a generated reply against its label, as LLaMA-Factory does with jieba, rouge_chinese and NLTK.

mod bleu;
mod rouge;
mod words;

use fthost_config::Settings;
use fthost_types::Bytes;

/// The host memory for each token of the longest row while it is sent between ranks, decoded and scored.
const BYTES_PER_TOKEN: usize = 256;

/// The names of the values that [`similarity_scores`] returns.
pub const SIMILARITY_METRICS: [&str; 5] = ["rouge-1", "rouge-2", "rouge-l", "bleu-4", "exact_match"];

/// The host memory that scoring replies takes. It is zero if the run does not generate.
pub fn scoring_bytes(settings: &Settings) -> Bytes {
    if !settings.evaluation.generates {
        return Bytes::ZERO;
    }
    let longest_row = settings.data.cutoff_len + settings.chat.max_new_tokens;
    words::DICTIONARY_BYTES + Bytes::from(longest_row * BYTES_PER_TOKEN)
}

/// Returns each of [`SIMILARITY_METRICS`] for one row, from 0 to 100.
pub fn similarity_scores(prediction: &str, label: &str) -> [f64; SIMILARITY_METRICS.len()] {
    let rouge = rouge::f_scores(prediction, label);
    // Many templates put a line break after the token that ends a reply, which the model never gets to write.
    let is_exact_match = prediction.trim() == label.trim();
    let bleu = bleu::character_bleu(prediction, label);
    [rouge.unigrams, rouge.bigrams, rouge.longest_subsequence, bleu, f64::from(is_exact_match)].map(to_percent)
}

/// LLaMA-Factory rounds each row's percentage to four decimals. Formatting rounds exactly as Python does.
fn to_percent(share: f64) -> f64 {
    let percent = 100.0 * share;
    format!("{percent:.4}").parse().unwrap_or(percent)
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Deserialize)]
    struct Case {
        prediction: String,
        label: String,
        /// The words that jieba finds in the prediction.
        words: Vec<String>,
        scores: [f64; 4],
    }

    /// `tests/reference/make_prediction.py` writes the cases. `FTHOST_SIMILARITY_CASES` may name a larger file of them.
    #[test]
    fn words_and_scores_are_those_of_jieba_rouge_chinese_and_nltk() {
        let committed = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/similarity.jsonl");
        let path = std::env::var("FTHOST_SIMILARITY_CASES").unwrap_or(committed.to_owned());
        let text = std::fs::read_to_string(path).unwrap();
        assert!(text.lines().count() >= 100);
        let mut differing = Vec::new();
        for line in text.lines() {
            let case: Case = serde_json::from_str(line).unwrap();
            let words = words::split(&case.prediction);
            let scores = similarity_scores(&case.prediction, &case.label);
            if words != case.words || scores[..4] != case.scores {
                differing.push(format!("{line}\ngave {words:?} and {scores:?}"));
            }
        }
        assert!(
            differing.is_empty(),
            "{} differ, such as {}",
            differing.len(),
            differing[..differing.len().min(5)].join("\n")
        );
    }

    #[test]
    fn an_exact_match_ignores_only_the_white_space_at_each_end() {
        for (prediction, label, score) in
            [(" 42", "42\n", 100.0), ("", "\n", 100.0), ("Yes", "yes", 0.0), ("a  b", "a b", 0.0), ("42.", "42", 0.0)]
        {
            assert_eq!(similarity_scores(prediction, label)[4], score, "{prediction:?} against {label:?}");
        }
    }
}
