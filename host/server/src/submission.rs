//! Accepts a job, or refuses it at once.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use fthost_config::{MAX_CONFIG, Settings};
use fthost_files::{read_text, tidy};
use fthost_types::{Bytes, Error, Reason, Result};
use tokio::runtime::Handle;

use crate::api::{Job, JobRequest, Kind, SAVES, State};
use crate::layout::JobFolders;
use crate::process::Process;
use crate::scheduler_policy::ResourceRequest;
use crate::store::Tenant;
use crate::ticket::{PROGRAM, Ticket};
use crate::transfer::Transfer;
use crate::{App, SlowTask, archive, bad_request, disk, dispatcher, grants, limits, runner};

fn io_error(cause: std::io::Error) -> Error {
    Error::io("the job's folder", &cause)
}

/// A job whose parts are arriving. Nothing of it stays unless it is accepted.
pub struct PendingJob<'a> {
    app: &'a Arc<App>,
    tenant: &'a Tenant,
    request: JobRequest,
    resources: ResourceRequest,
    transfer: Transfer,
    folders: JobFolders,
    dirs_received: usize,
}

fn check_limits(app: &App, tenant: &Tenant, request: &JobRequest) -> Result<()> {
    let JobRequest { name, kind, dirs, writes, guest_memory_bytes, workers, threads, timeout_seconds, .. } = request;
    let most_threads = app.options.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
    let guest_memory = app.options.guest_memory;
    let seconds = tenant.caps.hours * 3600.0;
    let most_host = Bytes(limits::MAX_WORKERS * limits::GPU_WORKER_MEMORY.0);
    let is_name = |path: &String| !path.is_empty() && !path.contains('\0');
    let complaints = [
        (
            name.chars().count() > limits::MAX_NAME_CHARS,
            format!("the name is longer than the limit of {} characters", limits::MAX_NAME_CHARS),
        ),
        (
            dirs.len().max(writes.len()) > limits::MAX_JOB_FOLDERS,
            format!("a job takes at most {} of --dir and of --write", limits::MAX_JOB_FOLDERS),
        ),
        (!dirs.iter().chain(writes).all(is_name), "a folder's name is empty, or holds a NUL".to_owned()),
        (
            *kind == Kind::Config && (!request.arguments.is_empty() || guest_memory_bytes.or(*workers).is_some()),
            "arguments, --guest-memory and --workers are for a guest, and not for a config".to_owned(),
        ),
        (request.memory_bytes == Some(0), "--memory: expected more than 0".to_owned()),
        (
            guest_memory_bytes.is_some_and(|asked| asked > guest_memory.0),
            format!("--guest-memory: the server allows {guest_memory}"),
        ),
        (
            workers.is_some_and(|asked| !(1..=limits::MAX_WORKERS).contains(&asked)),
            format!("--workers: expected 1 to {}", limits::MAX_WORKERS),
        ),
        (
            request.host_memory_bytes.is_some_and(|asked| asked > most_host.0 || workers.is_some()),
            format!("--host-memory: expected at most {most_host}, and no --workers"),
        ),
        (
            threads.is_some_and(|asked| !(1..=most_threads).contains(&asked)),
            format!("--threads: the server allows 1 to {most_threads}"),
        ),
        (
            timeout_seconds.is_some_and(|asked| asked <= 0.0 || asked > seconds),
            format!("--timeout: your cap is {seconds} seconds"),
        ),
    ];
    complaints.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, complaint)| Err(bad_request(complaint)))
}

/// Fills in what the request leaves open.
fn resources(app: &App, tenant: &Tenant, request: &mut JobRequest) -> Result<ResourceRequest> {
    let best = if app.machine.devices.iter().any(|pool| pool.name.starts_with("cuda")) { "cuda" } else { "cpu" };
    let selectors = if request.devices.is_empty() { &["auto".to_owned()][..] } else { &request.devices };
    let devices: Vec<_> =
        selectors.iter().map(|selector| if selector == "auto" { best } else { selector }.to_owned()).collect();
    let usual = app.machine.default_memory(&devices, &tenant.caps)?;

    let gpus = devices.iter().filter(|selector| selector.starts_with("cuda")).count() as u64;
    if request.kind == Kind::Guest {
        request.guest_memory_bytes.get_or_insert(app.options.guest_memory.0);
    }
    let usual_workers = if request.kind == Kind::Guest { 2 * gpus } else { gpus };
    let workers = request.workers.filter(|_| gpus > 0).unwrap_or(usual_workers);
    let resources = ResourceRequest {
        memory: request.memory_bytes.map_or(usual, Bytes),
        is_elastic: request.memory_bytes.is_none(),
        devices,
        host_memory: limits::process_memory(request)
            + Bytes(request.host_memory_bytes.filter(|_| gpus > 0).unwrap_or(limits::GPU_WORKER_MEMORY.0 * workers)),
    };
    app.machine.check(&resources, &tenant.caps).map(|()| resources)
}

fn check_queue(app: &App, tenant: &Tenant) -> Result<()> {
    let queued =
        app.store.active()?.into_iter().filter(|job| job.tenant == tenant.id && job.state == State::Queued).count();
    match (queued as u64) < tenant.caps.queued {
        true => Ok(()),
        false => Err(Error::invalid(
            Reason::QueueFull,
            format!("you have {queued} queued jobs, and your cap is {}", tenant.caps.queued),
        )),
    }
}

impl<'a> PendingJob<'a> {
    pub fn begin(
        app: &'a Arc<App>,
        tenant: &'a Tenant,
        mut transfer: Transfer,
        mut request: JobRequest,
    ) -> Result<Self> {
        check_limits(app, tenant, &request).and_then(|()| check_queue(app, tenant))?;
        request.dirs.iter_mut().chain(&mut request.writes).for_each(|name| *name = tidy(name));
        let resources = resources(app, tenant, &mut request)?;
        let staging = transfer.staging()?;
        let folders = JobFolders { private: staging.join("private"), results: staging.join("results") };
        folders.both().into_iter().try_for_each(fs::create_dir).map_err(io_error)?;
        Ok(Self { app, tenant, request, resources, transfer, folders, dirs_received: 0 })
    }

    pub fn add_program(&mut self, from: impl Read) -> Result<()> {
        let path = self.folders.private.join(PROGRAM);
        let name = format!("{:?}", self.request.name);
        let limit = if self.request.kind == Kind::Guest { limits::MAX_GUEST_SIZE } else { MAX_CONFIG };
        if archive::receive(from.take(limit.0 + 1), &path, &mut |bytes| self.transfer.admit(bytes))? > limit.0 {
            return Err(Error::invalid(Reason::TooLarge, format!("{name}: is larger than the limit of {limit}")));
        }
        let mut file = File::open(&path).map_err(io_error)?;
        let mut magic = [0; 4];
        let mut writes = vec![SAVES.to_owned()];
        if self.request.kind == Kind::Config {
            let settings = Settings::parse(&read_text(file, &name, limit)?)?;
            settings.check_runnable()?;
            writes.extend(
                [Some(&settings.output.dir), settings.output.tensorboard.as_ref()]
                    .into_iter()
                    .flatten()
                    .map(|dir| tidy(&dir.to_string_lossy())),
            );
        } else if file.read_exact(&mut magic).is_err() || magic != *b"\0asm" {
            return Err(Error::invalid(Reason::BadGuest, format!("{name}: is not a Wasm file")));
        }

        // None lies within another, so a job cannot swap one for a link before a later start grants it again.
        writes.append(&mut self.request.writes);
        writes.sort_by_key(|name| grants::written(&self.folders, name));
        for name in writes {
            let place = grants::written(&self.folders, &name);
            let above =
                self.request.writes.iter().find(|other| place.starts_with(grants::written(&self.folders, other)));
            match above {
                _ if place == self.folders.results || name.len() > 1024 => {
                    return Err(bad_request(format!(
                        "{name:?}: cannot be written by a job; name a folder such as saves/mine"
                    )));
                }
                Some(other) if Path::new(&name).starts_with(other) => {}
                Some(other) => {
                    return Err(bad_request(format!(
                        "{name:?} and {other:?}: would be one folder among the job's results"
                    )));
                }
                None => self.request.writes.push(name),
            }
        }
        Ok(())
    }

    pub fn add_dir(&mut self, from: impl Read) -> Result<()> {
        let Some(name) = self.request.dirs.get(self.dirs_received) else {
            return Err(bad_request("there are more dir parts than dirs"));
        };
        let folder = grants::uploaded(&self.folders, &self.request, self.dirs_received);
        fs::create_dir_all(&folder).map_err(io_error)?;
        self.dirs_received += 1;
        archive::unpack(from, &folder, &mut |bytes| self.transfer.admit(bytes))
            .map_err(|error| error.at(format_args!("--dir {name}")))
    }

    /// When it returns, the job is on the disk whatever happens next. A client that has given up would submit it again.
    pub fn accept(mut self, client_waits: impl Fn() -> bool) -> Result<Job> {
        let Self { app, tenant, .. } = self;
        if self.dirs_received < self.request.dirs.len() {
            return Err(bad_request("there are fewer dir parts than dirs"));
        }
        let ticket = runner::ticket(app, tenant.id, &self.request, &self.resources, &self.folders)?;
        if self.request.kind == Kind::Config {
            let scratch = self.folders.private.with_file_name("plan");
            fs::create_dir(&scratch)
                .and_then(|()| fs::hard_link(self.folders.private.join(PROGRAM), scratch.join(PROGRAM)))
                .map_err(io_error)?;
            let planned = app.one_at_a_time(tenant.id, SlowTask::Planning, || {
                client_waits().then(|| Handle::current().block_on(plan(&scratch, Ticket { only_plan: true, ..ticket })))
            });
            planned.transpose()?;
        }
        if !client_waits() {
            return Err(bad_request("the client has gone"));
        }
        let disk = disk::billed_usage(self.folders.both());
        self.transfer.admit(disk - self.transfer.written)?;

        let place = |id| {
            let to = app.layout.job(tenant.id, id);
            self.folders
                .both()
                .into_iter()
                .zip(to.both())
                .try_for_each(|(from, to)| {
                    // A server that was killed just here has left these under the same id.
                    if to.exists() {
                        disk::remove(to)?;
                    }
                    let parent = to.parent().unwrap_or(to);
                    fs::create_dir_all(parent).and_then(|()| fs::rename(from, to))?;
                    [to, parent].into_iter().try_for_each(disk::sync)
                })
                .map_err(io_error)
        };
        let scheduler = app.scheduler();
        check_queue(app, tenant)?;
        let id = app.store.add_job(tenant.id, &self.request, &self.resources, disk, place)?;
        tracing::info!(job = id.0, tenant = tenant.id.0, name = self.request.name, "accepted");
        drop((scheduler, self.transfer));
        // So that the answer says whether it has started, or why not. The dispatcher reports any fault.
        let _ = dispatcher::schedule(app);
        app.changed.notify_one();
        let scheduler = app.scheduler();
        Ok(scheduler.complete(tenant.id, app.store.job(tenant.id, id)?))
    }
}

/// A config that is wrong, or that its budget cannot hold, does not wait in the queue to hear so.
async fn plan(folder: &Path, ticket: Ticket) -> Result<()> {
    let mut process = Process::start(folder, &ticket).await.map_err(io_error)?;
    let _ = tokio::time::timeout(limits::PLAN_TIMEOUT, process.listen(drop)).await;
    let ending = process.ending.take();
    process.end(folder).await.map_err(io_error)?;
    match ending.map(|ending| ending.error) {
        Some(None) => Ok(()),
        Some(Some(problem)) if problem.reason == Reason::NotFound => Err(Error::invalid(
            Reason::NotFound,
            format!("{}. A job finds only what `fthost push` or --dir has uploaded", problem.message),
        )),
        Some(Some(problem)) => Err(Error::new(problem.code, problem.reason, problem.message)),
        None => Err(Error::failed(
            Reason::Deadline,
            format!("the config could not be planned within {} s", limits::PLAN_TIMEOUT.as_secs()),
        )),
    }
}
