//! Calls `run_exp` in a loop. Each call gives back all the memory that it took.

use fthost_guest::{Config, Result, budget, run_exp};

fn main() -> Result {
    let path = std::env::args().nth(1).unwrap_or_else(|| "train.yaml".to_owned());
    let config = Config::from_file(path)?;
    for call in 1..=5 {
        let report = run_exp(&config)?;
        let loss = report.train_loss.unwrap_or(f64::NAN);
        let peak = report.peak_bytes >> 20;
        let planned = report.planned_bytes >> 20;
        let held = budget().held_bytes;
        println!("call {call}: loss {loss:.4}, peak {peak} of {planned} MiB planned, {held} bytes held afterwards");
    }
    Ok(())
}
