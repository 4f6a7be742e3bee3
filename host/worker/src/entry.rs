//! The start and the end of a worker process.

use std::process::ExitCode;

use fthost_protocol::{FromWorker, ToWorker};
use fthost_types::{Error, Reason, Result};

use crate::inspect::inspect;
use crate::link::{Link, PeakMemoryMeter, unexpected_message};
use crate::{admission, devices, process};

/// Runs a worker process from start to end. If the one argument is a request for the hub, the process is instead
/// another worker's download process.
pub fn worker_main(arguments: &[String], meter: PeakMemoryMeter) -> ExitCode {
    fthost_files::ignore_sigxfsz();
    process::install_sigusr1_handler();
    process::return_large_blocks();
    let Ok(link) = Link::open() else { return ExitCode::FAILURE };
    let outbox = link.outbox.clone();
    std::panic::set_hook(Box::new(move |panic| {
        outbox.abort(Error::failed(Reason::Internal, format!("the worker met a fault in fthost: {panic}")))
    }));

    let result = match arguments {
        [request] => {
            process::lift_file_size_limit();
            fthost_hub::serve_download(request, &link.outbox)
        }
        _ => serve_broker(&link, &meter),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => link.outbox.abort(error),
    }
}

fn serve_broker(link: &Link, meter: &PeakMemoryMeter) -> Result<()> {
    match link.receive()? {
        ToWorker::Inspect(inspection) => link.outbox.send(&FromWorker::Findings(inspect(inspection))),
        ToWorker::Job(job) => {
            link.outbox.start_heartbeat(meter.clone())?;
            let last_message = admission::perform_job(link, &job, devices::open)?;
            link.outbox.send_heartbeat(meter);
            link.outbox.send(&last_message);
            // The broker measures this process's memory once more, and then closes the pipe, which ends the process.
            link.receive()?;
        }
        _ => return Err(unexpected_message()),
    }
    Ok(())
}
