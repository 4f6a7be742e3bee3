//! The intervals at which a run logs, evaluates and saves.

use fthost_types::Result;

use crate::fields::Fields;

/// How often a run logs, evaluates or saves. A pair of keys such as `save_strategy` and `save_steps` sets it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interval {
    /// The strategy is `no`, or the number of steps is 0.
    Never,
    /// The interval is one epoch.
    Epoch,
    /// The interval is this number of optimizer steps.
    Steps(u64),
    /// The interval is this fraction of the run's total steps, rounded up. It is above 0 and below 1.
    Ratio(f64),
}

impl Interval {
    /// Reads a key such as `save_steps`, whose value is a number of steps, or a fraction of the run if it is below 1.
    pub(super) fn read(fields: &mut Fields, key: &str) -> Result<Option<Self>> {
        let expected = "a whole number of steps, or a share of them between 0 and 1";
        let is_valid = |number: f64| number >= 0.0 && (number < 1.0 || number.fract() == 0.0);
        let Some(number) = fields.number(key, expected, is_valid)? else { return Ok(None) };
        Ok(Some(match number {
            0.0 => Self::Never,
            ratio @ ..1.0 => Self::Ratio(ratio),
            steps => Self::Steps(steps as u64),
        }))
    }
}
