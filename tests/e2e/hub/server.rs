//! A server's jobs that name models and adapters on the hub.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use super::stand_in::Fault;
use super::{Lab, SHORT, assert_right};
use crate::workdir::Answer;

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn a_job_whose_model_passes_the_free_disk_is_refused_and_the_server_goes_on() {
    let lab = Lab::new();
    for name in ["lab/lora", "other/lora"] {
        lab.hub.publish(name, lab.work.listing("adapter"));
    }
    let token = lab.work.fthost("tenant add nlp --state ../state --memory 160MiB").output().unwrap().stdout;
    let token = String::from_utf8(token).unwrap();
    let flags = "--state ../state --threads 1 --device cpu --memory 320MiB --listen 127.0.0.1:0 --allow-model lab/*";
    let mut serve = lab.fthost(&format!("serve {flags}"));
    let mut server = Server(serve.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let greeting = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let submit = |adapter: &str| {
        let keys = SHORT.trim_end_matches("--threads 1");
        let mut command = lab.work.fthost(&format!(
            "submit train.yaml model_name_or_path=lab/tiny adapter_name_or_path={adapter} {keys} --dir data --wait --json"
        ));
        command.env("FTHOST_SERVER", greeting.trim_start_matches("listening on ")).env("FTHOST_TOKEN", token.trim());
        Answer::of(&mut command)
    };

    lab.hub.fail(|request| request.path.starts_with("/lab/tiny/").then_some(Fault::ClaimSize(1 << 60)));
    assert_eq!(submit("lab/lora").fails(1, "failed", &["lab/tiny: the download needs"])["reason"], "disk-full");
    assert!(lab.hub.take_range_starts("model.safetensors").is_empty());

    lab.hub.recover();
    submit("other/lora").fails(2, "denied", &["adapter_name_or_path", "--allow-model"]);
    assert!(lab.hub.take_requests().iter().all(|request| !request.path.contains("other/lora")));
    assert_right(submit("lab/lora"));
}
