//! Sums of named metrics, from which their means follow.

use std::collections::BTreeMap;

use fthost_types::Result;
use serde::{Deserialize, Serialize};

use super::Metrics;
use crate::distributed::ProcessGroup;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Sum {
    total: f64,
    count: u64,
}

/// Each metric has a count of its own, since not every group reports every metric.
/// Checkpoints store this type, so its JSON must stay readable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MetricSums(BTreeMap<String, Sum>);

impl MetricSums {
    pub fn add(&mut self, name: &str, value: f64) {
        self.add_sum(name, Sum { total: value, count: 1 });
    }

    /// Adds `count` values whose sum is `total`.
    pub fn add_many(&mut self, name: &str, total: f64, count: u64) {
        if count > 0 {
            self.add_sum(name, Sum { total, count });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Removes the metrics that JSON cannot hold.
    pub fn retain_finite(&mut self) {
        self.0.retain(|_, sum| sum.total.is_finite());
    }

    pub fn merge(&mut self, other: &Self) {
        for (name, sum) in &other.0 {
            self.add_sum(name, *sum);
        }
    }

    fn add_sum(&mut self, name: &str, added: Sum) {
        let sum = self.0.entry(name.to_owned()).or_default();
        sum.total += added.total;
        sum.count += added.count;
    }

    /// Yields each metric's name, its sum, and the number of values in that sum.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64, u64)> {
        self.0.iter().map(|(name, sum)| (name.as_str(), sum.total, sum.count))
    }

    pub fn means(&self) -> Metrics {
        self.iter().map(|(name, total, count)| (name.to_owned(), total / count as f64)).collect()
    }

    /// Returns the sums over all ranks, which are added in rank order.
    pub fn all_reduce(&self, group: &ProcessGroup) -> Result<Self> {
        // JSON cannot carry a float that is not finite, so a sum travels as its bits.
        let own: Vec<_> = self.iter().map(|(name, total, count)| (name.to_owned(), total.to_bits(), count)).collect();
        let mut sums = Self::default();
        for (name, bits, count) in group.all_gather(own)?.into_iter().flatten() {
            sums.add_sum(&name, Sum { total: f64::from_bits(bits), count });
        }
        Ok(sums)
    }
}
