//! The harness that every test starts from: a private working folder, commands that run in it, and their results.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

/// Returns the root of the checkout.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Returns `tests/reference`, unless `FTHOST_REFERENCE` names another folder like it.
pub fn reference_folder() -> PathBuf {
    std::env::var_os("FTHOST_REFERENCE").map_or(repository().join("tests/reference"), PathBuf::from)
}

/// Reports that the current test, or a part of it, is skipped because the machine cannot run it.
#[expect(clippy::explicit_write, reason = "the harness hides what a passing test prints with `eprintln!`")]
pub fn leave_out(why: &str) {
    writeln!(io::stderr(), "left out: {}: {why}", std::thread::current().name().unwrap_or("a test")).unwrap();
}

/// A process that keeps a mount namespace alive until it is dropped.
struct Namespace(Child);

impl Drop for Namespace {
    fn drop(&mut self) {
        // `wait` closes the process's standard input first, which makes it exit.
        let _ = self.0.wait();
    }
}

/// A temporary copy of a reference family's folder. A private home, hub cache and temporary folder lie beside it.
pub struct Workdir {
    root: TempDir,
    /// The value of `EMULATED_CUDA_DEVICES`, if the test uses emulated GPUs.
    gpus: Option<&'static str>,
    /// The mount namespace that commands run in, if they have their own.
    namespace: Option<Namespace>,
    /// Shell commands, such as `ulimit`, that precede each command.
    preamble: Option<String>,
    /// The folder that `../tmp` links to, if it is on another file system.
    _tmpdir: Option<TempDir>,
}

impl Workdir {
    /// Copies the folder of `family` from `tests/reference`, or from `FTHOST_REFERENCE` if that is set.
    pub fn of(family: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let work = root.path().join("work");
        let copy =
            |from: PathBuf| assert!(Command::new("cp").arg("-r").arg(from).arg(&work).status().unwrap().success());
        copy(reference_folder().join(family));
        // A model that LLaMA-Factory cannot train comes without a config and data.
        if !work.join("train.yaml").exists() {
            copy(repository().join("tests/reference/llama/train.yaml"));
            copy(repository().join("tests/reference/llama/data"));
        }
        fs::create_dir(root.path().join("tmp")).unwrap();
        Self { root, gpus: None, namespace: None, preamble: None, _tmpdir: None }
    }

    /// Makes `fthost` run under the emulated CUDA driver, which keeps its state in `../cuda`. `gpus` lists the devices
    /// as `EMULATED_CUDA_DEVICES` does.
    pub fn with_gpus(self, gpus: &'static str) -> Self {
        Self { gpus: Some(gpus), ..self }
    }

    /// Makes commands run in a mount namespace of their own, which `script` sets up. The test itself does not see the
    /// mounts. If the machine allows no such namespace, this reports the test as skipped and returns `None`.
    pub fn with_mounts(self, script: &str) -> Option<Self> {
        let mut unshare = self.command("unshare");
        unshare.args(["--map-root-user", "--mount", "/bin/sh", "-c", &format!("{script} && echo && exec cat")]);
        let holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok().map(Namespace);
        // The shell prints one byte once `script` has succeeded.
        let namespace =
            holder.and_then(|mut holder| holder.0.stdout.take()?.read_exact(&mut [0]).ok().map(|()| holder));
        if namespace.is_none() {
            leave_out(&format!("this machine does not allow `{script}` under `unshare --map-root-user --mount`"));
            return None;
        }
        Some(Self { namespace, ..self })
    }

    /// Moves `TMPDIR` to a tmpfs. If there is none with room, this reports the test as skipped and returns `None`.
    pub fn with_tmpdir_in_memory(self) -> Option<Self> {
        let has_room = |disk: rustix::fs::StatVfs| disk.f_bavail * disk.f_frsize > 1 << 29;
        if !fthost_files::is_on_tmpfs("/dev/shm") || !rustix::fs::statvfs("/dev/shm").is_ok_and(has_room) {
            leave_out("/dev/shm is not a tmpfs with 512 MiB free");
            return None;
        }
        Some(self.with_tmpdir_in("/dev/shm"))
    }

    /// Moves `TMPDIR` to the build's disk, since the system's temporary folder may be a tmpfs.
    pub fn with_tmpdir_on_disk(self) -> Self {
        self.with_tmpdir_in(env!("CARGO_TARGET_TMPDIR"))
    }

    fn with_tmpdir_in(self, folder: &str) -> Self {
        let tmpdir = tempfile::tempdir_in(folder).unwrap();
        fs::remove_dir(self.path("../tmp")).unwrap();
        std::os::unix::fs::symlink(&tmpdir, self.path("../tmp")).unwrap();
        Self { _tmpdir: Some(tmpdir), ..self }
    }

    /// Makes a shell run `preamble` before each later command.
    pub fn set_preamble(&mut self, preamble: &str) {
        self.preamble = Some(preamble.to_owned());
    }

    /// Copies the `llama` family, which most tests use.
    pub fn new() -> Self {
        Self::of("llama")
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join("work").join(relative)
    }

    pub fn write(&self, relative: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), contents).unwrap();
    }

    pub fn read(&self, relative: &str) -> Vec<u8> {
        fs::read(self.path(relative)).unwrap()
    }

    pub fn json(&self, relative: &str) -> Value {
        serde_json::from_slice(&self.read(relative)).unwrap()
    }

    /// Sets the top-level keys of `changes` in a JSON file.
    pub fn edit_json(&self, relative: &str, changes: Value) {
        self.write(relative, merged(self.json(relative), changes).to_string());
    }

    /// Returns the name of every entry of a folder, with its contents if it is a file.
    pub fn listing(&self, relative: &str) -> BTreeMap<String, Vec<u8>> {
        let describe = |entry: fs::DirEntry| {
            (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap_or_default())
        };
        fs::read_dir(self.path(relative)).unwrap().flatten().map(describe).collect()
    }

    /// Returns the steps of the checkpoints in a folder, in rising order.
    pub fn checkpoints(&self, relative: &str) -> Vec<u64> {
        let names = fs::read_dir(self.path(relative)).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut steps: Vec<_> =
            names.filter_map(|name| name.to_str()?.strip_prefix("checkpoint-")?.parse().ok()).collect();
        steps.sort_unstable();
        steps
    }

    /// Prepares `program` to run in the working folder with a clean environment, offline and with no GPU visible.
    pub fn command(&self, program: &str) -> Command {
        // Each wrapper replaces itself with the next, so the child's id is the program's.
        let mut argv = Vec::new();
        if let Some(Namespace(holder)) = &self.namespace {
            argv.extend(["nsenter", "--user", "--mount", "--preserve-credentials", "--wd"].map(String::from));
            argv.push(format!("--target={}", holder.id()));
        }
        if let Some(preamble) = &self.preamble {
            argv.extend(["/bin/sh", "-ec", &format!("{preamble}; exec \"$@\""), "sh"].map(String::from));
        }
        argv.push(program.to_owned());
        let mut command = Command::new(&argv[0]);
        command.args(&argv[1..]);
        command.current_dir(self.path("")).env_clear().env("HF_HUB_OFFLINE", "1").env("CUDA_VISIBLE_DEVICES", "");
        command.env("HOME", self.path("../home")).env("TMPDIR", self.path("../tmp"));
        if let Some(cluster) = std::env::var_os("SLURM_CONF") {
            command.env("SLURM_CONF", cluster).env("PATH", std::env::var_os("PATH").unwrap());
        }
        command
    }

    /// Prepares the `fthost` binary with `arguments`, which are split at whitespace.
    pub fn fthost(&self, arguments: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_fthost"));
        if let Some(gpus) = self.gpus {
            command = self.command(repository().join("scripts/with-emulated-cuda").to_str().unwrap());
            command.envs(std::env::vars().filter(|(name, _)| ["PATH", "CARGO_TARGET_DIR"].contains(&name.as_str())));
            command.env("EMULATED_CUDA_DEVICES", gpus).env("EMULATED_CUDA_STATE", self.path("../cuda"));
            command.env_remove("CUDA_VISIBLE_DEVICES").arg(env!("CARGO_BIN_EXE_fthost"));
        }
        command.args(arguments.split_whitespace());
        command
    }

    /// Runs `fthost ARGUMENTS --json` to its end.
    pub fn ask(&self, arguments: &str) -> Answer {
        Answer::of(self.fthost(arguments).arg("--json"))
    }

    /// Runs `fthost train train.yaml ARGUMENTS --json` to its end.
    pub fn train(&self, arguments: &str) -> Answer {
        self.ask(&format!("train train.yaml {arguments}"))
    }

    /// Trains with each file limited to `bytes`. The limit fails writes as a full disk does, and needs no privileges.
    pub fn train_with_file_size_limit(&self, bytes: u64, arguments: &str) -> Answer {
        let script = format!("ulimit -f {}; exec \"$0\" train train.yaml {arguments} --json", bytes / 512);
        Answer::of(self.command("/bin/sh").args(["-c", &script, env!("CARGO_BIN_EXE_fthost")]))
    }
}

/// Returns a report's notices as one text to search.
pub fn notices(report: &Value) -> String {
    report["notices"].to_string()
}

/// Returns `object` with the top-level keys of `changes` set.
pub fn merged(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

/// Returns the config of a short run for a guest to start, with `changes` applied.
pub fn config(changes: Value) -> Value {
    let usual = json!({
        "model_name_or_path": "model", "do_train": true, "dataset": "tiny", "template": "chatml", "cutoff_len": 64,
        "output_dir": "saves/out", "overwrite_output_dir": true, "per_device_train_batch_size": 2, "max_steps": 3,
        "logging_steps": 1, "learning_rate": 1e-3, "lora_dropout": 0.1,
    });
    merged(usual, changes)
}

/// Returns the config of a run that goes on until it is stopped.
pub fn endless(output_dir: &str) -> Value {
    config(json!({ "max_steps": 1_000_000_000, "output_dir": output_dir }))
}

/// The outcome of a command that has ended.
#[derive(Debug)]
pub struct Answer {
    /// The exit code, or -1 if a signal ended the command.
    pub code: i32,
    /// The standard output if it is JSON, and null otherwise.
    pub json: Value,
    pub stderr: String,
}

impl From<Output> for Answer {
    fn from(output: Output) -> Self {
        let stderr = String::from_utf8(output.stderr).unwrap();
        Self {
            code: output.status.code().unwrap_or(-1),
            json: serde_json::from_slice(&output.stdout).unwrap_or_default(),
            stderr,
        }
    }
}

impl Answer {
    /// Runs `command` to its end.
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// Checks that the command succeeded, and returns its JSON.
    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self.json
    }

    /// Checks the exit code, the error's case in the WIT, and that the message has all of `parts`. Returns the error.
    #[track_caller]
    pub fn fails(self, code: i32, case: &str, parts: &[&str]) -> Value {
        let error = &self.json["error"];
        assert_eq!((self.code, &error["code"]), (code, &json!(case)), "{self:?}");
        assert!(
            parts.iter().all(|part| error["message"].as_str().unwrap().contains(part)),
            "{parts:?} are not all in {error}"
        );
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        error.clone()
    }
}
