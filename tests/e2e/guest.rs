//! Drives the guest in `tests/guest`, which does what each line of its input says.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::processes::{children, eventually};
use crate::workdir::{Workdir, repository};

/// Builds a guest package to Wasm, and returns the path of the file.
pub fn build(package: &str) -> String {
    let built = Command::new(repository().join("scripts/build-guest")).arg(package).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    String::from_utf8(built.stdout).unwrap().trim().to_owned()
}

/// The path of the test guest, which is built on first use.
pub static WASM: LazyLock<String> = LazyLock::new(|| build("test-guest"));

/// A running `fthost run` of the test guest. Dropping it kills the host.
pub struct Guest<'a> {
    work: &'a Workdir,
    host: Child,
    answers: BufReader<ChildStdout>,
}

impl<'a> Guest<'a> {
    pub fn start(work: &'a Workdir, flags: &str) -> Self {
        let mut command = work.fthost("run");
        // All tests share one cache, so that the guest is compiled once.
        command.arg(&*WASM).args(flags.split_whitespace()).env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(work.path("../stderr")).unwrap());
        let mut host = command.spawn().unwrap();
        Self { work, answers: BufReader::new(host.stdout.take().unwrap()), host }
    }

    /// Starts the guest and opens a trainer named `t`, which `attempt` and `call` use.
    #[track_caller]
    pub fn with_trainer(work: &'a Workdir, config: Value) -> Self {
        let mut guest = Self::start(work, "");
        assert_eq!(guest.ask(json!(["open", config, "t"])), true);
        guest
    }

    /// Calls a method of the trainer `t`, and returns its result or its error.
    #[track_caller]
    pub fn attempt(&mut self, call: Value) -> Value {
        self.ask([json!("call"), json!("t")].iter().chain(call.as_array().unwrap()).cloned().collect())
    }

    /// Calls a method of the trainer `t`, and checks that it succeeds.
    #[track_caller]
    pub fn call(&mut self, call: Value) -> Value {
        let answer = self.attempt(call);
        assert!(answer["error"].is_null(), "{answer}");
        answer
    }

    /// Returns the host's process id.
    pub fn host(&self) -> u32 {
        self.host.id()
    }

    /// Sends a request without waiting for its answer.
    pub fn tell(&mut self, request: Value) {
        writeln!(self.host.stdin.as_mut().unwrap(), "{request}").unwrap();
    }

    /// Waits for the guest's next answer.
    #[track_caller]
    pub fn answer(&mut self) -> Value {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap_or_else(|_| panic!("no answer: {}", self.stderr()))
    }

    /// Sends a request and waits for its answer.
    #[track_caller]
    pub fn ask(&mut self, request: Value) -> Value {
        self.tell(request);
        self.answer()
    }

    /// Returns the bytes of the budget that the guest's runs and trainers hold.
    pub fn held(&mut self) -> u64 {
        self.ask(json!(["budget"]))["held"].as_u64().unwrap()
    }

    /// Waits for the host to have exactly one worker, and returns the worker's process id.
    pub fn worker(&self) -> u32 {
        eventually("a worker starts", || children(self.host()).len() == 1);
        children(self.host())[0]
    }

    fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.work.read("../stderr")).into_owned()
    }

    /// Waits for the host to end by itself, and returns its exit code and stderr.
    pub fn ended(mut self) -> (Option<i32>, String) {
        eventually("the host exits", || self.host.try_wait().unwrap().is_some());
        (self.host.wait().unwrap().code(), self.stderr())
    }

    /// Closes the guest's input so that its `main` returns, and then waits as `ended` does.
    pub fn finish(mut self) -> (Option<i32>, String) {
        self.host.stdin.take();
        self.ended()
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        let _ = self.host.kill();
        let _ = self.host.wait();
    }
}
