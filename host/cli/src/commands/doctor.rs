//! `fthost doctor`: reports the CPU, the CUDA libraries and the GPUs, and checks every operation on each device.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use clap::Args;
use fthost_broker::{Device, DeviceChoice, Gpu, GpuMemory, free_memory, inspect, visible_gpus};
use fthost_protocol::{Finding, Inspection, Status};
use fthost_types::Result;
use serde_json::json;

use crate::display::{escape_control, to_stdout};
use crate::flags::Flags;
use crate::interrupt::Interrupts;

#[derive(Args)]
pub struct Arguments {
    /// Only compile the CUDA kernels, for these architectures; no GPU is needed
    #[arg(long, value_name = "sm_80,...", value_delimiter = ',')]
    compile: Vec<String>,
}

/// Returns the exit code, which is 1 if a check failed. A missing GPU or library is no failure.
pub async fn execute(arguments: Arguments, flags: &Flags) -> Result<u8> {
    let mut report = Report { findings: Vec::new(), as_json: flags.json };
    let checks = async {
        if arguments.compile.is_empty() {
            report.check_devices(&flags.device).await
        } else {
            report.extend(inspect(&Device::Cpu, Inspection::Compilation(arguments.compile)).await?)
        }
    };
    Interrupts::new(flags.timeout)?.guard(checks).await??;
    let ok = report.findings.iter().all(|finding| finding.status != Status::Failed);
    if flags.json {
        to_stdout(&json!({ "ok": ok, "findings": report.findings }).to_string())?;
    }
    Ok(u8::from(!ok))
}

/// The findings so far.
struct Report {
    findings: Vec<Finding>,
    as_json: bool,
}

impl Report {
    /// Adds findings. As text they are printed at once, since the checks take some seconds.
    fn extend(&mut self, findings: impl IntoIterator<Item = Finding>) -> Result<()> {
        for finding in findings {
            let status = match finding.status {
                Status::Ok => "ok",
                Status::Missing => "missing",
                Status::Failed => "FAILED",
            };
            if !self.as_json {
                to_stdout(&escape_control(&format!("{status:<8}{}: {}", finding.subject, finding.detail)))?;
            }
            self.findings.push(finding);
        }
        Ok(())
    }

    async fn check_devices(&mut self, choices: &[DeviceChoice]) -> Result<()> {
        self.extend([Finding::new("cpu", Status::Ok, describe_cpu()?)])?;
        if choices.iter().any(|choice| matches!(choice, DeviceChoice::Auto | DeviceChoice::Cpu)) {
            self.check_operations(&Device::Cpu).await?;
        }
        if choices.iter().all(|choice| *choice == DeviceChoice::Cpu) {
            return Ok(());
        }

        let mut gpus = match visible_gpus() {
            Ok(gpus) => gpus,
            Err(why) => {
                self.check_libraries(None).await?;
                return self.extend([Finding::new("cards", Status::Missing, why)]);
            }
        };
        for choice in choices {
            if let DeviceChoice::Cuda(Some(number)) = choice
                && gpus.iter().all(|gpu| gpu.number != *number)
            {
                self.extend([Finding::new("cards", Status::Missing, format!("there is no cuda:{number}"))])?;
            }
        }
        gpus.retain(|gpu| {
            let selectors = [DeviceChoice::Auto, DeviceChoice::Cuda(None), DeviceChoice::Cuda(Some(gpu.number))];
            selectors.iter().any(|selector| choices.contains(selector))
        });
        // Which copy of a library is used depends on the GPU's compute capability.
        let mut has_libraries = BTreeMap::new();
        for gpu in gpus.iter().filter(|gpu| gpu.unsupported_reason().is_none()) {
            if let Entry::Vacant(entry) = has_libraries.entry(gpu.capability) {
                entry.insert(self.check_libraries(Some(gpu.capability)).await?);
            }
        }
        if has_libraries.is_empty() {
            self.check_libraries(None).await?;
        }
        if gpus.len() > 1 {
            self.extend(inspect(&Device::Cpu, Inspection::Nccl).await?)?;
        }
        for gpu in gpus {
            self.extend([describe_gpu(&gpu)])?;
            if gpu.unsupported_reason().is_some() {
                continue;
            }
            if has_libraries.get(&gpu.capability) == Some(&true) {
                self.check_operations(&Device::Gpu(gpu)).await?;
            } else {
                let subject = format!("cuda:{} operations", gpu.number);
                self.extend([Finding::new(subject, Status::Missing, "not checked, since a library is missing")])?;
            }
        }
        Ok(())
    }

    /// Reports the libraries for a compute capability, but for those already shown. Returns whether all were found.
    async fn check_libraries(&mut self, capability: Option<[i32; 2]>) -> Result<bool> {
        let mut libraries = inspect(&Device::Cpu, Inspection::Libraries(capability)).await?;
        let has_all = libraries.iter().all(|library| library.status == Status::Ok);
        libraries.retain(|library| {
            !self.findings.iter().any(|shown| shown.subject == library.subject && shown.detail == library.detail)
        });
        self.extend(libraries)?;
        Ok(has_all)
    }

    /// Has a worker compare every operation on `device` with its definition.
    async fn check_operations(&mut self, device: &Device) -> Result<()> {
        let found = inspect(device, Inspection::Operations(device.kind())).await;
        let found = found.unwrap_or_else(|error| vec![Finding::new("operations", Status::Failed, error.message)]);
        self.extend(
            found.into_iter().map(|finding| Finding { subject: format!("{device} {}", finding.subject), ..finding }),
        )
    }
}

fn describe_cpu() -> Result<String> {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model_line = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let name = model_line.map_or(std::env::consts::ARCH, |(_, name)| name);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    Ok(format!("{name}, {threads} threads, {} free", free_memory()?))
}

fn describe_gpu(gpu: &Gpu) -> Finding {
    let [major, minor] = gpu.capability;
    let driver = gpu.driver_version();
    let (status, detail) = match (gpu.unsupported_reason(), gpu.memory()) {
        (Some(unsupported_reason), _) => (Status::Missing, unsupported_reason),
        (None, Err(error)) => (Status::Missing, error.message),
        (None, Ok(GpuMemory { free, total })) => {
            let whose = if gpu.shares_host_memory { ", which it shares with the host" } else { "" };
            let memory = format!("{free} of {total} free{whose}");
            (Status::Ok, format!("{}, compute capability {major}.{minor}, driver {driver}, {memory}", gpu.name))
        }
    };
    Finding::new(format!("cuda:{}", gpu.number), status, detail)
}
