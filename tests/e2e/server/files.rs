//! A tenant's persistent folder, uploaded archives and the disk quota.

use serde_json::json;
use tar::{EntryType, Header};

use super::{HALF, SMALL, Server, add_tenant};
use crate::workdir::Workdir;

#[test]
fn folders_go_up_and_come_back_as_they_were() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.user(&add_tenant(&work, "nlp", HALF));
    let long = "é \"<\n".repeat(30);
    work.write(&format!("data/deep/{long}"), "odd");
    work.write("data/empty", "");
    std::os::unix::fs::symlink("../train.yaml", work.path("data/linked")).unwrap();
    user.ask("push data").ok();
    work.write("more/tiny.json", "replaced");
    user.ask("push more data").ok();
    user.ask("push train.yaml configs/").ok();
    assert_eq!(
        user.ask("ls configs").ok()["entries"],
        json!([{ "name": "train.yaml", "bytes": work.read("train.yaml").len() }])
    );

    user.ask("pull data").fails(2, "invalid", &["--force"]);
    user.ask("pull data copy").ok();
    work.write("data/tiny.json", "replaced");
    assert!(work.listing("copy") == work.listing("data") && work.listing("copy/deep") == work.listing("data/deep"));
    let head = user.http(&format!("GET /v1/files?path=data/deep/{}", "%C3%A9%20%22%3C%0A".repeat(30)), "", b"").1;
    assert!(head.contains("filename*=UTF-8''%C3%A9%20%22%3C%0A") && head.ends_with("odd"), "{head}");

    user.ask("push data jobs/1").fails(2, "invalid", &["results"]);
    user.ask("push data saves/data").fails(2, "invalid", &["results"]);
    user.ask("push more data/deep").ok();
    user.ask("pull data copy --force").ok();
    assert_eq!(work.read("copy/deep/tiny.json"), b"replaced");
    user.ask("rm .").fails(2, "invalid", &["name what"]);
    user.ask("rm data configs").ok();
    user.ask("ls data").fails(2, "invalid", &["no such file"]);
    assert_eq!(user.get("/v1/status")["account"]["disk_bytes"], 0);
}

fn entry(name: &str, kind: EntryType, size: u64, contents: &[u8]) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_link_name("..").unwrap();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    [header.as_bytes(), contents, &vec![0; contents.len().next_multiple_of(512) - contents.len()]].concat()
}

#[test]
fn a_hostile_or_broken_archive_is_refused_whole() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.user(&add_tenant(&work, "nlp", "--memory 160MiB --disk 1MiB"));
    let outside = work.path("../escaped").display().to_string();
    for (bad, status, cause) in [
        (entry("../../../escaped", EntryType::Regular, 1, b"x"), 400, "`..`"),
        (entry(&outside, EntryType::Regular, 1, b"x"), 400, "absolute"),
        (entry("up", EntryType::Symlink, 0, b""), 400, "a link"),
        (entry("up", EntryType::Link, 0, b""), 400, "a link"),
        (entry("pipe", EntryType::Fifo, 0, b""), 400, "special"),
        (entry(&"a/".repeat(40), EntryType::Directory, 0, b""), 400, "levels"),
        (entry("name", EntryType::GNULongName, 1 << 32, &[b'a'; 1 << 17]), 400, "too long"),
        (entry("short", EntryType::Regular, 9000, b"x"), 400, "cut short"),
        (entry("jobs/1", EntryType::Regular, 1, b"x"), 400, "results"),
        (vec![7; 512], 400, "damaged"),
        ((0..300).flat_map(|name| entry(&name.to_string(), EntryType::Regular, 0, b"")).collect(), 413, "quota"),
    ] {
        let archive = [entry("good", EntryType::Regular, 1, b"x"), bad].concat();
        let answer = user.http("PUT /v1/files", "Content-Type: application/x-tar\r\n", &archive);
        assert!(answer.0 == status && answer.1.contains(cause), "{cause}: {answer:?}");
        assert!(work.listing("../state/tenants/1/files").is_empty() && work.listing("../state/staging").is_empty());
    }
    assert!(!work.path("../escaped").exists());

    work.write("large/file", "");
    std::fs::File::create(work.path("large/file")).unwrap().set_len(1 << 40).unwrap();
    for command in ["push large", "push large/file", "submit train.yaml --dir large"] {
        user.ask(command).fails(2, "invalid", &["quota of 1 MiB"]);
    }
    assert_eq!(user.get("/v1/status")["account"]["disk_bytes"], 0);
}

#[test]
fn hard_links_in_a_tar_unpack_as_files_and_count_against_the_quota() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.user(&add_tenant(&work, "nlp", "--memory 160MiB --disk 1MiB"));
    let push = |names: &[&str]| {
        let archive = work.command("tar").args(["-c", "-C", "linked"]).args(names).output().unwrap().stdout;
        let mut listed = tar::Archive::new(&archive[..]);
        assert!(listed.entries().unwrap().any(|entry| entry.unwrap().header().entry_type() == EntryType::Link));
        user.http("PUT /v1/files?path=up", "Content-Type: application/x-tar\r\n", &archive)
    };
    let long = format!("deep/{}", "n".repeat(150));
    let contents = "row\n".repeat(40_000);
    work.write(&format!("linked/{long}"), &contents);
    let link =
        |name: &str| std::fs::hard_link(work.path("linked").join(&long), work.path("linked").join(name)).unwrap();
    link("second");
    link("deep/third");
    // The long name comes first, so that the links have a long target. It also comes twice.
    assert_eq!(push(&[&long, "."]).0, 204);
    for name in [&long, "second", "deep/third"] {
        assert!(user.pulled(&format!("up/{name}")) == contents.as_bytes(), "{name}");
    }

    user.ask("rm up").ok();
    (0..5).for_each(|number| link(&format!("more-{number}")));
    assert_eq!(push(&["."]).0, 413);
}

#[test]
fn links_that_a_guest_leaves_lead_nowhere() {
    let work = Workdir::new();
    let server = Server::start(&work, SMALL);
    let user = server.tenant("nlp", HALF);
    let requests = json!([
        ["write", "saves/real"],
        ["symlink", "../../../../..", "saves/up"],
        ["symlink", "real", "saves/near"],
        ["sleep"]
    ]);
    let id = user.submit_guest("", requests);
    crate::processes::eventually("the links are made", || {
        work.path("../state/tenants/1/results/1/saves/near").exists()
    });
    user.ask("rm jobs/1").fails(2, "invalid", &["cancel it first"]);
    user.ask(&format!("cancel {id}")).ok();
    for command in [
        "pull jobs/1/saves/up",
        "pull jobs/1/saves/up/fthost.sqlite",
        "ls jobs/1/saves/up/tenants",
        "rm jobs/1/saves/up/tenants",
    ] {
        assert_eq!(user.ask(command).code, 2, "{command}");
    }
    user.ask("pull jobs/1").ok();
    assert_eq!(work.listing("jobs/1/saves").into_keys().collect::<Vec<_>>(), ["real"]);
    user.ask("rm jobs/1").ok();
    assert!(user.ask("ps").ok()["jobs"] == json!([]) && work.listing("../state/tenants/1/private").is_empty());
}
