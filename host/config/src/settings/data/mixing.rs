//! The keys `mix_strategy` and `interleave_probs`, which say how several datasets become one.

use fthost_types::{Error, Reason, Result};

use crate::fields::Fields;

/// How far the sum of `interleave_probs` may be from 1. Three times 0.33 is near enough.
const SUM_TOLERANCE: f64 = 0.011;

/// Says when interleaving ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoppingRule {
    /// It ends when one dataset has run out (`interleave_under`).
    FirstExhausted,
    /// It ends when every dataset has run out. One that runs out earlier starts again (`interleave_over`).
    AllExhausted,
    /// It ends when every row has been taken, and takes none twice (`interleave_once`).
    EachRowOnce,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Interleaving {
    pub rule: StoppingRule,
    /// For each dataset, the probability that the next row is one of its own. Without these the datasets take turns.
    pub probabilities: Option<Vec<f64>>,
}

impl Interleaving {
    /// Returns `None` for `mix_strategy: concat`. The counts are those of the names in `dataset` and `eval_dataset`.
    pub(super) fn read(fields: &mut Fields, datasets: usize, eval_datasets: usize) -> Result<Option<Self>> {
        let strategies = [
            ("concat", None),
            ("interleave_under", Some(StoppingRule::FirstExhausted)),
            ("interleave_over", Some(StoppingRule::AllExhausted)),
            ("interleave_once", Some(StoppingRule::EachRowOnce)),
        ];
        let rule = fields.choice("mix_strategy", &strategies)?.flatten();
        let Some(texts) = fields.names("interleave_probs")? else {
            return Ok(rule.map(|rule| Self { rule, probabilities: None }));
        };
        let Some(rule) = rule else {
            let message =
                "interleave_probs needs a mix_strategy of interleave_under, interleave_over or interleave_once";
            return Err(Error::invalid(Reason::BadValue, message));
        };
        let refuse = |expected: &str| {
            let message = format!("interleave_probs: found {}; expected {expected}", texts.join(","));
            Err(Error::invalid(Reason::BadValue, message))
        };
        let parse = |text: &String| text.parse().ok().filter(|number| (0.0..=1.0).contains(number));
        let Some(probabilities) = texts.iter().map(parse).collect::<Option<Vec<f64>>>() else {
            return refuse("numbers from 0 to 1, separated by commas");
        };
        let (key, count) = if datasets > 0 { ("dataset", datasets) } else { ("eval_dataset", eval_datasets) };
        if count > 0 && probabilities.len() != count {
            return refuse(&format!("one number for each of the {count} names in {key}"));
        }
        if (probabilities.iter().sum::<f64>() - 1.0).abs() > SUM_TOLERANCE {
            return refuse("numbers that add up to 1");
        }
        if rule != StoppingRule::FirstExhausted && probabilities.contains(&0.0) {
            return refuse("numbers above 0, since this mix_strategy goes on until every dataset has run out");
        }
        Ok(Some(Self { rule, probabilities: Some(probabilities) }))
    }
}
