//! Measures a job's unlinked files, such as its tokenized rows. No folder shows them, and on a tmpfs they take memory.

use std::fs;
use std::os::unix::fs::MetadataExt;

use fthost_files::{ProcessMemory, is_on_tmpfs};
use fthost_server::disk;
use fthost_server::job_protocol::JobSpec;
use fthost_types::{Bytes, Error, ErrorCode, Reason, Result};

/// The size of the unlinked files that some processes have open.
#[derive(Default)]
pub struct UnlinkedFiles {
    /// The bytes that the files count against the disk quota.
    pub total: Bytes,
    /// The bytes of the host's memory that the files on a tmpfs take.
    pub in_memory: Bytes,
}

impl UnlinkedFiles {
    pub fn measure(pids: &[u32]) -> Self {
        let mut usage = Self::default();
        // Errors are skipped, since a process may exit or close a file at any point.
        let descriptors = pids.iter().filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok());
        for path in descriptors.flatten().flatten().map(|entry| entry.path()) {
            let Some(file) = fs::metadata(&path).ok().filter(|file| file.is_file() && file.nlink() == 0) else {
                continue;
            };
            usage.total += disk::billed_file_size(&file);
            if is_on_tmpfs(&path) {
                usage.in_memory += Bytes(file.blocks().saturating_mul(512));
            }
        }
        usage
    }
}

/// Fails if files on a tmpfs take the job past all that it has reserved of the host's memory.
///
/// A plan counts what is offloaded. It cannot count tokenized rows, whose size depends on the dataset.
pub fn check_memory(spec: &JobSpec, pids: &[u32], in_memory: Bytes) -> Result<()> {
    if in_memory == Bytes::ZERO {
        return Ok(());
    }
    let cpus = spec.devices.iter().filter(|name| name.starts_with("cpu")).count() as u64;
    let reserved = spec.process_memory + spec.gpu_workers_memory + Bytes(spec.memory.0.saturating_mul(cpus));
    let allocated: Bytes = pids.iter().filter_map(|pid| ProcessMemory::of(*pid)).map(|memory| memory.allocated).sum();
    if allocated + in_memory <= reserved {
        return Ok(());
    }
    let flag = if cpus > 0 { "--memory" } else { "--host-memory" };
    let message = format!(
        "the job was stopped: the server keeps temporary files in memory, and {in_memory} of them took the job past \
         the {reserved} that it reserved; submit it with a higher {flag}, or with less data"
    );
    Err(Error::new(ErrorCode::OverBudget, Reason::TmpfsMemory, message))
}
