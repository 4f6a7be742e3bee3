//! The calls for research, from a real guest: top-k, soft targets, the host's losses, snapshots, rewards and text.
//!
//! Each is held to `log-probs` and `forward-backward`, which the tests in `trainers.rs` hold to transformers.

mod logged_text;
mod losses;
mod predictions;
mod refusals;
mod reset_and_load;
mod rewards;
mod snapshots;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::guest::Guest;
use crate::train::floats;
use crate::trainers::{adapter_config, list, numbers};
use crate::workdir::Workdir;

fn open<'a>(work: &'a Workdir, devices: &str, keys: Value) -> Guest<'a> {
    let mut guest = Guest::start(work, &format!("--device {devices}"));
    assert_eq!(guest.ask(json!(["open", adapter_config(keys), "t"])), true);
    guest
}

/// Runs `check` on one worker, on two, and on an emulated GPU.
fn on_every_setup(family: &str, check: impl Fn(&Workdir, &mut Guest)) {
    for devices in ["cpu", "cpu,cpu", "cuda"] {
        println!("{family} on {devices}");
        let work = if devices == "cuda" { Workdir::of(family).with_gpus("8.0:2048") } else { Workdir::of(family) };
        check(&work, &mut open(&work, devices, json!({})));
    }
}

/// Returns the pending gradient, and puts the trainer back as it was opened. After one step, Adam's first moment is a
/// tenth of the clipped gradient.
fn take_gradient(work: &Workdir, guest: &mut Guest) -> Vec<f64> {
    let norm = guest.call(json!(["optim_step", 0])).as_f64().unwrap();
    guest.call(json!(["save", "saves/gradient"]));
    guest.call(json!(["load", "adapter"]));
    let file = work.read("saves/gradient/optimizer.safetensors");
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let mut names = tensors.names();
    names.retain(|name| name.ends_with(".exp_avg"));
    names.sort();
    names.iter().flat_map(|name| floats(&tensors, name)).map(|moment| 10.0 * norm.max(1.0) * moment).collect()
}

/// Checks that ‖found − expected‖ is at most `limit` times ‖expected‖, which may not be zero.
#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], limit: f64, label: &str) {
    assert_eq!(found.len(), expected.len(), "{label}");
    let squared_error: f64 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    let error = (squared_error / expected.iter().map(|value| value * value).sum::<f64>()).sqrt();
    assert!(error <= limit, "{label} is off by {error}");
}

/// Joins the numbers of a list of lists.
fn flattened(lists: &Value) -> Vec<f64> {
    list(lists).iter().flat_map(numbers).collect()
}

/// Checks that the worker of a trainer on one CPU has stayed within its plan.
#[track_caller]
fn assert_within_plan(guest: &mut Guest) {
    let planned = guest.call(json!(["info"]))["planned_bytes"].as_u64().unwrap();
    let peak = crate::processes::memory(guest.worker(), "VmHWM:").unwrap();
    assert!(peak <= planned, "{peak} of {planned}");
}
