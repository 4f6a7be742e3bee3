use clap::Args;
use fthost_broker::{Card, Device, DeviceChoice, free_memory, inspect, visible_cards};
use fthost_protocol::{Finding, Inspection, Status};
use fthost_types::Result;
use serde_json::json;

use crate::display::{harmless, to_stdout};
use crate::flags::Flags;
use crate::interrupt::Interrupts;

#[derive(Args)]
pub struct Arguments {
    /// Only compile the CUDA kernels, for these architectures; no card is needed
    #[arg(long, value_name = "sm_80,...", value_delimiter = ',')]
    compile: Vec<String>,
}

/// Returns 1 if a check failed. What is only missing is no failure.
pub async fn execute(arguments: Arguments, flags: &Flags) -> Result<u8> {
    let mut report = Report { findings: Vec::new(), as_json: flags.json };
    let examine = async {
        match arguments.compile {
            none if none.is_empty() => report.examine(&flags.device).await,
            architectures => report.extend(inspect(&Device::Cpu, Inspection::Compilation(architectures)).await?),
        }
    };
    Interrupts::new(flags.timeout)?.guard(examine).await??;
    let ok = report.findings.iter().all(|finding| finding.status != Status::Failed);
    if flags.json {
        to_stdout(&json!({ "ok": ok, "findings": report.findings }).to_string())?;
    }
    Ok(u8::from(!ok))
}

struct Report {
    findings: Vec<Finding>,
    as_json: bool,
}

impl Report {
    /// Shows each finding as it comes, since the checks take some seconds.
    fn extend(&mut self, findings: impl IntoIterator<Item = Finding>) -> Result<()> {
        for finding in findings {
            let status = match finding.status {
                Status::Ok => "ok",
                Status::Missing => "missing",
                Status::Failed => "FAILED",
            };
            if !self.as_json {
                to_stdout(&harmless(&format!("{status:<8}{}: {}", finding.subject, finding.detail)))?;
            }
            self.findings.push(finding);
        }
        Ok(())
    }

    async fn examine(&mut self, choices: &[DeviceChoice]) -> Result<()> {
        self.extend([Finding::new("cpu", Status::Ok, processor()?)])?;
        if choices.iter().any(|choice| matches!(choice, DeviceChoice::Auto | DeviceChoice::Cpu)) {
            self.check_operations(&Device::Cpu).await?;
        }
        if choices.iter().all(|choice| *choice == DeviceChoice::Cpu) {
            return Ok(());
        }

        let libraries = inspect(&Device::Cpu, Inspection::Libraries).await?;
        let has_libraries = libraries.iter().all(|library| library.status == Status::Ok);
        self.extend(libraries)?;
        let mut cards = match visible_cards() {
            Ok(cards) => cards,
            Err(why) => return self.extend([Finding::new("cards", Status::Missing, why)]),
        };
        for choice in choices {
            if let DeviceChoice::Cuda(Some(number)) = choice
                && cards.iter().all(|card| card.number != *number)
            {
                self.extend([Finding::new("cards", Status::Missing, format!("there is no cuda:{number}"))])?;
            }
        }
        let asked = |number| [DeviceChoice::Auto, DeviceChoice::Cuda(None), DeviceChoice::Cuda(Some(number))];
        cards.retain(|card| asked(card.number).iter().any(|choice| choices.contains(choice)));
        if cards.len() > 1 {
            self.extend(inspect(&Device::Cpu, Inspection::Nccl).await?)?;
        }
        for card in cards {
            self.extend([describe(&card)])?;
            if has_libraries && card.objection().is_none() {
                self.check_operations(&Device::Card(card)).await?;
            }
        }
        Ok(())
    }

    async fn check_operations(&mut self, device: &Device) -> Result<()> {
        let found = inspect(device, Inspection::Operations(device.kind())).await;
        let found = found.unwrap_or_else(|error| vec![Finding::new("operations", Status::Failed, error.message)]);
        self.extend(
            found.into_iter().map(|finding| Finding { subject: format!("{device} {}", finding.subject), ..finding }),
        )
    }
}

fn processor() -> Result<String> {
    let listing = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = listing.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    Ok(format!("{}, {threads} threads, {} free", name.map_or(std::env::consts::ARCH, |(_, name)| name), free_memory()?))
}

fn describe(card: &Card) -> Finding {
    let [major, minor] = card.capability;
    let driver = card.driver_version();
    let (status, detail) = match (card.objection(), card.memory()) {
        (Some(objection), _) => (Status::Missing, objection),
        (None, Err(error)) => (Status::Missing, error.message),
        (None, Ok([free, total])) => (
            Status::Ok,
            format!("{}, compute capability {major}.{minor}, driver {driver}, {free} of {total} free", card.name),
        ),
    };
    Finding::new(format!("cuda:{}", card.number), status, detail)
}
