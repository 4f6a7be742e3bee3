//! Named numbers, as a run's report and a loss's report hold them.

use std::collections::BTreeMap;

use serde_json::Value;

/// A set of named numbers, such as `eval_accuracy` or `rewards/margins`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics(BTreeMap<String, f64>);

impl Metrics {
    /// Keeps the numbers of a JSON object.
    pub(crate) fn from_json(object: &Value) -> Self {
        let entries = object.as_object().into_iter().flatten();
        Self(entries.filter_map(|(name, value)| Some((name.clone(), value.as_f64()?))).collect())
    }

    /// Returns the metric of this name, if there is one.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).copied()
    }

    /// Returns every metric in the order of the names. [`Trainer::log`](crate::Trainer::log) accepts the result.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}
