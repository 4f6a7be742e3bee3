//! Finding the copies of NVRTC and cuBLAS that suit the driver and the GPU, and the advice when there are none.

use super::{Machine, WHEELS, assert_trained};
use crate::workdir::{Answer, Workdir, leave_out};

/// Whether this machine has real libraries in a system folder, which no test can hide.
fn has_real_libraries() -> bool {
    let findings = Workdir::new().ask("doctor --device cuda").json["findings"].take();
    let found =
        findings.as_array().unwrap().iter().any(|finding| finding["status"] == "ok" && finding["subject"] != "cpu");
    if found {
        leave_out("NVIDIA's libraries are installed here");
    }
    found
}

#[test]
fn the_layouts_of_pip_and_conda_are_found_behind_a_toolkit_that_does_not_suit() {
    let wheel = |name| format!("{WHEELS}/{name}/lib");
    for (cuda, toolkit, nvrtc_folder, cublas_folder, version) in [
        ("12040", 1108, wheel("cuda_nvrtc"), wheel("cublas"), 1209),
        ("12040", 1300, "../conda/lib".to_owned(), "../conda/lib".to_owned(), 1209),
        ("13000", 1108, wheel("cu13"), wheel("cu13"), 1300),
    ] {
        let machine = Machine::new("8.6:2048", cuda);
        machine.install_toolkit(toolkit);
        machine.install_nvrtc(&nvrtc_folder, version);
        machine.install_cublas(&cublas_folder, version);
        let compiled = format!("NVRTC {version} compiles for sm_86");
        let multiplied = format!("cuBLAS {version} runs on cuBLASLt {version}");
        assert_trained(machine.train("", &[]), "cuda:0", &[&compiled, &multiplied]);
    }
}

#[test]
fn a_gpu_that_is_newer_than_a_toolkit_gets_the_best_that_is_installed() {
    let machine = Machine::new("12.1:2048", "13000");
    machine.install_toolkit(1204);
    if !has_real_libraries() {
        assert_trained(machine.train("", &[]), "cuda:0", &["NVRTC 1204 compiles for compute_90", "cuBLAS 1204 runs"]);
    }

    // The toolkit's cuBLASLt has the same name, and comes first on the library path.
    machine.install_nvrtc(&format!("{WHEELS}/cuda_nvrtc/lib"), 1208);
    machine.install_cublas(&format!("{WHEELS}/cublas/lib"), 1208);
    let used = ["NVRTC 1208 compiles for sm_120", "cuBLAS 1208 runs on cuBLASLt 1208"];
    assert_trained(machine.train("", &[]), "cuda:0", &used);

    let compiled = Answer::of(&mut machine.fthost("doctor --compile sm_90,sm_121 --json")).ok();
    for (index, said) in ["toolkit/libnvrtc.so.12", "lib/libnvrtc.so.12, which is older than sm_121"].iter().enumerate()
    {
        assert!(compiled["findings"][index]["detail"].as_str().unwrap().contains(said), "{compiled}");
    }
}

#[test]
fn a_gpu_that_nvrtc_cannot_serve_is_passed_over_for_one_that_it_can() {
    if has_real_libraries() {
        return;
    }
    let machine = Machine::new("8.0:2048,12.0:4096", "12020");
    machine.install_toolkit(1204);
    let said = ["cuda:1 (Emulated sm_120) cannot be used", "its PTX is too new", "nvidia-cuda-nvrtc-cu12`"];
    assert_trained(machine.train("", &[]), "cuda:0", &said);
    machine.train("--device cuda:1", &[]).fails(2, "invalid", &said);
}

#[test]
fn the_first_line_gives_one_command_for_the_driver_after_which_the_gpu_is_used() {
    if has_real_libraries() {
        return;
    }
    for (cuda, version, folders, wheels) in [
        ("12040", 1209, ["cuda_nvrtc", "cublas"], "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12"),
        ("13010", 1300, ["cu13", "cu13"], "nvidia-cuda-nvrtc==13.* nvidia-cublas==13.*"),
    ] {
        let machine = Machine::new("9.0:2048", cuda);
        machine.install_toolkit(1108);
        machine.install_nvrtc(&format!("../index/nvidia/{}/lib", folders[0]), version);
        machine.install_cublas(&format!("../index/nvidia/{}/lib", folders[1]), version);
        let pip =
            format!(r#"[ "$*" = "install --upgrade --target $4 {wheels}" ]; mkdir -p "$4"; cp -r ../index/* "$4""#);
        machine.install_program("pip", &pip);
        let home = machine.work.path("../somebody's home");
        let variables = [("HOME", home.to_str().unwrap())];

        let first_line = |devices| machine.train(devices, &variables).stderr.lines().next().unwrap().to_owned();
        let line = first_line("");
        assert!(line.starts_with("device: cpu; cuda:0 (Emulated sm_90) cannot be used: NVRTC at "), "{line}");
        let [_, command, ""] = line.split('`').collect::<Vec<_>>()[..] else { panic!("{line}") };
        assert!(first_line("--device auto,auto").contains(command));

        assert!(machine.command("/bin/sh").args(["-c", command]).status().unwrap().success(), "{command}");
        assert_trained(machine.train("", &variables), "cuda:0", &[&format!("NVRTC {version} compiles")]);
    }
}

#[test]
fn a_driver_that_is_too_old_is_named_and_no_library_is_blamed() {
    let machine = Machine::new("8.0:2048", "11080");
    let error = machine.train("--device cuda", &[]).fails(2, "invalid", &["for CUDA 11.8", "525 or later"]);
    assert!(!error.to_string().contains("NVRTC"), "{error}");
}

#[test]
fn an_architecture_that_cannot_be_compiled_for_is_named() {
    let answer = Workdir::new().ask("doctor --compile sm_75,hopper");
    let details = answer.json["findings"].to_string();
    assert!(answer.code == 1 && details.contains("sm_80 or later") && details.contains("such as sm_80"), "{answer:?}");
}
