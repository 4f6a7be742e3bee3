//! Models by name, from a stand-in for the hub on the loopback address.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use serde_json::json;

use crate::formats::in_pytorch_files;
use crate::train::losses;
use crate::workdir::{Answer, Workdir};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves the working folder's model, and its dataset, as `lab/tiny`. Returns its address, and the files asked for.
fn serve(work: &Workdir) -> (String, Receiver<String>) {
    let (listener, mut files, (asked, requests)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), work.listing("model"), channel());
    let siblings = ["README.md", "data/train.json", "data/test.json"].map(|name| json!({ "rfilename": name }));
    let listing = json!({ "id": "lab/tiny", "sha": COMMIT, "siblings": siblings });
    files.extend([
        ("main".into(), listing.to_string().into()),
        ("train.json".into(), Workdir::new().read("data/tiny.json")),
    ]);
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let [method, path, ..] = head[0].split(' ').collect::<Vec<_>>()[..] else { continue };
            let name = path.rsplit('/').next().unwrap();
            let _ = asked.send(name.to_owned());
            let found = files.get(name).filter(|_| path.contains("/lab/tiny/re"));
            let (status, body) = found.map_or(("404 Not Found", &[][..]), |body| ("200 OK", body));
            let headers = format!(
                "ETag: \"{name}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}\r\nConnection: close",
                body.len()
            );
            write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\n\r\n").unwrap();
            stream.write_all(if method == "GET" { body } else { &[] }).unwrap();
        }
    });
    (address, requests)
}

#[test]
fn a_named_model_is_downloaded_once_and_only_for_a_run_that_fits() {
    for work in [Workdir::new(), Workdir::of("llama3"), in_pytorch_files()] {
        let (address, requests) = serve(&work);
        let ask = |arguments: &str| {
            let mut command = work.fthost(&format!("{arguments} overwrite_output_dir=true --json"));
            command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &address).env("HF_HOME", work.path("../hub"));
            // The client wants the system's roots even for plain HTTP.
            command.envs(std::env::vars().filter(|(name, _)| name.starts_with("SSL_CERT_")));
            Answer::of(&mut command)
        };
        let named = "train.yaml model_name_or_path=lab/tiny";

        ask(&format!("plan {named}")).ok();
        ask(&format!("train {named} --memory 8MiB")).fails(3, "over-budget", &[]);
        ask(&format!("train {named} dataset=tyni")).fails(2, "invalid", &["tyni"]);
        assert!(requests.try_iter().all(|file| !file.contains("safetensors") && !file.contains(".bin")));

        let downloaded = losses(&ask(&format!("train {named}")).ok());
        assert_eq!(downloaded, losses(&work.train("output_dir=local").ok()));
        assert!(work.path(&format!("../hub/hub/models--lab--tiny/snapshots/{COMMIT}/config.json")).exists());
        assert!(requests.try_iter().count() > 0);
        assert_eq!(downloaded, losses(&ask(&format!("train {named} dataset=lab/tiny")).ok()));
        assert!(requests.try_iter().all(|file| ["main", "train.json"].contains(&file.as_str())));
        assert_eq!(downloaded, losses(&ask(&format!("train {named} dataset=lab/tiny")).ok()));
        assert_eq!(requests.try_iter().count(), 0);

        ask("train train.yaml model_name_or_path=lab/absent").fails(2, "invalid", &["lab/absent", "no such model"]);
        ask(&format!("train {named} model_revision=../../x")).fails(2, "invalid", &["model_revision"]);
    }
}

#[test]
fn a_hub_models_index_cannot_name_files_outside_it() {
    let work = Workdir::new();
    let cached = "../home/.cache/huggingface/hub/models--lab--tiny";
    work.write(&format!("{cached}/refs/main"), COMMIT);
    work.write(&format!("{cached}/snapshots/{COMMIT}/config.json"), work.read("model/config.json"));
    let index = serde_json::json!({ "weight_map": { "a": work.path("model/model.safetensors") } });
    work.write(&format!("{cached}/snapshots/{COMMIT}/model.safetensors.index.json"), index.to_string());
    work.train("model_name_or_path=lab/tiny").fails(2, "invalid", &["its index names the shard"]);
}

#[test]
fn an_uncached_model_is_refused_offline() {
    Workdir::new().train("model_name_or_path=lab/tiny").fails(2, "invalid", &["lab/tiny", "HF_HUB_OFFLINE"]);
}
