//! The ways in which NVIDIA's software is installed, and the systems that it runs on, under the emulated driver.

mod libraries;
mod nccl;
mod systems;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use crate::workdir::{Answer, Workdir, repository};

/// One step of training, whose result is JSON.
const TRAIN: &str = "train train.yaml bf16=true max_steps=1 overwrite_output_dir=true --json";
/// Where a virtual environment in `../venv` has NVIDIA's wheels.
const WHEELS: &str = "../venv/lib/python3.12/site-packages/nvidia";

/// A machine with emulated GPUs and their driver, and with only those other libraries that a test installs.
struct Machine {
    work: Workdir,
    gpus: &'static str,
    /// The driver's version of CUDA, as `EMULATED_CUDA_VERSION` takes it.
    cuda: &'static str,
    /// The folder of the emulator's library.
    emulator: PathBuf,
}

impl Machine {
    /// Installs the driver in `../driver`. That folder and `../toolkit` are on the library path.
    fn new(gpus: &'static str, cuda: &'static str) -> Self {
        let mut script = Command::new(repository().join("scripts/with-emulated-cuda"));
        let printed = script.args(["printenv", "LD_LIBRARY_PATH"]).env_remove("LD_LIBRARY_PATH").output().unwrap();
        assert!(printed.status.success(), "{printed:?}");
        let emulator = String::from_utf8(printed.stdout).unwrap().trim().into();
        let machine = Self { work: Workdir::new(), gpus, cuda, emulator };
        machine.build("../driver/libcuda.so.1", "DRIVER", &[]);
        for name in ["libcuda.so", "libnvidia-ml.so.1"] {
            symlink("libcuda.so.1", machine.work.path("../driver").join(name)).unwrap();
        }
        fs::create_dir(machine.work.path("../cuda")).unwrap();
        machine
    }

    /// Returns a machine with CUDA 13's driver, NVRTC and cuBLAS.
    fn complete(gpus: &'static str) -> Self {
        let machine = Self::new(gpus, "13000");
        machine.install_nvrtc("../toolkit", 1300);
        machine.install_cublas("../toolkit", 1300);
        machine
    }

    /// Gives the machine a `/proc/meminfo` of its own, and with it its own memory lock. If that is not allowed here,
    /// this reports the test as skipped and returns `None`.
    fn with_available_memory(self, mib: u64) -> Option<Self> {
        let kib = mib << 10;
        self.work.write("../meminfo", format!("MemTotal: {} kB\nMemAvailable: {kib} kB\n", 2 * kib));
        Some(Self { work: self.work.with_mounts("mount --bind ../meminfo /proc/meminfo")?, ..self })
    }

    /// Compiles the library of `stand_in.c` that `selector` defines, and links it with the files in `needed`.
    fn build(&self, file: &str, selector: &str, needed: &[&str]) {
        let path = self.work.path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-std=gnu11", "-shared", "-fPIC", "-Wl,--no-as-needed", &format!("-D{selector}")]);
        compiler.arg(repository().join("tests/e2e/installations/stand_in.c")).arg("-o").arg(&path);
        compiler.arg(format!("-Wl,-soname,{}", path.file_name().unwrap().display()));
        compiler.arg(format!("-Wl,-rpath,{}", self.emulator.display())).arg(self.emulator.join("libemulated-cuda.so"));
        compiler.args(needed.iter().map(|file| self.work.path(file))).arg("-ldl");
        assert!(compiler.status().unwrap().success());
    }

    /// Installs a `version` such as 1208 for 12.8.
    fn install_nvrtc(&self, folder: &str, version: u32) {
        self.build(&format!("{folder}/libnvrtc.so.{}", version / 100), &format!("NVRTC={version}"), &[]);
    }

    fn install_cublas(&self, folder: &str, version: u32) {
        let major = version / 100;
        let lt = format!("{folder}/libcublasLt.so.{major}");
        self.build(&lt, &format!("CUBLAS_LT={version}"), &[]);
        self.build(&format!("{folder}/libcublas.so.{major}"), &format!("CUBLAS={version}"), &[&lt]);
    }

    fn install_nccl(&self, folder: &str, cuda_major: u32) {
        self.build(&format!("{folder}/libnccl.so.2"), &format!("NCCL={cuda_major}"), &[]);
    }

    /// Installs NVRTC and cuBLAS on the library path, with the unversioned names that a toolkit adds.
    fn install_toolkit(&self, version: u32) {
        self.install_nvrtc("../toolkit", version);
        self.install_cublas("../toolkit", version);
        for name in ["libnvrtc.so", "libcublas.so", "libcublasLt.so"] {
            symlink(format!("{name}.{}", version / 100), self.work.path("../toolkit").join(name)).unwrap();
        }
    }

    /// Puts a shell script on `PATH`.
    fn install_program(&self, name: &str, script: &str) {
        let file = format!("../programs/{name}");
        self.work.write(&file, format!("#!/bin/sh -e\n{script}"));
        fs::set_permissions(self.work.path(&file), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Prepares `program` to run on this machine.
    fn command(&self, program: &str) -> Command {
        let path = |relative| self.work.path(relative).display().to_string();
        let mut command = self.work.command(program);
        command.env_remove("CUDA_VISIBLE_DEVICES");
        command.env("PATH", format!("{}:/usr/bin:/bin", path("../programs")));
        command.env("LD_LIBRARY_PATH", format!("{}:{}", path("../driver"), path("../toolkit")));
        command.env("VIRTUAL_ENV", path("../venv")).env("CONDA_PREFIX", path("../conda"));
        command.env("EMULATED_CUDA_DEVICES", self.gpus).env("EMULATED_CUDA_VERSION", self.cuda);
        command.env("EMULATED_CUDA_STATE", path("../cuda"));
        command
    }

    /// Prepares `fthost` with `arguments`, which are split at whitespace.
    fn fthost(&self, arguments: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_fthost"));
        command.args(arguments.split_whitespace());
        command
    }

    /// Trains for one step, with more `arguments` and more environment `variables`.
    fn train(&self, arguments: &str, variables: &[(&str, &str)]) -> Answer {
        Answer::of(self.fthost(&format!("{TRAIN} {arguments}")).envs(variables.iter().copied()))
    }
}

/// Checks that a run succeeded on `devices`, and that its standard error has all of `parts`.
#[track_caller]
fn assert_trained(answer: Answer, devices: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| answer.stderr.contains(part)), "{parts:?} are not all in {}", answer.stderr);
    assert_eq!(answer.ok()["device"], devices);
}
