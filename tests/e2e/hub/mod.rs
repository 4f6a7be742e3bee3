//! Models, adapters and datasets by name, from a stand-in for the hub.

mod cache;
mod datasets;
mod faults;
mod preference;
mod server;
mod stand_in;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::json;
use stand_in::{COMMIT, Contents, Fault, StandIn};

use crate::formats::in_pytorch_files;
use crate::train::losses;
use crate::workdir::{Answer, Workdir};

const WEIGHTS: &str = "model.safetensors";
const TEMPLATE: &str = "chat_template.jinja";
const MODEL_CACHE: &str = "../hub/hub/models--lab--tiny";
/// The keys of a short run. It uses the model's own template, so its loss shows whether the template was downloaded.
const SHORT: &str = "template=null max_steps=1 warmup_steps=0 --threads 1";

/// The losses of the short run on the model's folder.
static RIGHT_LOSSES: LazyLock<Vec<f64>> = LazyLock::new(|| losses(&with_template_file().train(SHORT).ok()));

/// Returns a working folder whose model has its chat template in a file of its own.
fn with_template_file() -> Workdir {
    let work = Workdir::new();
    let mut config = work.json("model/tokenizer_config.json");
    let template = config.as_object_mut().unwrap().remove("chat_template").unwrap();
    work.write(&format!("model/{TEMPLATE}"), template.as_str().unwrap());
    work.write("model/tokenizer_config.json", config.to_string());
    work
}

/// A working folder, and a stand-in hub that serves its model as `lab/tiny`.
struct Lab {
    work: Workdir,
    hub: StandIn,
}

impl Lab {
    fn new() -> Self {
        Self::of(with_template_file())
    }

    fn of(work: Workdir) -> Self {
        let hub = StandIn::start();
        hub.publish("lab/tiny", work.listing("model"));
        Self { work, hub }
    }

    /// Publishes the model again, with `more` files.
    fn add_to_model(&self, more: &[(&str, &str)]) {
        self.hub.publish("lab/tiny", self.work.listing("model").into_iter().chain(contents(more)).collect());
    }

    fn fthost(&self, arguments: &str) -> Command {
        let mut command = self.work.fthost(arguments);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.hub.address);
        command.env("HF_HOME", self.work.path("../hub"));
        // The client wants the system's roots even for plain HTTP.
        command.envs(std::env::vars().filter(|(name, _)| name.starts_with("SSL_CERT_")));
        command
    }

    fn ask(&self, arguments: &str) -> Answer {
        Answer::of(&mut self.fthost(&format!("{arguments} overwrite_output_dir=true --json")))
    }

    /// Prepares the command for the short run on the hub's model.
    fn training(&self) -> Command {
        self.fthost(&format!("train train.yaml model_name_or_path=lab/tiny overwrite_output_dir=true {SHORT} --json"))
    }

    fn train(&self) -> Answer {
        Answer::of(&mut self.training())
    }

    fn train_offline(&self) -> Answer {
        Answer::of(self.training().env("HF_HUB_OFFLINE", "1"))
    }

    /// Returns the path of one of the model's files in the hub cache.
    fn cached(&self, file: &str) -> PathBuf {
        self.work.path(&format!("{MODEL_CACHE}/snapshots/{COMMIT}/{file}"))
    }

    /// The sizes of the model's partial files.
    fn partial_sizes(&self) -> Vec<usize> {
        let entries = fs::read_dir(self.work.path(&format!("{MODEL_CACHE}/blobs"))).into_iter().flatten().flatten();
        let partials = entries.filter(|entry| entry.file_name().to_str().unwrap().ends_with(".incomplete"));
        partials.filter_map(|entry| Some(entry.metadata().ok()?.len() as usize)).collect()
    }

    fn weights_size(&self) -> usize {
        self.work.read(&format!("model/{WEIGHTS}")).len()
    }
}

fn contents(files: &[(&str, &str)]) -> Contents {
    files.iter().map(|(name, text)| ((*name).to_owned(), text.as_bytes().to_vec())).collect()
}

/// Checks that the short run gave the right loss, and returns what it printed.
#[track_caller]
fn assert_right(answer: Answer) -> String {
    let stderr = answer.stderr.clone();
    assert_eq!(losses(&answer.ok()), *RIGHT_LOSSES, "{stderr}");
    stderr
}

#[test]
fn a_named_model_is_downloaded_once_and_only_for_a_run_that_fits() {
    for work in [Workdir::new(), Workdir::of("llama3"), Workdir::of("qwen3_bnb"), in_pytorch_files()] {
        let lab = Lab::of(work);
        let named = "train.yaml model_name_or_path=lab/tiny";

        lab.ask(&format!("plan {named}")).ok();
        lab.ask(&format!("train {named} --memory 8MiB")).fails(3, "over-budget", &[]);
        lab.ask(&format!("train {named} dataset=tyni")).fails(2, "invalid", &["tyni"]);
        let mut paths = lab.hub.take_requests().into_iter().map(|request| request.path);
        assert!(paths.all(|path| !path.contains("safetensors") && !path.contains(".bin")));

        let downloaded = losses(&lab.ask(&format!("train {named}")).ok());
        assert_eq!(downloaded, losses(&lab.work.train("output_dir=local").ok()));
        assert!(!lab.hub.take_requests().is_empty());
        assert_eq!(downloaded, losses(&lab.ask(&format!("train {named}")).ok()));
        assert_eq!(downloaded, losses(&lab.ask(&format!("train {named} model_revision={COMMIT}")).ok()));
        assert!(lab.hub.take_requests().is_empty());

        lab.ask("train train.yaml model_name_or_path=lab/absent").fails(2, "invalid", &["lab/absent", "no such model"]);
        lab.ask(&format!("train {named} model_revision=../../x")).fails(2, "invalid", &["model_revision"]);
    }
}

#[test]
fn a_hub_models_index_cannot_name_files_outside_it() {
    let lab = Lab::of(Workdir::of("llama3"));
    let index = json!({ "weight_map": { "a": lab.work.path("model/model-00001-of-00002.safetensors") } }).to_string();
    lab.add_to_model(&[("model.safetensors.index.json", &index)]);
    lab.train().fails(2, "invalid", &["its index names the shard"]);
    lab.train_offline().fails(2, "invalid", &["its index names the shard"]);
}

#[test]
fn weights_that_the_config_names_or_that_are_the_only_variant_are_downloaded() {
    for (file, keys) in [
        ("own/w.safetensors", json!({ "transformers_weights": "own/w.safetensors" })),
        ("model.fp16.safetensors", json!({})),
    ] {
        let lab = Lab::new();
        lab.work.edit_json("model/config.json", keys);
        let mut files = lab.work.listing("model");
        let weights = files.remove(WEIGHTS).unwrap();
        files.insert(file.to_owned(), weights.clone());
        lab.hub.publish("lab/tiny", files);
        let answer = lab.train();
        assert!(fs::read(lab.cached(file)).is_ok_and(|cached| cached == weights), "{answer:?}");
        assert_right(answer);
    }
}

#[test]
fn an_uncached_model_is_refused_offline() {
    Workdir::new().train("model_name_or_path=lab/tiny").fails(2, "invalid", &["lab/tiny", "HF_HUB_OFFLINE"]);
}

#[test]
fn a_models_code_is_exported_and_its_further_templates_are_downloaded() {
    let lab = Lab::of(in_pytorch_files());
    let template = "additional_chat_templates/rag.jinja";
    lab.add_to_model(&[
        ("modeling_chatglm.py", "import torch"),
        (template, "{{ messages }}"),
        ("tools/convert.py", ""),
    ]);
    lab.ask("export train.yaml model_name_or_path=lab/tiny adapter_name_or_path=adapter export_dir=merged").ok();
    assert_eq!(lab.work.read("merged/modeling_chatglm.py"), b"import torch");
    assert_eq!(fs::read(lab.cached(template)).unwrap(), b"{{ messages }}");
    assert!(!lab.cached("tools/convert.py").exists());
}

#[test]
fn a_multimodal_models_processor_comes_with_its_weights_and_is_exported_offline() {
    let lab = Lab::of(Workdir::of("qwen3_vl"));
    let named = "train.yaml model_name_or_path=lab/tiny";
    let export_offline = || {
        let mut export = lab.fthost(&format!("export {named} export_dir=merged --json"));
        Answer::of(export.env("HF_HUB_OFFLINE", "1"))
    };
    lab.train().ok();
    export_offline().ok();
    for file in ["preprocessor_config.json", "video_preprocessor_config.json", "chat_template.json"] {
        assert_eq!(lab.work.read(&format!("merged/{file}")), lab.work.read(&format!("model/{file}")));
    }

    // Only an export fails for lack of one of these files.
    fs::remove_file(lab.cached("preprocessor_config.json")).unwrap();
    assert!(lab.train_offline().ok()["notices"].to_string().contains("Only an export needs"));
    export_offline().fails(2, "invalid", &["preprocessor_config.json", "One run with the hub"]);
    lab.ask(&format!("export {named} export_dir=again")).ok();
    assert!(lab.work.path("again/preprocessor_config.json").exists());
}

#[test]
fn an_adapter_is_named_on_the_hub_with_the_files_it_was_saved_with() {
    let lab = Lab::new();
    lab.work.train("output_dir=saved").ok();
    lab.hub.publish("lab/lora", lab.work.listing("saved"));
    let local = losses(&lab.ask(&format!("train train.yaml adapter_name_or_path=saved {SHORT}")).ok());
    assert_ne!(local, *RIGHT_LOSSES);
    assert_eq!(losses(&lab.ask(&format!("train train.yaml adapter_name_or_path=lab/lora {SHORT}")).ok()), local);
    let cached = lab.work.listing(&format!("../hub/hub/models--lab--lora/snapshots/{COMMIT}"));
    for file in ["adapter_config.json", "adapter_model.safetensors", "fthost.json", "tokenizer.json"] {
        assert_eq!(cached[file], lab.work.read(&format!("saved/{file}")));
    }

    lab.hub.take_requests();
    lab.ask("export train.yaml adapter_name_or_path=lab/lora export_dir=named").ok();
    lab.ask("export train.yaml adapter_name_or_path=saved export_dir=local").ok();
    assert!(lab.work.read("named/model.safetensors") == lab.work.read("local/model.safetensors"));
    assert!(lab.hub.take_requests().is_empty());
    lab.ask("train train.yaml adapter_name_or_path=lab/tiny").fails(2, "invalid", &["no adapter_config.json"]);
}

#[test]
fn a_gated_models_refusal_names_its_licence_and_the_token() {
    let lab = Lab::new();
    lab.hub.fail(|request| request.path.contains("/resolve/").then_some(Fault::Status(403)));
    let licence = format!("accept its licence at {}/lab/tiny", lab.hub.address);
    lab.train().fails(2, "invalid", &[&licence, "HF_TOKEN"]);
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_the_host_that_it_redirects_to() {
    let lab = Lab::new();
    lab.work.write("../hub/token", "hf_saved\n");
    assert_right(Answer::of(lab.training().env("HF_HUB_DISABLE_XET", "1")));
    let requests = lab.hub.take_requests();
    assert!(requests.iter().any(|request| request.is_to_storage));
    for request in requests {
        assert_eq!(request.authorization.as_deref(), (!request.is_to_storage).then_some("Bearer hf_saved"));
    }
}

#[test]
fn a_name_from_the_hub_cannot_lead_out_of_the_cache() {
    let lab = Lab::new();
    let outside = lab.work.path("escaped.py").display().to_string();
    for name in ["../../../../escaped.py", "additional_chat_templates/../../escaped.jinja", &outside] {
        lab.add_to_model(&[(name, "text")]);
        lab.train().fails(1, "failed", &["lists the file", name]);
    }
    lab.add_to_model(&[]);
    lab.hub.fail(|_| Some(Fault::Etag("../../../escaped")));
    lab.train().fails(1, "failed", &["no usable ETag"]);
    assert!(lab.hub.take_requests().iter().all(|request| request.method == "HEAD" || request.path.contains("/api/")));
}
