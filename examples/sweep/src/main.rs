//! Successive halving: all trials train side by side, the worse half stops, and the others go on for twice as long.

use fthost_guest::{Config, Error, Result, Run, budget};

const LEARNING_RATES: [f64; 4] = [1e-5, 1e-4, 1e-3, 1e-2];

fn main() -> Result {
    let config = Config::from_file("train.yaml")?;
    let mut rates = LEARNING_RATES.to_vec();
    let mut step = 2;
    while !rates.is_empty() {
        // Each trial resumes from its own checkpoint, and pauses with an evaluation.
        let trial =
            |rate: &f64| config.clone().learning_rate(*rate).output_dir(format!("saves/lr-{rate}")).stop_at_step(step);
        let mut ranked: Vec<_> = eval_losses(rates.iter().map(trial))?.into_iter().zip(rates).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (loss, rate) in &ranked {
            println!("step {step}: learning_rate {rate:e} has eval_loss {loss:.4}");
        }
        rates = ranked[..ranked.len() / 2].iter().map(|(_, rate)| *rate).collect();
        step *= 2;
    }
    println!("at most {} MiB were held at once", budget().peak_bytes >> 20);
    Ok(())
}

/// Returns each trial's evaluation loss. It runs as many trials at once as the budget has room for.
fn eval_losses(trials: impl Iterator<Item = Config>) -> Result<Vec<f64>> {
    let mut runs = Vec::new();
    let mut losses = Vec::new();
    for config in trials {
        let run = loop {
            match Run::start(&config) {
                Err(Error::OverBudget(_)) if !runs.is_empty() => losses.push(eval_loss(runs.remove(0))?),
                started => break started?,
            }
        };
        runs.push(run);
    }
    losses.into_iter().map(Ok).chain(runs.into_iter().map(eval_loss)).collect()
}

/// Waits for a trial's evaluation loss. A trial that diverges gets an infinite loss, so that the sweep goes on.
fn eval_loss(run: Run) -> Result<f64> {
    match run.wait() {
        Err(error) if error.reason() == "diverged" => Ok(f64::INFINITY),
        ended => Ok(ended?.eval_loss.unwrap_or(f64::INFINITY)),
    }
}
