//! The leader of a run decides and saves. It orders the others to take their share of each step and evaluation.

use fthost_backend::Device;
use fthost_data::Datasets;
use fthost_types::{AdamWConfig, Result};
use serde::{Deserialize, Serialize};

use crate::TrainState;
use crate::feed::DataLoader;
use crate::run::Run;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Order {
    /// Take the leader's adapter and optimizer, which it has read from a checkpoint.
    Adopt,
    /// After so many steps and rows.
    Step {
        steps: u64,
        rows: u64,
        update: AdamWConfig,
    },
    Evaluate {
        step: u64,
        epoch: f64,
    },
    Finish,
}

impl Run<'_> {
    pub fn order(&self, order: Order) -> Result<()> {
        self.team.broadcast(Some(order)).map(drop)
    }

    pub fn follow(&self, device: &mut Device, mut learner: TrainState, data: &Datasets) -> Result<()> {
        let mut feed = DataLoader::new(self, data);
        loop {
            match self.team.broadcast(None)? {
                Some(Order::Adopt) => self.team.copy_leader(device, &mut learner)?,
                Some(Order::Step { steps, rows, update }) => {
                    _ = feed.step(device, &mut learner, [steps, rows], update)?
                }
                Some(Order::Evaluate { step, epoch }) => _ = feed.evaluate(device, &learner, step, epoch)?,
                Some(Order::Finish) | None => return Ok(()),
            }
        }
    }
}
