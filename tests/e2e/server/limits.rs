//! Jobs and clients that take more than their share.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::json;

use super::{HALF, SMALL, Server, add_tenant, job_processes, read_response};
use crate::processes::eventually;
use crate::workdir::{Answer, Workdir};

#[test]
fn a_job_that_floods_its_log_or_fills_the_disk_is_stopped() {
    let work = Workdir::new();
    let server = Server::start(&work, &format!("{SMALL} --log-limit 1MiB"));
    let user = server.user(&add_tenant(&work, "nlp", "--memory 160MiB --disk 32MiB"));
    let flooded = user.guest("--wait", json!([["flood"]])).output().unwrap();
    assert!(
        flooded.stdout.len() <= (1 << 20) + 1
            && String::from_utf8(flooded.stderr).unwrap().contains("passed the limit of 1 MiB")
    );

    for (request, reason) in
        [(json!(["fill", true]), "quota"), (json!(["fill", false]), "quota"), (json!(["nest"]), "too-large")]
    {
        let id = user.submit_guest("", json!([request]));
        assert_eq!(user.ended(id)["error"]["reason"], reason, "{request}");
        if request[1] != true {
            Answer::of(&mut user.guest("--json", json!([]))).fails(2, "invalid", &["quota"]);
        }
        user.ask(&format!("rm jobs/{id}")).ok();
    }
    assert!(
        user.get("/v1/status")["account"]["disk_bytes"].as_u64() < Some(2 << 20) && job_processes(&work).is_empty()
    );
}

#[test]
fn a_run_outlasts_a_sibling_that_fills_the_disk_and_gets_room_that_is_granted_later() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.tenant("nlp", "--memory 160MiB --disk 64MiB");
    let run =
        user.submit_config("max_steps=1000000000 learning_rate=1e-6 save_strategy=no logging_steps=50 --memory 80MiB");
    let filler = user.submit_guest("--memory 1MiB", json!([["fill", false]]));
    assert_eq!(user.ended(filler)["error"]["reason"], "quota");
    let before = user.job(run)["disk_bytes"].as_u64().unwrap();
    user.wait_until(run, |job| job["disk_bytes"].as_u64().unwrap() > before + 8192 && job["state"] == "running");

    user.ask(&format!("rm jobs/{filler}")).ok();
    let filler = user.submit_guest("--memory 1MiB", json!([["sleep", 2], ["fill", false]]));
    work.ask("tenant set nlp --state ../state --disk 256MiB").ok();
    assert!(user.ended(filler)["disk_bytes"].as_u64() > Some(200 << 20));
}

#[test]
fn a_guest_that_is_costly_to_compile_is_stopped() {
    let work = Workdir::new();
    let server = Server::start(&work, &format!("{SMALL} --compile-seconds 1"));
    let function = format!(
        "(func (param i32) {})",
        "(if (local.get 0) (then (local.set 0 (i32.load (local.get 0)))))".repeat(100)
    );
    let module = format!(r#"(module (memory (export "memory") 1) (func (export "_start")) {})"#, function.repeat(8000));
    work.write("costly.wasm", wat::parse_str(module).unwrap());
    server.user(&add_tenant(&work, "nlp", HALF)).ask("submit costly.wasm --wait").fails(
        2,
        "invalid",
        &["compiling", "1 s of processor time"],
    );
}

#[test]
fn clients_that_stall_are_dropped_and_hold_up_no_one_else() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let slow = server.user(&add_tenant(&work, "slow", HALF));
    let other = server.tenant("other", HALF);
    work.write("large", vec![0; 32 << 20]);
    slow.ask("push large").ok();

    let mut silent = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    silent.write_all(b"GET /hea").unwrap();
    let mut download = slow.connect("GET /v1/files?path=large", "", 0);
    download.read_exact(&mut [0; 12]).unwrap();
    let uploads = [(); 15].map(|()| slow.connect("PUT /v1/files?path=never", "", 1000));
    eventually("the uploads begin", || work.listing("../state/staging").len() == 15);
    slow.ask("push train.yaml").fails(1, "failed", &["16 transfers"]);
    other.ask("submit train.yaml --wait").ok();

    for (status, text) in uploads.map(read_response) {
        assert!(status == 400 && text.contains("stalled"), "{text}");
    }
    assert_ne!(read_response(silent).0, 200);
    let holds_file = || {
        std::fs::read_dir(format!("/proc/{}/fd", server.process.id()))
            .unwrap()
            .flatten()
            .any(|fd| fd.path().read_link().is_ok_and(|path| path.ends_with("large")))
    };
    eventually("the download is dropped", || !holds_file());
    slow.ask("ls never").fails(2, "invalid", &["no such file"]);
    slow.ask("push train.yaml").ok();
}
