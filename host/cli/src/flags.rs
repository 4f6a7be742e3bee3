use std::fs::File;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use fthost_broker::{Broker, Device, DeviceChoice, Options};
use fthost_config::{Document, MAX_CONFIG};
use fthost_protocol::{Bytes, Engine, Error, Grants, Result, Task};

use crate::display::Display;

const MAX_THREADS: usize = 1024;

/// The flags of every command.
#[derive(Args)]
#[command(next_help_heading = "Shared options")]
pub struct Flags {
    /// The budget of all workers together on each device, such as 512MiB [default: what is free]
    #[arg(long, global = true, value_name = "SIZE")]
    pub memory: Option<Bytes>,
    /// Where to train: auto, cpu, cuda or cuda:N, or a comma list for configs to choose from
    #[arg(long, global = true, default_value = "auto", value_delimiter = ',')]
    pub device: Vec<DeviceChoice>,
    /// Threads for each run [default: one for each processor]
    #[arg(long, global = true, value_name = "COUNT", value_parser = threads)]
    pub threads: Option<NonZeroUsize>,
    /// What does the arithmetic
    #[arg(long, global = true, value_enum, default_value = "native")]
    engine: EngineName,
    /// Cancel everything after this long
    #[arg(long, global = true, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,
    /// Print the result or the error as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum EngineName {
    /// fthost's own kernels
    Native,
    /// candle-core, for a second opinion: slow, and outside the plan
    Candle,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a number of seconds above 0")
}

fn threads(text: &str) -> Result<NonZeroUsize, String> {
    let count = text.parse().ok().filter(|count: &NonZeroUsize| count.get() <= MAX_THREADS);
    count.ok_or_else(|| format!("expected a number from 1 to {MAX_THREADS}"))
}

impl Flags {
    /// Refuses any shared flag but `--json` that a command would not honour.
    pub fn check_only(&self, honoured: &[&str]) -> Result<()> {
        let given = [
            ("memory", self.memory.is_some()),
            ("device", self.device != [DeviceChoice::Auto]),
            ("threads", self.threads.is_some()),
            ("engine", self.engine() != Engine::Native),
            ("timeout", self.timeout.is_some()),
        ];
        let stray = given.into_iter().find(|(name, is_given)| *is_given && !honoured.contains(name));
        stray.map_or(Ok(()), |(name, _)| {
            Err(Error::invalid("usage", format!("--{name} means nothing to this command; leave it out")))
        })
    }

    fn engine(&self) -> Engine {
        if matches!(self.engine, EngineName::Candle) { Engine::Candle } else { Engine::Native }
    }

    pub async fn broker(&self, grants: Grants, observer: Arc<Display>, task: Task) -> Result<Broker> {
        let devices = self.devices(task, &|line| observer.say(line)).await?;
        if self.device.len() > 1 {
            observer
                .say("notice: each run uses one of the devices: the first, unless its config's `device` names another");
        }
        let (memory, engine, threads) = (self.memory, self.engine(), self.threads);
        Broker::new(Options { devices, memory, host_memory: None, grants, hub_models: None, engine, threads, observer })
    }

    /// To plan needs no card, if `--memory` says how much to plan for.
    pub async fn devices(&self, task: Task, say: &dyn Fn(&str)) -> Result<Vec<Device>> {
        let (engine, mut devices) = (self.engine(), Vec::new());
        for choice in &self.device {
            let choice = match (engine, *choice) {
                (Engine::Candle, DeviceChoice::Cuda(_)) => {
                    return Err(Error::invalid("usage", "--engine candle runs on the CPU only"));
                }
                (Engine::Candle, _) => DeviceChoice::Cpu,
                (Engine::Native, choice) => choice,
            };
            for device in self.granted(choice, task, say).await? {
                // The CPU can be several devices, and a card only one.
                if matches!(device, Device::Cpu)
                    || devices.iter().all(|other: &Device| other.to_string() != device.to_string())
                {
                    devices.push(device);
                }
            }
        }
        Ok(devices)
    }

    async fn granted(&self, choice: DeviceChoice, task: Task, say: &dyn Fn(&str)) -> Result<Vec<Device>> {
        match (Device::choose(choice).await, self.memory) {
            (Ok((devices, explanation)), _) => {
                explanation.iter().for_each(|line| say(line));
                Ok(devices)
            }
            (Err(_), Some(_)) if task == Task::Plan => Ok(vec![Device::AnyCard]),
            (Err(error), None) if task == Task::Plan => {
                Err(Error { message: format!("{error}. To plan without a card, give its --memory"), ..error })
            }
            (Err(error), _) => Err(error),
        }
    }
}

#[derive(Args)]
pub struct ConfigArguments {
    /// A YAML or JSON file with LLaMA-Factory's keys
    pub config: PathBuf,
    /// Values that replace the file's
    #[arg(value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
}

impl ConfigArguments {
    /// The text of the config, with the overrides applied.
    pub fn read(&self) -> Result<String> {
        let name = self.config.display().to_string();
        let file = File::open(&self.config).map_err(|cause| Error::io(&name, &cause))?;
        let text = fthost_files::read_text(file, &name, MAX_CONFIG)?;
        let mut document = Document::parse(&text).map_err(|error| error.at(&name))?;
        self.overrides.iter().try_for_each(|assignment| document.set(assignment))?;
        Ok(document.to_string())
    }
}
