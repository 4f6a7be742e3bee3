//! The `budget` and `runs` interfaces.

use fthost_broker::{PlanPolicy, Run};
use fthost_types::{Error, Reason};
use futures_util::future::select_all;
use wasmtime::Result;
use wasmtime::component::Resource;

use crate::HostState;
use crate::bindings::{budget, runs, types};
use crate::convert::{CallResult, answer, report};
use crate::limits::{MAX_HANDLES, MAX_OPEN_RUNS};

impl types::Host for HostState {}

impl budget::Host for HostState {
    async fn current(&mut self) -> Result<budget::Usage> {
        Ok(crate::convert::usage(&self.broker))
    }
}

impl runs::Host for HostState {
    async fn run_exp(&mut self, config: String) -> CallResult<runs::Report> {
        answer(self.broker.run_exp(config).await.and_then(report))
    }

    async fn plan(&mut self, config: String) -> CallResult<runs::MemoryPlan> {
        answer(self.broker.plan(config).await)
    }

    async fn wait_any(&mut self, runs: Vec<Resource<Run>>) -> Result<Option<u32>> {
        wasmtime::ensure!(runs.len() <= MAX_HANDLES, "wait-any was given more than {MAX_HANDLES} runs");
        let waits = runs.iter().map(|run| Ok(Box::pin(self.table.get(run)?.ready()))).collect::<Result<Vec<_>>>()?;
        if waits.is_empty() {
            return Ok(None);
        }
        let ((), first, _) = select_all(waits).await;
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
        answer(run.wait().await.and_then(report))
    }

    async fn drop(&mut self, run: Resource<Run>) -> Result<()> {
        let run = self.table.delete(run)?;
        self.open_runs -= 1;
        run.cancel().await;
        Ok(())
    }
}
