//! The cache that fthost shares with Python's `huggingface_hub` and with its own earlier releases.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use super::stand_in::{COMMIT, Fault, etag};
use super::{Lab, MODEL_CACHE, TEMPLATE, WEIGHTS, assert_right};
use crate::workdir::Answer;

const ERROR_BODY: &str = r#"{"error": "Too Many Requests"}"#;

/// Caches the model as other clients do: blobs, links to them, and a ref. `left_out` is not downloaded.
fn cache_as_another_client(lab: &Lab, left_out: &str) {
    lab.work.write(&format!("{MODEL_CACHE}/refs/main"), COMMIT);
    fs::create_dir_all(lab.cached("")).unwrap();
    for (file, contents) in lab.work.listing("model").into_iter().filter(|(file, _)| file != left_out) {
        let blob = format!("blobs/{}", etag(&file, &contents));
        lab.work.write(&format!("{MODEL_CACHE}/{blob}"), contents);
        symlink(format!("../../{blob}"), lab.cached(&file)).unwrap();
    }
}

#[test]
fn a_download_is_laid_out_as_python_expects() {
    let lab = Lab::new();
    assert_right(lab.train());
    assert_eq!(lab.work.read(&format!("{MODEL_CACHE}/refs/main")), COMMIT.as_bytes());
    for (file, contents) in lab.work.listing("model") {
        let target = fs::read_link(lab.cached(&file)).unwrap();
        assert_eq!(target.to_str().unwrap(), format!("../../blobs/{}", etag(&file, &contents)));
    }
    assert!(lab.work.path(&format!("{MODEL_CACHE}/.no_exist/{COMMIT}/generation_config.json")).exists());
    assert!(!assert_right(lab.train_offline()).contains("lab/tiny"));
}

#[test]
fn another_clients_whole_cache_is_used_offline_and_never_downloaded_again() {
    let lab = Lab::new();
    cache_as_another_client(&lab, "");
    assert_right(lab.train_offline());
    assert_right(lab.train());
    assert!(lab.hub.take_requests().iter().all(|request| request.method == "HEAD" || request.path.contains("/api/")));

    // After `hf download`, Python's listing says which files there are, so nothing is left to ask or to doubt.
    let lab = Lab::new();
    cache_as_another_client(&lab, "");
    let files: serde_json::Map<_, _> = lab.work.listing("model").into_keys().map(|file| (file, json!({}))).collect();
    let tree = json!({ "format_version": 1, "files": files });
    lab.work.write(&format!("{MODEL_CACHE}/trees/{COMMIT}.json"), tree.to_string());
    assert!(!assert_right(lab.train_offline()).contains("lab/tiny"));
    assert_right(lab.train());
    assert!(lab.hub.take_requests().is_empty());
}

#[test]
fn a_whole_cache_is_used_when_the_hub_cannot_be_reached() {
    let lab = Lab::new();
    cache_as_another_client(&lab, "");
    // This listener hangs up before the TLS handshake, so no connection is ever made.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("https://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let train = || Answer::of(lab.training().env("HF_ENDPOINT", &endpoint));
    assert!(assert_right(train()).contains("the hub cannot be reached"));

    fs::remove_dir_all(lab.work.path(MODEL_CACHE)).unwrap();
    assert_eq!(train().fails(1, "failed", &["cannot be reached", "HF_ENDPOINT"])["reason"], "hub");
}

#[test]
fn a_poisoned_file_is_refused_offline_and_repaired_online() {
    for file in ["config.json", "tokenizer_config.json", TEMPLATE, WEIGHTS] {
        let lab = Lab::new();
        cache_as_another_client(&lab, "");
        fs::write(lab.cached(file), ERROR_BODY).unwrap();
        lab.train_offline().fails(2, "invalid", &[file, "does not match its hash"]);

        // A repair that fails must not leave a cache that looks whole.
        lab.hub.fail_downloads(file, usize::MAX, Fault::Status(503));
        lab.train().fails(1, "failed", &[file, "503"]);
        lab.train_offline().fails(2, "invalid", &[file, "is missing"]);

        lab.hub.recover();
        assert_right(lab.train());
        assert!(fs::read(lab.cached(file)).unwrap() == lab.work.read(&format!("model/{file}")));
        assert_eq!(lab.work.read(&format!("{MODEL_CACHE}/fthost/damaged/{COMMIT}/{file}")), ERROR_BODY.as_bytes());
    }
}

#[test]
fn weights_that_change_after_they_were_verified_are_repaired() {
    let lab = Lab::new();
    assert_right(lab.train());
    let mut weights = fs::read(lab.cached(WEIGHTS)).unwrap();
    let size = weights.len();
    weights[size / 2..].fill(0);
    fs::write(lab.cached(WEIGHTS), weights).unwrap();
    assert!(assert_right(lab.train()).contains("the cached model.safetensors is not the hub's file"));
}

#[test]
fn a_poisoned_file_in_a_cache_without_links_is_repaired() {
    let lab = Lab::new();
    cache_as_another_client(&lab, TEMPLATE);
    fs::write(lab.cached(TEMPLATE), ERROR_BODY).unwrap();
    assert_right(lab.train());
}

#[test]
fn a_cache_that_stopped_before_the_chat_template_is_completed() {
    let lab = Lab::new();
    cache_as_another_client(&lab, TEMPLATE);
    let offline = lab.train_offline();
    assert!(offline.stderr.contains("the cache lacks") && offline.stderr.contains(TEMPLATE), "{offline:?}");
    lab.hub.fail(|_| Some(Fault::Status(503)));
    lab.train().fails(1, "failed", &["503"]);

    // The listing also overrules a wrong mark that the file does not exist.
    lab.work.write(&format!("{MODEL_CACHE}/.no_exist/{COMMIT}/{TEMPLATE}"), "");
    lab.hub.recover();
    assert_right(lab.train());
}
