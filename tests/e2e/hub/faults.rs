//! A hub that misbehaves, a disk that is too small, and a download that is interrupted.

use std::fs::{self, File};
use std::process::Stdio;

use rustix::process::Signal;

use super::stand_in::{Fault, etag};
use super::{Lab, MODEL_CACHE, RIGHT_LOSSES, SHORT, TEMPLATE, WEIGHTS, assert_right};
use crate::processes::{eventually, signal};
use crate::train::losses;
use crate::workdir::{Answer, Workdir};

/// For each request of a first download, the hub fails that request and all later ones with `fault`.
fn fail_every_request_in_turn(fault: impl Fn(usize) -> Fault + Sync) {
    let clean = Lab::new();
    assert_right(clean.train());
    let requests = clean.hub.take_requests();
    assert!(requests.last().unwrap().downloads(WEIGHTS));

    // Most of each case is the client's backoff, so the cases run side by side.
    std::thread::scope(|scope| {
        for first in &requests {
            let number = first.number;
            let fault = fault(first.number);
            scope.spawn(move || {
                let lab = Lab::new();
                lab.hub.fail(move |request| (request.number >= number).then_some(fault));
                let failed = lab.train();
                assert!([1, 2].contains(&failed.code), "{fault:?} at {first:?}: {failed:?}");
                lab.train_offline().fails(2, "invalid", &["HF_HUB_OFFLINE"]);

                lab.hub.recover();
                assert_right(lab.train());
                assert!(lab.partial_sizes().is_empty());
                for (file, contents) in lab.work.listing("model") {
                    assert!(fs::read(lab.cached(&file)).unwrap() == contents, "{file}, after {fault:?} at {first:?}");
                }
            });
        }
    });
}

#[test]
fn after_a_failing_status_on_any_request_the_next_run_gives_the_right_loss() {
    // Without its template the model trains to another loss, so a template that was lost would show.
    let lab = Lab::new();
    fs::remove_file(lab.work.path(&format!("model/{TEMPLATE}"))).unwrap();
    assert_ne!(losses(&lab.work.train(SHORT).ok()), *RIGHT_LOSSES);

    fail_every_request_in_turn(|number| Fault::Status([429, 500, 503][number % 3]));
    fail_every_request_in_turn(|_| Fault::Status(403));
    fail_every_request_in_turn(|_| Fault::Status(404));
}

#[test]
fn after_a_cut_connection_on_any_request_the_next_run_gives_the_right_loss() {
    fail_every_request_in_turn(|_| Fault::Cut);
}

#[test]
fn one_run_outlasts_a_hub_that_fails_each_request_once() {
    for fault in [Fault::Status(429), Fault::Cut] {
        let lab = Lab::new();
        let mut seen = std::collections::BTreeSet::new();
        lab.hub.fail(move |request| {
            seen.insert((request.method.clone(), request.path.clone(), request.is_to_storage)).then_some(fault)
        });
        assert_right(lab.train());
    }
}

#[test]
fn a_dropped_or_stalled_connection_resumes_where_it_stopped() {
    let lab = Lab::new();
    let size = lab.weights_size();
    // Each connection brings half of what is left, and there are more of them than there are retries.
    lab.hub.fail_downloads(WEIGHTS, 7, Fault::Cut);
    assert_right(lab.train());
    let expected: Vec<_> = std::iter::successors(Some(0), |start| Some(start + (size - start) / 2)).take(8).collect();
    assert_eq!(lab.hub.take_range_starts(WEIGHTS), expected);

    let lab = Lab::new();
    lab.hub.fail_downloads(WEIGHTS, 1, Fault::Stall);
    assert_right(Answer::of(lab.training().env("HF_HUB_DOWNLOAD_TIMEOUT", "2")));
    assert_eq!(lab.hub.take_range_starts(WEIGHTS).last(), Some(&(size / 2)));
}

#[test]
fn a_server_that_ignores_or_refuses_a_range_still_gives_the_whole_file() {
    for answer_to_range in [Fault::IgnoreRange, Fault::Status(416)] {
        let lab = Lab::new();
        let mut faults = [Fault::Cut, answer_to_range].into_iter();
        lab.hub.fail(move |request| request.downloads(WEIGHTS).then(|| faults.next()).flatten());
        assert_right(lab.train());
        let restart = matches!(answer_to_range, Fault::Status(_)).then_some(0);
        let expected: Vec<_> = [0, lab.weights_size() / 2].into_iter().chain(restart).collect();
        assert_eq!(lab.hub.take_range_starts(WEIGHTS), expected);
    }
}

#[test]
fn a_file_of_the_wrong_size_or_hash_is_never_cached() {
    let cases = [(Fault::FlipByte, "have the hash"), (Fault::ShortBody, "bytes for a file"), (Fault::LongBody, "more")];
    std::thread::scope(|scope| {
        for (fault, cause) in cases {
            for file in [TEMPLATE, WEIGHTS] {
                scope.spawn(move || {
                    let lab = Lab::new();
                    lab.hub.fail_downloads(file, usize::MAX, fault);
                    lab.train().fails(1, "failed", &[file, cause]);
                    assert!(!lab.cached(file).exists());
                    lab.hub.fail_downloads(file, 1, fault);
                    assert_right(lab.train());
                });
            }
        }
    });
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_too_long() {
    let lab = Lab::new();
    lab.hub.fail_downloads(TEMPLATE, 1, Fault::RetryAfter(86400));
    lab.train().fails(1, "failed", &["429", "a wait of 86400 s"]);
    assert_eq!(lab.hub.take_range_starts(TEMPLATE).len(), 1);
    lab.hub.fail_downloads(TEMPLATE, 1, Fault::RetryAfter(1));
    assert!(assert_right(lab.train()).contains("waiting 1 s"));
}

#[test]
fn a_mirror_with_no_listing_and_no_hashes_still_serves_a_model() {
    let lab = Lab::new();
    lab.hub.fail(|request| match request.path.rsplit('/').next().unwrap() {
        _ if request.path.starts_with("/api/") => Some(Fault::Status(404)),
        TEMPLATE => Some(Fault::Etag("v1-template")),
        WEIGHTS => Some(Fault::Etag("v1-weights")),
        _ => None,
    });
    assert!(assert_right(lab.train()).contains("does not list its files"));
    assert_right(lab.train_offline());
}

#[test]
fn shards_that_together_pass_the_free_disk_are_refused_before_any_is_downloaded() {
    let lab = Lab::of(Workdir::of("llama3"));
    let disk = rustix::fs::statvfs(lab.work.path("")).unwrap();
    let most_of_it = disk.f_bavail * disk.f_frsize / 4 * 3;
    lab.hub.fail(move |_| Some(Fault::ClaimSize(most_of_it)));
    let error = lab.train().fails(1, "failed", &["lab/tiny: the download needs", "HF_HUB_CACHE"]);
    assert_eq!(error["reason"], "disk-full");
    assert!(lab.hub.take_requests().iter().all(|request| !request.is_to_storage));
    assert!(lab.partial_sizes().is_empty());
}

#[test]
fn a_download_that_is_interrupted_or_killed_is_resumed_by_the_next_run() {
    for stop in [Signal::INT, Signal::KILL] {
        let lab = Lab::new();
        let half = lab.weights_size() / 2;
        lab.hub.fail_downloads(WEIGHTS, 1, Fault::Stall);
        let mut training = lab.training();
        training.env("HF_HUB_DOWNLOAD_TIMEOUT", "300").stdout(Stdio::null()).stderr(Stdio::null());
        let mut run = training.spawn().unwrap();
        eventually("half of the weights arrive", || lab.partial_sizes() == [half]);
        signal(run.id(), stop);
        assert!(!run.wait().unwrap().success());

        // This partial file is of a commit that no run asks for any more.
        lab.work.write(&format!("{MODEL_CACHE}/blobs/{}.incomplete", "a".repeat(64)), "old");
        assert_right(lab.train());
        assert_eq!(lab.hub.take_range_starts(WEIGHTS), [0, half]);
        assert!(lab.partial_sizes().is_empty());
    }
}

#[test]
fn a_partial_file_with_wrong_bytes_is_downloaded_again() {
    let lab = Lab::new();
    let blob = etag(WEIGHTS, &lab.work.read(&format!("model/{WEIGHTS}")));
    lab.work.write(&format!("{MODEL_CACHE}/blobs/{blob}.incomplete"), "Too Many Requests");
    assert_right(lab.train());
    assert_eq!(lab.hub.take_range_starts(WEIGHTS), [17, 0]);
}

#[test]
fn a_run_waits_for_another_process_that_downloads_the_same_file() {
    let lab = Lab::new();
    let weights = lab.work.read(&format!("model/{WEIGHTS}"));
    let blob = etag(WEIGHTS, &weights);
    let lock_path = format!("../hub/hub/.locks/models--lab--tiny/{blob}.lock");
    lab.work.write(&lock_path, "");
    let lock = File::open(lab.work.path(&lock_path)).unwrap();
    lock.lock().unwrap();

    let log = File::create(lab.work.path("log")).unwrap();
    let run = lab.training().stdout(Stdio::piped()).stderr(log).spawn().unwrap();
    eventually("it says why it waits", || String::from_utf8_lossy(&lab.work.read("log")).contains("another process"));
    lab.work.write(&format!("{MODEL_CACHE}/blobs/{blob}"), weights);
    lock.unlock().unwrap();
    assert_right(run.wait_with_output().unwrap().into());
    assert!(lab.hub.take_range_starts(WEIGHTS).is_empty());
}
