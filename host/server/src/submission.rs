//! Receives a submitted job, and either puts it in the queue or refuses it at once.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use fthost_config::{MAX_CONFIG, Settings};
use fthost_files::{normalize_folder_name, read_text};
use fthost_types::{Bytes, Error, Reason, Result};
use tokio::runtime::Handle;

use crate::api::{Job, JobRequest, Kind, SAVES, State, bad_request};
use crate::app::{App, SlowTask};
use crate::job_protocol::{JobSpec, PROGRAM_FILE};
use crate::layout::JobFolders;
use crate::process::JobProcess;
use crate::scheduler_policy::ResourceRequest;
use crate::store::Tenant;
use crate::transfer::Transfer;
use crate::{archive, disk, dispatcher, grants, job_spec, limits};

/// The first bytes of every Wasm file.
const WASM_MAGIC: [u8; 4] = *b"\0asm";

/// A job whose parts are still arriving. They go to a staging folder, so nothing remains unless the job is accepted.
pub struct PendingJob<'a> {
    app: &'a Arc<App>,
    tenant: &'a Tenant,
    request: JobRequest,
    resources: ResourceRequest,
    transfer: Transfer,
    /// The job's folders inside the staging folder.
    folders: JobFolders,
    dirs_received: usize,
}

impl<'a> PendingJob<'a> {
    /// Validates `request`, and creates the job's folders in a staging folder.
    pub fn begin(
        app: &'a Arc<App>,
        tenant: &'a Tenant,
        mut transfer: Transfer,
        mut request: JobRequest,
    ) -> Result<Self> {
        check_limits(app, tenant, &request)?;
        check_queue_cap(app, tenant)?;
        for name in request.dirs.iter_mut().chain(&mut request.writes) {
            *name = normalize_folder_name(name);
        }
        if request.kind == Kind::Guest {
            request.guest_memory_bytes.get_or_insert(app.options.guest_memory.0);
        }
        let resources = resolve_resources(app, tenant, &request)?;

        let staging = transfer.create_staging_folder()?;
        let folders = JobFolders { private: staging.join("private"), results: staging.join("results") };
        for folder in folders.both() {
            fs::create_dir(folder).map_err(io_error)?;
        }
        Ok(Self { app, tenant, request, resources, transfer, folders, dirs_received: 0 })
    }

    /// Receives and validates the guest or the config, and works out which folders the job may write.
    pub fn add_program(&mut self, body: impl Read) -> Result<()> {
        let path = self.folders.private.join(PROGRAM_FILE);
        let name = format!("{:?}", self.request.name);
        let limit = if self.request.kind == Kind::Guest { limits::MAX_GUEST_SIZE } else { MAX_CONFIG };
        let charge_quota = &mut |bytes| self.transfer.charge_quota(bytes);
        let size = archive::receive_file(body.take(limit.0 + 1), &path, charge_quota)?;
        if size > limit.0 {
            return Err(Error::invalid(Reason::TooLarge, format!("{name}: is larger than the limit of {limit}")));
        }

        let mut file = File::open(&path).map_err(io_error)?;
        let mut writable = vec![SAVES.to_owned()];
        match self.request.kind {
            Kind::Config => {
                let settings = Settings::parse(&read_text(file, &name, limit)?)?;
                settings.check_runnable()?;
                writable.push(normalize_folder_name(&settings.output.dir.to_string_lossy()));
                if let Some(tensorboard) = &settings.output.tensorboard {
                    writable.push(normalize_folder_name(&tensorboard.to_string_lossy()));
                }
            }
            Kind::Guest => {
                let mut magic = [0; 4];
                if file.read_exact(&mut magic).is_err() || magic != WASM_MAGIC {
                    return Err(Error::invalid(Reason::BadGuest, format!("{name}: is not a Wasm file")));
                }
            }
        }
        writable.append(&mut self.request.writes);
        self.request.writes = outermost_writable_folders(&self.folders, writable)?;
        Ok(())
    }

    /// Unpacks the tar archive for the next entry of the request's `dirs`.
    pub fn add_dir(&mut self, body: impl Read) -> Result<()> {
        let Some(name) = self.request.dirs.get(self.dirs_received) else {
            return Err(bad_request("there are more dir parts than dirs"));
        };
        let folder = grants::upload_path(&self.folders, &self.request, self.dirs_received);
        fs::create_dir_all(&folder).map_err(io_error)?;
        self.dirs_received += 1;
        archive::unpack(body, &folder, &mut |bytes| self.transfer.charge_quota(bytes))
            .map_err(|error| error.at(format_args!("--dir {name}")))
    }

    /// Puts the job in the queue. Once this returns, the job is on the disk and survives a crash.
    ///
    /// The job is dropped if its client has disconnected, because that client would submit it a second time.
    pub fn accept(mut self, is_client_connected: impl Fn() -> bool) -> Result<Job> {
        let Self { app, tenant, .. } = self;
        if self.dirs_received < self.request.dirs.len() {
            return Err(bad_request("there are fewer dir parts than dirs"));
        }
        let spec = job_spec::build(app, tenant.id, &self.request, &self.resources, &self.folders)?;
        if self.request.kind == Kind::Config {
            self.check_config_fits(spec, &is_client_connected)?;
        }
        if !is_client_connected() {
            return Err(bad_request("the client has gone"));
        }
        let disk_usage = disk::billed_usage(self.folders.both());
        self.transfer.charge_quota(disk_usage - self.transfer.charged)?;

        // Under the scheduler's lock, no other submission can fill the queue between the check and the insert.
        let scheduler = app.scheduler();
        check_queue_cap(app, tenant)?;
        let move_files = |id| move_into_place(&self.folders, &app.layout.job(tenant.id, id)).map_err(io_error);
        let id = app.store.add_job(tenant.id, &self.request, &self.resources, disk_usage, move_files)?;
        tracing::info!(job = id.0, tenant = tenant.id.0, name = self.request.name, "accepted");
        // Dropping a transfer takes the scheduler's lock, so that lock must be released first.
        drop(scheduler);
        drop(self.transfer);

        // Scheduling now lets the response say whether the job has started, or why not. The dispatcher logs any
        // failure.
        let _ = dispatcher::schedule(app);
        app.wake_dispatcher.notify_one();
        let scheduler = app.scheduler();
        Ok(scheduler.with_live_status(tenant.id, app.store.job(tenant.id, id)?))
    }

    /// Plans the config now, so that one that is invalid or exceeds its budget does not wait in the queue only to fail.
    fn check_config_fits(&self, spec: JobSpec, is_client_connected: impl Fn() -> bool) -> Result<()> {
        // The planning process gets a folder of its own, so that its logs and its exit file do not become the job's.
        let scratch = self.folders.private.with_file_name("plan");
        fs::create_dir(&scratch).map_err(io_error)?;
        fs::hard_link(self.folders.private.join(PROGRAM_FILE), scratch.join(PROGRAM_FILE)).map_err(io_error)?;
        self.app.one_at_a_time(self.tenant.id, SlowTask::PlanConfig, || {
            // The client may have given up while the tenant's earlier configs were planned.
            if !is_client_connected() {
                return Ok(());
            }
            Handle::current().block_on(run_planner(&scratch, JobSpec { plan_only: true, ..spec }))
        })
    }
}

fn io_error(cause: io::Error) -> Error {
    Error::io("the job's folder", &cause)
}

/// Refuses a request that contradicts itself, or that exceeds a limit of the server or the tenant's time cap.
fn check_limits(app: &App, tenant: &Tenant, request: &JobRequest) -> Result<()> {
    let JobRequest { name, kind, dirs, writes, guest_memory_bytes, workers, threads, timeout_seconds, .. } = request;
    let refuse = |message: &str| Err(bad_request(message));

    if name.chars().count() > limits::MAX_NAME_CHARS {
        return refuse(&format!("the name is longer than the limit of {} characters", limits::MAX_NAME_CHARS));
    }
    if dirs.len().max(writes.len()) > limits::MAX_JOB_FOLDERS {
        return refuse(&format!("a job takes at most {} of --dir and of --write", limits::MAX_JOB_FOLDERS));
    }
    if dirs.iter().chain(writes).any(|folder| folder.is_empty() || folder.contains('\0')) {
        return refuse("a folder's name is empty, or holds a NUL");
    }
    let has_guest_options = !request.arguments.is_empty() || guest_memory_bytes.is_some() || workers.is_some();
    if *kind == Kind::Config && has_guest_options {
        return refuse("arguments, --guest-memory and --workers are for a guest, and not for a config");
    }
    if request.memory_bytes == Some(0) {
        return refuse("--memory: expected more than 0");
    }
    let max_guest_memory = app.options.guest_memory;
    if guest_memory_bytes.is_some_and(|asked| asked > max_guest_memory.0) {
        return refuse(&format!("--guest-memory: the server allows {max_guest_memory}"));
    }
    if workers.is_some_and(|asked| !(1..=limits::MAX_WORKERS).contains(&asked)) {
        return refuse(&format!("--workers: expected 1 to {}", limits::MAX_WORKERS));
    }
    let max_host_memory = Bytes(limits::MAX_WORKERS * limits::GPU_WORKER_MEMORY.0);
    if request.host_memory_bytes.is_some_and(|asked| asked > max_host_memory.0 || workers.is_some()) {
        return refuse(&format!("--host-memory: expected at most {max_host_memory}, and no --workers"));
    }
    let max_threads = app.options.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
    if threads.is_some_and(|asked| !(1..=max_threads).contains(&asked)) {
        return refuse(&format!("--threads: the server allows 1 to {max_threads}"));
    }
    let max_seconds = tenant.caps.hours * 3600.0;
    if timeout_seconds.is_some_and(|asked| asked <= 0.0 || asked > max_seconds) {
        return refuse(&format!("--timeout: your cap is {max_seconds} seconds"));
    }
    Ok(())
}

/// Refuses another job if the tenant's queue is full.
fn check_queue_cap(app: &App, tenant: &Tenant) -> Result<()> {
    let active_jobs = app.store.active_jobs()?;
    let queued = active_jobs.iter().filter(|job| job.tenant == tenant.id && job.state == State::Queued).count();
    if queued as u64 >= tenant.caps.queued {
        return Err(Error::invalid(
            Reason::QueueFull,
            format!("you have {queued} queued jobs, and your cap is {}", tenant.caps.queued),
        ));
    }
    Ok(())
}

/// Works out the job's devices and memory, with defaults for what the request leaves open. Refuses a job that could
/// never start.
fn resolve_resources(app: &App, tenant: &Tenant, request: &JobRequest) -> Result<ResourceRequest> {
    let server_has_gpu = app.machine.devices.iter().any(|pool| pool.name.starts_with("cuda"));
    let auto_device = if server_has_gpu { "cuda" } else { "cpu" };
    let mut devices = Vec::new();
    for selector in &request.devices {
        devices.push(if selector == "auto" { auto_device.to_owned() } else { selector.clone() });
    }
    if devices.is_empty() {
        devices.push(auto_device.to_owned());
    }

    let default_memory = app.machine.default_memory(&devices, &tenant.caps)?;
    let gpu_count = devices.iter().filter(|selector| selector.starts_with("cuda")).count() as u64;
    let resources = ResourceRequest {
        memory: request.memory_bytes.map_or(default_memory, Bytes),
        is_elastic: request.memory_bytes.is_none(),
        devices,
        host_memory: limits::process_memory(request) + gpu_workers_memory(request, gpu_count),
    };
    app.machine.check_feasible(&resources, &tenant.caps)?;
    Ok(resources)
}

/// Returns the host memory for all of the job's GPU workers together.
fn gpu_workers_memory(request: &JobRequest, gpu_count: u64) -> Bytes {
    if gpu_count == 0 {
        return Bytes::ZERO;
    }
    if let Some(bytes) = request.host_memory_bytes {
        return Bytes(bytes);
    }
    let default_workers = if request.kind == Kind::Guest { 2 * gpu_count } else { gpu_count };
    Bytes(limits::GPU_WORKER_MEMORY.0 * request.workers.unwrap_or(default_workers))
}

/// Validates the names of the folders that a job may write, and drops each one that lies within another.
///
/// If one granted folder lay within another, the job could swap it for a link before a later attempt is granted it.
fn outermost_writable_folders(folders: &JobFolders, mut names: Vec<String>) -> Result<Vec<String>> {
    // Sorting puts each folder before the folders within it.
    names.sort_by_key(|name| grants::writable_path(folders, name));
    let mut outermost = Vec::<String>::new();
    for name in names {
        let path = grants::writable_path(folders, &name);
        if path == folders.results || name.len() > limits::MAX_PATH_BYTES {
            return Err(bad_request(format!("{name:?}: cannot be written by a job; name a folder such as saves/mine")));
        }
        let enclosing = outermost.iter().find(|other| path.starts_with(grants::writable_path(folders, other)));
        match enclosing {
            None => outermost.push(name),
            Some(other) if Path::new(&name).starts_with(other) => {}
            // Names such as `out` and `/out` differ for the job, but map to one path on the host.
            Some(other) => {
                return Err(bad_request(format!(
                    "{name:?} and {other:?}: would be one folder among the job's results"
                )));
            }
        }
    }
    Ok(outermost)
}

/// Moves a job's `staged` folders to their `destination`, and syncs them.
fn move_into_place(staged: &JobFolders, destination: &JobFolders) -> io::Result<()> {
    for (from, to) in staged.both().into_iter().zip(destination.both()) {
        // A server that was killed before it committed the job has left its folders under the same id.
        if to.exists() {
            disk::remove(to)?;
        }
        let parent = to.parent().unwrap_or(to);
        fs::create_dir_all(parent)?;
        fs::rename(from, to)?;
        disk::sync(to)?;
        disk::sync(parent)?;
    }
    Ok(())
}

/// Runs a job's process that only plans the config in `folder`, and returns its error, if any.
async fn run_planner(folder: &Path, spec: JobSpec) -> Result<()> {
    let mut process = JobProcess::spawn(folder, &spec).await.map_err(io_error)?;
    let _ = tokio::time::timeout(limits::PLAN_TIMEOUT, process.receive_until_exit(drop)).await;
    let reported_exit = process.reported_exit.take();
    process.terminate(folder).await.map_err(io_error)?;

    let Some(exit) = reported_exit else {
        return Err(Error::failed(
            Reason::Deadline,
            format!("the config could not be planned within {} s", limits::PLAN_TIMEOUT.as_secs()),
        ));
    };
    match exit.error {
        None => Ok(()),
        Some(problem) if problem.reason == Reason::NotFound => Err(Error::invalid(
            Reason::NotFound,
            format!("{}. A job finds only what `fthost push` or --dir has uploaded", problem.message),
        )),
        Some(problem) => Err(Error::new(problem.code, problem.reason, problem.message)),
    }
}
