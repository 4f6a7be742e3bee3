//! `fthost new`, and the SDKs in the projects that it makes.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::workdir::{Answer, Workdir, config, repository};

#[test]
fn a_project_needs_a_plain_name_and_an_empty_folder() {
    let work = Workdir::new();
    assert_eq!(work.ask("new trials/my-sweep --lang python").ok()["guest"], "my-sweep.wasm");
    let files = work.listing("trials/my-sweep");
    assert!(
        [".gitignore", "Makefile", "README.md", "main.py", "sdk", "train.yaml"]
            .iter()
            .all(|name| files.contains_key(*name))
    );
    assert!(files.values().all(|text| !text.windows(2).any(|pair| pair == b"{{")));

    work.ask("new trials/my-sweep --lang c").fails(2, "invalid", &["not empty"]);
    work.ask("new a$(b)").fails(2, "invalid", &["letters, digits"]);
    work.ask("new train.yaml/inner").fails(2, "invalid", &["train.yaml"]);
    work.ask("new other --lang cobol").fails(2, "invalid", &["rust, python, js, c"]);
    assert!(work.listing("trials/my-sweep") == files && !work.path("other").exists());
}

#[test]
fn bash_completes_commands_and_flags() {
    let work = Workdir::new();
    work.write("fthost.bash", work.fthost("completions bash").output().unwrap().stdout);
    let script = r#"source fthost.bash; COMP_WORDS=(fthost "$@") COMP_CWORD=$#
        _fthost fthost "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo -n "${COMPREPLY[@]}""#;
    for (typed, offered) in [("p", "plan ps push pull"), ("run --guest", "--guest-memory"), ("tenant ro", "rotate")] {
        let mut bash = Command::new("bash");
        bash.current_dir(work.path(".")).args(["-c", script, "bash"]).args(typed.split(' '));
        assert_eq!(String::from_utf8(bash.output().unwrap().stdout).unwrap(), offered);
    }
}

/// Runs the project's guest, and returns its exit code, stdout and stderr.
fn run(work: &Workdir, argument: &str) -> (i32, String, String) {
    let output = work.fthost(&format!("run ../trial/trial.wasm -- {argument}")).output().unwrap();
    let shown = String::from_utf8(output.stdout.clone()).unwrap();
    let Answer { code, stderr, .. } = output.into();
    (code, shown, stderr)
}

fn in_project(work: &Workdir, command: &str) {
    let mut shell = Command::new("sh");
    let built =
        shell.args(["-c", command]).current_dir(work.path("../trial")).env_remove("CARGO_TARGET_DIR").output().unwrap();
    assert!(
        built.status.success(),
        "{}{}",
        String::from_utf8_lossy(&built.stdout),
        String::from_utf8_lossy(&built.stderr)
    );
}

/// Builds a new project, outside the checkout, and trains with it.
fn trains(language: &str) -> Workdir {
    let work = Workdir::new();
    work.ask(&format!("new ../trial --lang {language}")).ok();
    in_project(&work, "make");
    work.write("short.yaml", config(json!({})).to_string());
    let (code, shown, stderr) = run(&work, "short.yaml");
    let loss = work.ask("train short.yaml").ok()["train_loss"].as_f64().unwrap();
    assert!(code == 0 && shown.matches(&format!("loss {loss:.4}, ")).count() == 5, "{shown}{stderr}");
    assert_eq!(shown.matches(" 0 bytes held").count(), 5);

    work.write("wrong.yaml", config(json!({ "lora_rnak": 4 })).to_string());
    let (code, _, stderr) = run(&work, "wrong.yaml");
    assert!(code == 1 && stderr.contains("lora_rank"), "{stderr}");
    work
}

/// Makes the SDK's own test the project's main file.
fn passes_its_check(work: &Workdir, extension: &str) {
    let check = fs::read(repository().join(format!("tests/sdks/check.{extension}"))).unwrap();
    work.write(&format!("../trial/main.{extension}"), check);
    in_project(work, "make");
    let (code, shown, stderr) = run(work, "");
    assert!(code == 0 && shown.ends_with("ok\n"), "{shown}{stderr}");
    let (code, _, stderr) = run(work, "raise");
    assert!(code == 1 && stderr.contains("told to fail") && stderr.contains(&format!("main.{extension}")), "{stderr}");
    assert_eq!(run(work, "exit").0, 7);
}

#[test]
#[ignore = "it downloads tools; `make test-sdks` runs it"]
fn a_new_rust_project_builds_and_trains() {
    trains("rust");
}

#[test]
#[ignore = "it downloads tools; `make test-sdks` runs it"]
fn a_new_python_project_builds_and_trains() {
    passes_its_check(&trains("python"), "py");
}

#[test]
#[ignore = "it downloads tools; `make test-sdks` runs it"]
fn a_new_javascript_project_builds_and_trains() {
    let work = trains("js");
    work.write("../trial/check.js", fs::read(repository().join("tests/sdks/check.js")).unwrap());
    in_project(&work, "make check && npx tsc -p sdk/builder");
    passes_its_check(&work, "js");
}

#[test]
#[ignore = "it downloads tools; `make test-sdks` runs it"]
fn a_new_c_project_builds_and_trains() {
    passes_its_check(&trains("c"), "c");
}
