//! The host's side of the WIT's `budget` and `runs` interfaces, which it serves from the broker.

use fthost_broker::{PlanPolicy, Run};
use fthost_types::{Error, Reason};
use futures_util::future::select_all;
use wasmtime::Result;
use wasmtime::component::Resource;

use crate::bindings::{budget, runs, types};
use crate::convert::{CallResult, report_to_guest, to_guest, usage_to_guest};
use crate::host_state::HostState;
use crate::limits::{MAX_HANDLES, MAX_OPEN_RUNS};

impl types::Host for HostState {}

impl budget::Host for HostState {
    async fn current(&mut self) -> Result<budget::Usage> {
        Ok(usage_to_guest(&self.broker))
    }
}

impl runs::Host for HostState {
    async fn run_exp(&mut self, config: String) -> CallResult<runs::Report> {
        to_guest(self.broker.run_exp(config).await.and_then(report_to_guest))
    }

    async fn plan(&mut self, config: String) -> CallResult<runs::MemoryPlan> {
        to_guest(self.broker.plan(config).await)
    }

    async fn wait_any(&mut self, runs: Vec<Resource<Run>>) -> Result<Option<u32>> {
        wasmtime::ensure!(runs.len() <= MAX_HANDLES, "wait-any was given more than {MAX_HANDLES} runs");
        let mut ready_futures = Vec::new();
        for run in &runs {
            ready_futures.push(Box::pin(self.table.get(run)?.ready()));
        }
        if ready_futures.is_empty() {
            return Ok(None);
        }
        let ((), first, _) = select_all(ready_futures).await;
        Ok(Some(first.try_into()?))
    }
}

impl runs::HostRun for HostState {
    async fn start(&mut self, config: String) -> CallResult<Resource<Run>> {
        if self.open_runs == MAX_OPEN_RUNS {
            let message =
                format!("the experiment holds {MAX_OPEN_RUNS} runs, which is the limit; drop those that have ended");
            return Ok(Err(Error::failed(Reason::TooManyRuns, message).into()));
        }
        // The guest may start more runs beside this one, so the run takes as little memory as it can.
        Ok(match self.broker.start(config, PlanPolicy::Leanest).await {
            Ok(run) => {
                self.open_runs += 1;
                Ok(self.table.push(run)?)
            }
            Err(error) => Err(error.into()),
        })
    }

    async fn next_log(&mut self, run: Resource<Run>) -> Result<Option<String>> {
        let run = self.table.get(&run)?;
        Ok(run.next_log().await.map(|entry| serde_json::json!(entry).to_string()))
    }

    async fn stop(&mut self, run: Resource<Run>) -> Result<()> {
        self.table.get(&run)?.stop();
        Ok(())
    }

    async fn wait(&mut self, run: Resource<Run>) -> CallResult<runs::Report> {
        let run = self.table.get(&run)?;
        to_guest(run.wait().await.and_then(report_to_guest))
    }

    async fn drop(&mut self, run: Resource<Run>) -> Result<()> {
        let run = self.table.delete(run)?;
        self.open_runs -= 1;
        run.cancel().await;
        Ok(())
    }
}
