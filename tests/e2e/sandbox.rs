//! A guest cannot leave its sandbox: its time limit, its environment, the network and the granted folders.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::json;

use crate::guest::Guest;
use crate::processes::signal;
use crate::workdir::{Workdir, config};

#[test]
fn a_spinning_guest_is_stopped_by_the_timeout_and_by_ctrl_c() {
    let work = Workdir::new();
    let mut guest = Guest::start(&work, "");
    guest.ask(json!(["budget"]));
    guest.tell(json!(["spin"]));
    signal(guest.host(), Signal::INT);
    let (code, stderr) = guest.ended();
    assert!(code == Some(1) && stderr.contains("Ctrl-C"), "{stderr}");

    let mut guest = Guest::start(&work, "--timeout 3");
    guest.tell(json!(["spin"]));
    let (code, stderr) = guest.ended();
    assert!(code == Some(1) && stderr.contains("--timeout 3"), "{stderr}");
}

#[test]
fn a_guest_has_its_arguments_but_no_environment_and_no_network() {
    let work = Workdir::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut guest = Guest::start(&work, "-- --json two");
    assert_eq!(
        guest.ask(json!(["surroundings"])),
        json!({ "args": ["test-guest.wasm", "--json", "two"], "variables": 0 })
    );
    assert!(guest.ask(json!(["connect", listener.local_addr().unwrap()]))["error"].is_object());
}

/// Returns a working folder with a copy of itself, `outside`, beside it. The working folder has links into that copy.
fn with_an_outside() -> Workdir {
    let work = Workdir::new();
    assert!(work.command("/bin/cp").args(["-r", ".", "../outside"]).status().unwrap().success());
    fs::create_dir(work.path("saves")).unwrap();
    symlink("../outside", work.path("relative")).unwrap();
    symlink(work.path("../outside"), work.path("saves/absolute")).unwrap();
    work
}

#[test]
fn wasi_calls_cannot_leave_the_grants() {
    let work = with_an_outside();
    let inside = work.listing("");
    let outside = work.listing("../outside");
    let mut guest = Guest::start(&work, "");
    assert!(guest.ask(json!(["read", "train.yaml"])).is_string());
    assert!(guest.ask(json!(["read", work.path("train.yaml").canonicalize().unwrap()])).is_string());
    assert!(guest.ask(json!(["write", "saves/note"])).is_null());
    assert_eq!(work.read("saves/note"), b"from the guest");
    guest.ask(json!(["symlink", "../../outside", "saves/planted"]));

    let absolute = work.path("../outside").canonicalize().unwrap();
    for way_out in
        ["../outside", "saves/../../outside", "relative", "saves/absolute", "saves/planted", absolute.to_str().unwrap()]
    {
        for request in [json!(["read", format!("{way_out}/train.yaml")]), json!(["write", format!("{way_out}/note")])] {
            assert!(guest.ask(request.clone())["error"].is_object(), "{request}");
        }
    }
    for request in [
        json!(["write", "train.yaml"]),
        json!(["write", "saves/../note"]),
        json!(["hard_link", "train.yaml", "saves/linked"]),
        json!(["rename", "train.yaml", "saves/moved"]),
    ] {
        assert!(guest.ask(request.clone())["error"].is_object(), "{request}");
    }
    assert!(work.listing("") == inside && work.listing("../outside") == outside);
}

#[test]
fn paths_in_a_config_cannot_leave_the_grants() {
    let work = with_an_outside();
    work.edit_json("data/dataset_info.json", json!({ "escape": { "file_name": "../../outside/data/tiny.json" } }));
    for folder in ["linked", "indexed"] {
        work.write(&format!("{folder}/config.json"), work.read("model/config.json"));
    }
    symlink("../../outside/model/model.safetensors", work.path("linked/model.safetensors")).unwrap();
    work.write(
        "indexed/model.safetensors.index.json",
        r#"{"weight_map": {"a": "../../outside/model/model.safetensors"}}"#,
    );
    let outside = work.listing("../outside");

    let mut guest = Guest::start(&work, "");
    let mut attempts = vec![
        (json!({ "dataset": "escape" }), "--dir"),
        (json!({ "model_name_or_path": "linked" }), "--dir"),
        (json!({ "model_name_or_path": "indexed" }), "--dir"),
        (json!({ "output_dir": "data" }), "--write data"),
        (json!({ "output_dir": "saves/../out" }), "--write"),
    ];
    for way_out in
        ["../outside", "saves/../../outside", "relative", "saves/absolute", work.path("../outside").to_str().unwrap()]
    {
        for (key, name) in [
            ("model_name_or_path", "model"),
            ("adapter_name_or_path", "adapter"),
            ("dataset_dir", "data"),
            ("dataset", "data/tiny.json"),
        ] {
            attempts.push((json!({ key: format!("{way_out}/{name}") }), "--dir"));
        }
        attempts.push((json!({ "output_dir": format!("{way_out}/out") }), "--write"));
    }
    for (changes, flag) in attempts {
        let error = &guest.ask(json!(["run_exp", config(changes.clone())]))["error"];
        assert!(error["code"] == "denied" && error["message"].as_str().unwrap().contains(flag), "{changes}: {error}");
    }

    // Results replace links that were planted under their names, and do not write through them.
    fs::create_dir(work.path("saves/out")).unwrap();
    for name in ["trainer_log.jsonl", "adapter_model.safetensors", ".fthost-staging"] {
        symlink("../../../outside/train.yaml", work.path("saves/out").join(name)).unwrap();
    }
    assert_eq!(guest.ask(json!(["run_exp", config(json!({}))]))["steps"], 3);
    assert!(work.listing("../outside") == outside);
}

#[test]
fn granted_folders_are_found_by_the_same_path() {
    let work = with_an_outside();
    let results = work.path("..").canonicalize().unwrap().join("results");
    let mut guest = Guest::start(&work, &format!("--dir ../outside/ --write {}", results.display()));
    assert!(guest.ask(json!(["read", "../outside/train.yaml"])).is_string());
    assert!(guest.ask(json!(["write", "../outside/note"]))["error"].is_object());
    assert!(guest.ask(json!(["write", results.join("note")])).is_null());
    let changes = json!({ "model_name_or_path": "../outside/model", "output_dir": results.join("run") });
    assert_eq!(guest.ask(json!(["run_exp", config(changes)]))["steps"], 3);
    assert!(results.join("run/adapter_config.json").exists() && results.join("note").exists());
}
