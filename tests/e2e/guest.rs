//! Drives the guest in `tests/guest`, which does what each line of its input says.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::processes::{children, eventually};
use crate::workdir::{Workdir, repository};

pub fn build(package: &str) -> String {
    let built = Command::new(repository().join("scripts/build-guest")).arg(package).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    String::from_utf8(built.stdout).unwrap().trim().to_owned()
}

pub static WASM: LazyLock<String> = LazyLock::new(|| build("test-guest"));

pub struct Guest<'a> {
    work: &'a Workdir,
    host: Child,
    answers: BufReader<ChildStdout>,
}

impl<'a> Guest<'a> {
    pub fn start(work: &'a Workdir, flags: &str) -> Self {
        let mut command = work.fthost("run");
        // One cache for all tests, so that the guest is compiled once.
        command.arg(&*WASM).args(flags.split_whitespace()).env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(work.path("../stderr")).unwrap());
        let mut host = command.spawn().unwrap();
        Self { work, answers: BufReader::new(host.stdout.take().unwrap()), host }
    }

    /// With one trainer open, for `call`.
    #[track_caller]
    pub fn with_trainer(work: &'a Workdir, config: Value) -> Self {
        let mut guest = Self::start(work, "");
        assert_eq!(guest.ask(json!(["open", config, "t"])), true);
        guest
    }

    /// Calls a method of the trainer `t`.
    #[track_caller]
    pub fn attempt(&mut self, call: Value) -> Value {
        self.ask([json!("call"), json!("t")].iter().chain(call.as_array().unwrap()).cloned().collect())
    }

    /// The same, where it must succeed.
    #[track_caller]
    pub fn call(&mut self, call: Value) -> Value {
        let answer = self.attempt(call);
        assert!(answer["error"].is_null(), "{answer}");
        answer
    }

    pub fn host(&self) -> u32 {
        self.host.id()
    }

    pub fn tell(&mut self, request: Value) {
        writeln!(self.host.stdin.as_mut().unwrap(), "{request}").unwrap();
    }

    #[track_caller]
    pub fn answer(&mut self) -> Value {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap_or_else(|_| panic!("no answer: {}", self.stderr()))
    }

    #[track_caller]
    pub fn ask(&mut self, request: Value) -> Value {
        self.tell(request);
        self.answer()
    }

    pub fn held(&mut self) -> u64 {
        self.ask(json!(["budget"]))["held"].as_u64().unwrap()
    }

    /// Waits for the host to have exactly one worker.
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

    /// Lets the guest's `main` return.
    pub fn finish(mut self) -> (Option<i32>, String) {
        self.host.stdin.take();
        self.ended()
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        let _ = (self.host.kill(), self.host.wait());
    }
}
