//! DPO: teaches the model to prefer the chosen reply of each pair. The first argument is the seed.

use fthost_guest::{Adamw, Config, Example, Options, Policy, Result, Row, Split, Trainer, losses};

const EPOCHS: usize = 2;
const PAIRS_PER_STEP: usize = 4;
const LEARNING_RATE: f64 = 5e-4;
const BETA: f64 = 0.1;

fn main() -> Result {
    let seed = std::env::args().nth(1).map_or(1, |seed| seed.parse().expect("the seed is a whole number"));
    let trainer = Trainer::open(&Config::from_file("train.yaml")?.seed(seed))?;
    let pairs =
        |split| trainer.examples(split, ..).map(|rows| rows.into_iter().filter_map(Row::pair).collect::<Vec<_>>());
    let mut train = pairs(Split::Train)?;
    let held_out = pairs(Split::Eval)?;
    let mut random = fastrand::Rng::with_seed(seed.into());

    println!("before: held-out accuracy {:.3}", accuracy(&trainer, &held_out)?);
    for _ in 0..EPOCHS {
        random.shuffle(&mut train);
        for pairs in train.chunks(PAIRS_PER_STEP) {
            let report = trainer.dpo(pairs, &Options::new().pref_beta(BETA))?;
            trainer.optim_step(Adamw::new(LEARNING_RATE))?;
            trainer.log(report.metrics.iter().chain([("loss", report.loss)]))?;
        }
    }
    println!("after: held-out accuracy {:.3}", accuracy(&trainer, &held_out)?);
    trainer.save("saves/dpo")
}

/// Returns the fraction of pairs in which the model finds the chosen reply likelier than the rejected one.
fn accuracy(trainer: &Trainer, pairs: &[[Example; 2]]) -> Result<f64> {
    let margins = losses::margins(trainer, pairs, Policy::Current)?;
    Ok(margins.iter().filter(|margin| **margin > 0.0).count() as f64 / margins.len() as f64)
}
