//! Tokens, tenants and addresses.

use serde_json::json;

use super::{HALF, SMALL, Server, add_tenant};
use crate::workdir::{Answer, Workdir};

#[test]
fn every_route_refuses_no_token_and_shows_nothing_to_another_tenant() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let owner = server.tenant("owner-secret", HALF);
    let other = server.user(&add_tenant(&work, "other", HALF));
    let ended =
        owner.submit_guest("--name secret --memory 80MiB", json!([["print", "secret"], ["write", "saves/secret"]]));
    owner.ended(ended);
    let running = owner.submit_idle_guest("--name secret");
    owner.ask("push train.yaml secret").ok();

    let document = owner.get("/openapi.json");
    let mut tried = 0;
    for (route, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            tried += 1;
            let takes_path = ["/v1/files", "/v1/listing", "/v1/download"].contains(&route.as_str());
            let paths = [
                "secret".to_owned(),
                format!("jobs/{ended}"),
                format!("jobs/{ended}/saves/secret"),
                "../../1/files/secret".to_owned(),
            ];
            for (path, id) in paths.iter().zip([ended, running, ended, running]) {
                let query = if takes_path { format!("?path={path}") } else { String::new() };
                let request = format!(
                    "{} {}{query}",
                    method.to_uppercase(),
                    route.replace("{id}", &id.to_string()).replace("{stream}", "stdout")
                );
                let ask = |token: &str| {
                    let form = "Content-Type: application/x-www-form-urlencoded\r\n";
                    server.user(token).http(&request, form, format!("token={token}&path={path}").as_bytes())
                };
                let is_public = ["/health", "/metrics"].contains(&route.as_str());
                for (status, text) in ["", "fthost_wrong", &owner.token[..40]].map(ask) {
                    assert!(
                        status == if is_public { 200 } else { 401 } && !text.contains("secret"),
                        "{request}: {text}"
                    );
                }
                let (status, text) = ask(&other.token);
                match (method.as_str(), takes_path || route.contains("{id}")) {
                    // The other tenant has now stored a file of its own. It is removed, so that it does not hide the
                    // next refusal.
                    ("put", _) if path == "secret" => _ = other.ask("rm secret").ok(),
                    (_, true) => assert!([400, 404].contains(&status), "{request}: {text}"),
                    (_, false) => assert!(!text.contains("secret"), "{request}: {text}"),
                }
            }
        }
    }
    assert_eq!(tried, 13);
    assert!(owner.job(running)["state"] == "running" && owner.pulled("secret") == work.read("train.yaml"));
    assert_eq!(owner.pulled(&format!("jobs/{ended}/saves/secret")), b"from the guest");

    let latest = |status: serde_json::Value| {
        status["devices"][0]["history"].as_array().unwrap().last().unwrap()["shares"].clone()
    };
    assert_eq!(other.get("/v1/status")["others_jobs"], json!({ "queued": 0, "running": 1 }));
    assert_eq!(latest(other.get("/v1/status")), json!([{ "tenant": null, "bytes": 160 << 20 }]));
    work.ask("tenant set other --state ../state --sees-names").ok();
    assert_eq!(latest(other.get("/v1/status"))[0]["tenant"], "owner-secret");
}

#[test]
fn tenants_change_while_the_server_runs_and_no_token_is_stored() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let first = server.tenant("nlp", "--memory 160MiB --running 0");
    let held = first.submit_idle_guest("");
    assert!(first.job(held)["waiting"].as_str().unwrap().contains("cap of 0 running jobs"));
    work.ask("tenant set nlp --state ../state --running 2").ok();
    first.wait_until(held, |job| job["state"] == "running");
    let [exact, elastic] = ["--memory 160MiB", ""].map(|flag| first.submit_idle_guest(flag));
    work.ask("tenant set nlp --state ../state --memory 100MiB").ok();
    first.wait_until(exact, |job| job["waiting"].as_str().unwrap().contains("your cap is 100 MiB"));
    first.ask(&format!("cancel {held}")).ok();
    assert_eq!(first.wait_until(elastic, |job| job["state"] == "running")["memory_bytes"], 100 << 20);

    let second = server.user(work.ask("tenant rotate nlp --state ../state").ok()["token"].as_str().unwrap());
    first.ask("ps").fails(2, "denied", &["token"]);
    assert_eq!(second.ask("ps").ok()["jobs"][2]["state"], "running");
    let listed = work.ask("tenant list --state ../state").ok();
    assert_eq!(json!([listed["tenants"][0]["name"], listed["tenants"][0]["caps"]["running"]]), json!(["nlp", 2]));
    for stored in work.listing("../state").into_values().chain([work.read("../server.log")]) {
        assert!(![&first, &second].iter().any(|user| String::from_utf8_lossy(&stored).contains(&user.token[7..])));
    }

    work.ask("tenant add nlp --state ../state --memory 1GiB").fails(2, "invalid", &["already"]);
    work.ask("tenant add a/b --state ../state --memory 1GiB").fails(2, "invalid", &["letters"]);
    work.ask("tenant list --state ../elsewhere").fails(2, "invalid", &["no server's database"]);
    work.ask("tenant remove nlp --state ../state").ok();
    second.ask("ps").fails(2, "denied", &["token"]);
    crate::processes::eventually("its job ends", || server.metric("fthost_reserved_bytes") == 0);
    let namesake = server.user(&add_tenant(&work, "nlp", HALF));
    assert_eq!(
        json!([namesake.ask("ps").ok()["jobs"], namesake.ask("ls").ok()["entries"]]),
        json!([[], [{ "name": "jobs", "bytes": null }]])
    );
    let log = String::from_utf8(work.read("../server.log")).unwrap();
    assert!(
        log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()) && log.contains("\"accepted\"")
    );
}

#[test]
fn another_address_than_loopback_needs_tls_or_a_proxy() {
    let work = Workdir::new();
    work.ask("serve --state ../state --listen 0.0.0.0:0").fails(2, "invalid", &["--tls-cert", "--behind-proxy"]);
    work.ask("serve --state ../state --tls-cert train.yaml --tls-key train.yaml").fails(2, "invalid", &["train.yaml"]);
    work.ask("serve --state ../state --listen 127.0.0.1:0 --device cpu --memory 999TiB").fails(
        2,
        "invalid",
        &["cannot be promised"],
    );
    work.ask("serve --state ../state --listen 127.0.0.1:0 --share ..").fails(2, "invalid", &["overlaps --state"]);

    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    assert!(work.command("/usr/bin/openssl").args(request.split_whitespace()).output().unwrap().status.success());
    let server = Server::start(&work, "--device cpu --tls-cert cert.pem --tls-key key.pem");
    let user = server.user(&add_tenant(&work, "nlp", HALF));
    user.ask("ps").fails(1, "failed", &["https://", "certificate"]);
    assert_eq!(Answer::of(user.fthost("ps --json").env("FTHOST_CA_CERT", "cert.pem")).ok()["jobs"], json!([]));
    work.ask("serve --state ../state --listen 127.0.0.1:0").fails(2, "invalid", &["another server"]);
}

#[test]
fn a_job_reads_only_its_own_folders_the_shared_ones_and_the_allowed_models() {
    let work = Workdir::new();
    work.write("../public/note", "shared");
    let server = Server::start(&work, &format!("{SMALL} --share models=../public --allow-model allowed/*"));
    let user = server.tenant("nlp", HALF);
    let neighbour = server.tenant("vision", HALF);
    neighbour.ask("push train.yaml theirs").ok();
    let theirs = work.path("../state/tenants/2/files/theirs").canonicalize().unwrap();
    let requests = json!([
        ["read", "models/note"],
        ["write", "models/note"],
        ["write", "data/new"],
        ["read", "theirs"],
        ["read", "../../2/files/theirs"],
        ["read", theirs],
        ["read", "saves/../../../../2/files/theirs"],
    ]);
    let shown = String::from_utf8(user.guest("--wait", requests).output().unwrap().stdout).unwrap();
    assert!(shown.starts_with("\"shared\"\n") && shown.matches("{\"error\"").count() == 6, "{shown}");

    user.ask(&format!("submit train.yaml model_name_or_path={}", work.path("model").display())).fails(
        2,
        "denied",
        &["may read only"],
    );
    user.ask("submit train.yaml model_name_or_path=other/model").fails(2, "denied", &["allowed/*", "--allow-model"]);
    user.ask("submit train.yaml model_name_or_path=allowed/model").fails(2, "invalid", &["HF_HUB_OFFLINE"]);
    std::fs::remove_dir_all(work.path("../public")).unwrap();
    user.ask("submit train.yaml --wait").ok();
}
