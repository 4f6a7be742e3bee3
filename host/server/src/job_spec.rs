//! Builds the spec that a job's process receives, from the tenant's request and the server's options.

use std::num::NonZeroUsize;

use fthost_types::{Bytes, Result};

use crate::api::JobRequest;
use crate::app::App;
use crate::ids::TenantId;
use crate::job_protocol::JobSpec;
use crate::layout::JobFolders;
use crate::scheduler_policy::ResourceRequest;
use crate::{grants, limits};

/// Builds the part of a job's spec that is the same for every attempt, and creates the folders that it grants.
///
/// The runner then fills in the assigned devices, the disk limits, and whether the job resumes.
pub fn build(
    app: &App,
    tenant: TenantId,
    request: &JobRequest,
    resources: &ResourceRequest,
    folders: &JobFolders,
) -> Result<JobSpec> {
    let options = &app.options;
    let process_memory = limits::process_memory(request);
    Ok(JobSpec {
        kind: request.kind,
        arguments: request.arguments.clone(),
        plan_only: false,
        resumes: false,
        json: request.json,
        grants: grants::for_job(app, tenant, request, folders)?,
        hub_models: options.hub_models.clone(),
        devices: resources.devices.clone(),
        threads: request.threads.and_then(NonZeroUsize::new).or(options.threads),
        memory: resources.memory,
        gpu_workers_memory: resources.host_memory - process_memory,
        process_memory,
        guest_memory: Bytes(request.guest_memory_bytes.unwrap_or(0)),
        compile_seconds: options.compile_seconds,
        log_limit: options.log_limit,
        disk_limit: Bytes::MAX,
        file_limit: Bytes::MAX,
        results: folders.results.clone(),
        cache: app.layout.cache(),
    })
}
