use std::ffi::OsString;
use std::fs::File;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use fthost_broker::{Broker, Device, DeviceChoice, Options, Slurm};
use fthost_config::{Document, MAX_CONFIG};
use fthost_protocol::{Bytes, Engine, Error, Grants, Report, Result, Task};

use crate::display::Display;
use crate::interrupt::Interrupts;

const MAX_THREADS: usize = 1024;
const MAX_DEVICES: usize = 256;

/// The flags of every command.
#[derive(Args)]
#[command(next_help_heading = "Shared options")]
pub struct Flags {
    /// The budget of all workers together on each device, such as 512MiB [default: what is free]
    #[arg(long, global = true, value_name = "SIZE")]
    pub memory: Option<Bytes>,
    /// Where to train: auto, cpu, cuda or cuda:N, or a comma list to train on several together
    #[arg(long, global = true, default_value = "auto", value_delimiter = ',')]
    pub device: Vec<DeviceChoice>,
    /// Threads for each worker [default: a run's workers share the processors out]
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
    /// What starts the workers
    #[arg(long, global = true, value_enum, default_value = "local")]
    launcher: Launcher,
    #[command(flatten)]
    slurm: SlurmFlags,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "With --launcher slurm")]
struct SlurmFlags {
    /// The partition of the jobs that are asked for
    #[arg(long, global = true, value_name = "NAME")]
    partition: Option<String>,
    /// Their account
    #[arg(long, global = true, value_name = "NAME")]
    account: Option<String>,
    /// The time limit of each, as Slurm writes it
    #[arg(long, global = true, value_name = "TIME")]
    time: Option<String>,
    /// Any other option for them, such as --slurm-option=--qos=long
    #[arg(long, global = true, value_name = "OPTION", allow_hyphen_values = true)]
    slurm_option: Vec<String>,
    /// Where the nodes have fthost [default: where this one is]
    #[arg(long, global = true, value_name = "PATH")]
    node_binary: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Launcher {
    /// This machine
    Local,
    /// srun, in this allocation or in jobs of their own
    Slurm,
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
            ("launcher", self.launcher != Launcher::Local),
        ];
        if self.launcher == Launcher::Local && self.slurm != SlurmFlags::default() {
            let flags = "--partition, --account, --time, --slurm-option and --node-binary";
            return Err(Error::invalid("usage", format!("{flags} need --launcher slurm")));
        } else if self.device.len() > MAX_DEVICES {
            return Err(Error::invalid("usage", format!("--device lists more than the limit of {MAX_DEVICES}")));
        }
        let stray = given.into_iter().find(|(name, is_given)| *is_given && !honoured.contains(name));
        stray.map_or(Ok(()), |(name, _)| {
            Err(Error::invalid("usage", format!("--{name} means nothing to this command; leave it out")))
        })
    }

    fn engine(&self) -> Engine {
        if matches!(self.engine, EngineName::Candle) { Engine::Candle } else { Engine::Native }
    }

    pub async fn broker(&self, grants: Grants, observer: Arc<Display>, task: Task) -> Result<Broker> {
        let say = &|line: &str| observer.say(line);
        let (devices, slurm) = match self.launcher {
            Launcher::Local => (self.devices(task, say).await?, None),
            Launcher::Slurm => (self.cluster_devices(say)?, Some(self.slurm(say)?)),
        };
        self.broker_on(devices, slurm, grants, observer)
    }

    fn broker_on(
        &self,
        devices: Vec<Device>,
        slurm: Option<Slurm>,
        grants: Grants,
        observer: Arc<Display>,
    ) -> Result<Broker> {
        Broker::new(Options {
            devices,
            usual_devices: self.device.len(),
            slurm,
            memory: self.memory,
            host_memory: None,
            grants,
            hub_models: None,
            engine: self.engine(),
            threads: self.threads,
            observer,
        })
    }

    /// Has a worker on this machine's CPU show data, or export.
    pub async fn perform(&self, task: Task, config: String) -> Result<Report> {
        let (mut config, broker) = (
            Document::parse(&config)?,
            self.broker_on(vec![Device::Cpu], None, Grants::Everything, Display::new(false))?,
        );
        config.set("device=null")?;
        let ended = Interrupts::new(self.timeout)?.guard(broker.perform(task, config.to_string())).await;
        broker.close().await;
        ended?
    }

    fn slurm(&self, say: &dyn Fn(&str)) -> Result<Slurm> {
        let SlurmFlags { partition, account, time, slurm_option, node_binary } = &self.slurm;
        let named = [("partition", partition), ("account", account), ("time", time)].into_iter();
        let named = named.filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)));
        let options: Vec<_> = named.chain(slurm_option.iter().cloned()).collect();
        if let Some(word) = options.iter().find(|option| !option.starts_with('-')) {
            return Err(Error::invalid(
                "usage",
                format!("--slurm-option: found {word:?}; expected one like --qos=long"),
            ));
        } else if Slurm::is_in_allocation() && !options.is_empty() {
            say(&format!("notice: {} ignored: the workers start in this allocation", options.join(", ")));
        }
        Slurm::new(options, node_binary.clone())
    }

    fn cluster_devices(&self, say: &dyn Fn(&str)) -> Result<Vec<Device>> {
        let is_card = |choice: &DeviceChoice| match choice {
            DeviceChoice::Auto => self.engine() == Engine::Native && Slurm::allocation_has_cards(),
            choice => *choice != DeviceChoice::Cpu,
        };
        let cards = is_card(&self.device[0]);
        if self.device.iter().any(|choice| is_card(choice) != cards) {
            return Err(Error::invalid("usage", "--launcher slurm takes devices of one kind, such as cuda,cuda"));
        } else if self.engine() == Engine::Candle {
            return Err(Error::invalid("usage", "--engine candle has no plan to ask Slurm for"));
        } else if self.device.contains(&DeviceChoice::Auto) {
            say(if cards { "device: cuda" } else { "device: cpu; `--device cuda` asks Slurm for a card" });
        } else if self.device.iter().any(|choice| matches!(choice, DeviceChoice::Cuda(Some(_)))) {
            say("notice: Slurm chooses the cards, so only their count in --device matters");
        }
        Ok(vec![if cards { Device::AnyCard } else { Device::Cpu }; self.device.len()])
    }

    /// One for each of `--device`, and then any others that those grant. To plan needs no card, if `--memory`
    /// says how much to plan for.
    pub async fn devices(&self, task: Task, say: &dyn Fn(&str)) -> Result<Vec<Device>> {
        let (mut choices, mut devices, mut others) = (self.device.clone(), Vec::<Device>::new(), Vec::new());
        // Those with a number go first, so that no other takes their card.
        choices.sort_by_key(|choice| !matches!(choice, DeviceChoice::Cuda(Some(_))));
        // The CPU can be several devices, and a card only one.
        let is_among =
            |device: &Device, all: &[Device]| all.iter().any(|other| other.to_string() == device.to_string());
        for choice in choices {
            let choice = match (self.engine(), choice) {
                (Engine::Candle, DeviceChoice::Cuda(_)) => {
                    return Err(Error::invalid("usage", "--engine candle runs on the CPU only"));
                }
                (Engine::Candle, _) => DeviceChoice::Cpu,
                (Engine::Native, choice) => choice,
            };
            let quiet = |line: &str| (self.device.len() == 1).then_some(line).into_iter().for_each(say);
            let mut granted = self.granted(choice, task, &quiet).await?.into_iter();
            let open = granted.find(|device| !matches!(device, Device::Card(_)) || !is_among(device, &devices));
            let open = open.or((task == Task::Plan && self.memory.is_some()).then_some(Device::AnyCard));
            devices.push(open.ok_or_else(|| {
                Error::invalid("no-device", format!("--device: no card is left for another {choice}; each counts once"))
            })?);
            others.extend(granted);
        }
        for other in others {
            if !is_among(&other, &devices) {
                devices.push(other);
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
    /// A YAML or JSON file with LLaMA-Factory's keys, unless they are all given here
    pub config: PathBuf,
    /// Values that replace the file's; `--key value` will do too
    #[arg(value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
}

impl ConfigArguments {
    /// The text of the config, with the overrides applied.
    pub fn read(&self) -> Result<String> {
        let name = self.config.display().to_string();
        let mut document = Document::default();
        if name.contains('=') && !self.config.exists() {
            document.set(&name)?;
        } else {
            let file = File::open(&self.config).map_err(|cause| Error::io(&name, &cause))?;
            document =
                Document::parse(&fthost_files::read_text(file, &name, MAX_CONFIG)?).map_err(|error| error.at(&name))?;
        }
        self.overrides.iter().try_for_each(|assignment| document.set(assignment))?;
        Ok(document.to_string())
    }
}

/// Rewrites LLaMA-Factory's `--key value`, `--key=value` and bare `--key` as `key=value`, after the other words.
pub fn with_assignments(words: Vec<OsString>) -> Vec<OsString> {
    let takes_config = ["train", "plan", "data", "export", "chat", "submit"];
    if !words.iter().any(|word| takes_config.iter().any(|command| word == command))
        || words.iter().any(|word| word == "--")
    {
        return words;
    }
    let (mut words, mut others, mut assignments) = (words.into_iter().peekable(), Vec::new(), Vec::new());
    while let Some(word) = words.next() {
        let flag = word.to_str().and_then(|word| word.strip_prefix("--")).unwrap_or_default();
        let (name, value) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value.into())));
        let key = name.replace('-', "_");
        if key != "device" && (name.contains('_') || fthost_config::is_key(&key)) {
            let value = value.or_else(|| words.next_if(|next| !next.as_encoded_bytes().starts_with(b"--")));
            assignments.push([format!("{key}=").into(), value.unwrap_or("true".into())].into_iter().collect());
        } else {
            others.push(word);
        }
    }
    [others, assignments].concat()
}
