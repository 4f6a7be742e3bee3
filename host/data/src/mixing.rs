//! Orders the rows of several datasets for `mix_strategy`, as `datasets.interleave_datasets` does for LLaMA-Factory.

use std::ops::Range;

use fthost_config::{Interleaving, StoppingRule};
use fthost_types::{Error, Reason, Result};
use rand_pcg::rand_core::Rng;

use crate::disk_vec::DiskVec;
use crate::holdout::numpy_default_rng;

/// The most rows that may be expected of a mix, for each row that its datasets have.
const MAX_GROWTH: f64 = 1000.0;

/// Says which row comes at each position of a split. Rows are numbered through the split's datasets, in the order in
/// which they were read. Dropped rows count, because LLaMA-Factory mixes before it drops any.
pub enum RowOrder {
    Concatenated { rows: u64 },
    Interleaved(DiskVec<1>),
}

impl RowOrder {
    pub fn len(&self) -> u64 {
        match self {
            Self::Concatenated { rows } => *rows,
            Self::Interleaved(rows) => rows.len(),
        }
    }

    pub fn row_at(&self, position: u64) -> Result<u64> {
        match self {
            Self::Concatenated { .. } => Ok(position),
            Self::Interleaved(rows) => rows.get(position).map(|[row]| row),
        }
    }
}

/// Returns the endless sequence of datasets that `numpy.random.default_rng(seed).choice` draws with `probabilities`.
fn random_datasets(probabilities: &[f64], seed: u64) -> impl Iterator<Item = usize> + use<> {
    let mut cumulative = Vec::new();
    let mut sum = 0.0;
    for probability in probabilities {
        sum += probability;
        cumulative.push(sum);
    }
    let mut rng = numpy_default_rng(seed as u32);
    std::iter::repeat_with(move || {
        let uniform = (rng.next_u64() >> 11) as f64 / (1_u64 << 53) as f64;
        cumulative.partition_point(|bound| bound / sum <= uniform)
    })
}

/// Refuses probabilities under which one dataset would take all but forever to run out.
fn check_mix_ends(lengths: &[u64], probabilities: &[f64]) -> Result<()> {
    let total: u64 = lengths.iter().sum();
    let draws = lengths.iter().zip(probabilities).map(|(rows, probability)| *rows as f64 / probability);
    let expected = draws.fold(0.0, f64::max);
    if expected > MAX_GROWTH * total as f64 {
        let found = format!("using up every dataset would take about {expected:.0} draws from {total} rows");
        let remedy = "raise the smallest probability, or set `mix_strategy: interleave_under`";
        return Err(Error::invalid(Reason::BadValue, format!("interleave_probs: {found}; {remedy}")));
    }
    Ok(())
}

/// Interleaves the datasets that have these ranges of rows, none of which is empty. Returns the order, and how many
/// rows it takes from each dataset.
pub fn interleave(datasets: &[Range<u64>], interleaving: &Interleaving, seed: u64) -> Result<(RowOrder, Vec<u64>)> {
    let Interleaving { rule, probabilities } = interleaving;
    let lengths: Vec<u64> = datasets.iter().map(|rows| rows.end - rows.start).collect();
    let draws: Box<dyn Iterator<Item = usize>> = match probabilities {
        Some(probabilities) => {
            if *rule != StoppingRule::FirstExhausted {
                check_mix_ends(&lengths, probabilities)?;
            }
            Box::new(random_datasets(probabilities, seed))
        }
        None => Box::new((0..datasets.len()).cycle()),
    };
    let must_exhaust = if *rule == StoppingRule::FirstExhausted { 1 } else { datasets.len() };

    let mut order = DiskVec::new()?;
    let mut taken = vec![0; datasets.len()];
    let mut exhausted = 0;
    for dataset in draws {
        // Without probabilities the datasets take turns, and the last round is completed.
        if exhausted >= must_exhaust && (probabilities.is_some() || dataset == 0) {
            break;
        }
        if *rule == StoppingRule::EachRowOnce && taken[dataset] == lengths[dataset] {
            continue;
        }
        order.push([datasets[dataset].start + taken[dataset] % lengths[dataset]])?;
        taken[dataset] += 1;
        exhausted += usize::from(taken[dataset] == lengths[dataset]);
    }
    Ok((RowOrder::Interleaved(order), taken))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mixed(rule: StoppingRule, probabilities: Option<Vec<f64>>) -> Result<Vec<u64>> {
        let (order, _) = interleave(&[0..3, 3..7, 7..12], &Interleaving { rule, probabilities }, 42)?;
        (0..order.len()).map(|position| order.row_at(position)).collect()
    }

    /// The expected rows are those of `interleave_datasets` in datasets 5.2.0, with the seed 42.
    #[test]
    fn the_order_matches_interleave_datasets() {
        for (rule, in_turns, drawn) in [
            (StoppingRule::FirstExhausted, vec![0, 3, 7, 1, 4, 8, 2, 5, 9], vec![7, 0, 8, 3, 1, 9, 10, 11]),
            (
                StoppingRule::AllExhausted,
                vec![0, 3, 7, 1, 4, 8, 2, 5, 9, 0, 6, 10, 1, 3, 11],
                vec![7, 0, 8, 3, 1, 9, 10, 11, 2, 0, 1, 7, 4, 8, 2, 0, 5, 1, 9, 6],
            ),
            (
                StoppingRule::EachRowOnce,
                vec![0, 3, 7, 1, 4, 8, 2, 5, 9, 6, 10, 11],
                vec![7, 0, 8, 3, 1, 9, 10, 11, 2, 4, 5, 6],
            ),
        ] {
            assert_eq!(mixed(rule, None).unwrap(), in_turns);
            assert_eq!(mixed(rule, Some(vec![0.5, 0.2, 0.3])).unwrap(), drawn);
        }
    }

    #[test]
    fn a_mix_that_would_hardly_end_is_refused() {
        let probabilities = Some(vec![0.5, 0.5, 1e-9]);
        let error = mixed(StoppingRule::AllExhausted, probabilities.clone()).unwrap_err();
        assert!(error.message.contains("raise the smallest probability"), "{error}");
        assert!(mixed(StoppingRule::FirstExhausted, probabilities).is_ok());
    }
}
