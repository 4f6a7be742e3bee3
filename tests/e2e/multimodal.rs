//! Multimodal models, of which only the text model is loaded: their files, their adapters and their exports.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::budget::bytes;
use crate::export::eval_loss;
use crate::tensors::{Stored, Tensors, read, write};
use crate::train::{ADAPTER, losses};
use crate::workdir::{Workdir, merged, notices, repository};

/// The folders in `tests/reference` that `make_multimodal.py` writes.
const WRAPPERS: [&str; 5] = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "mistral3", "mistral3_ministral3"];
const WEIGHTS: &str = "model/model.safetensors";
const REFERENCE_ADAPTER: &str = "adapter/adapter_model.safetensors";
const MERGED_ALONE: &str = "model_name_or_path=merged adapter_name_or_path=null";

/// Reads all the shards in a folder.
fn read_shards(work: &Workdir, folder: &str) -> Tensors {
    let shards = work.listing(folder).into_keys().filter(|file| file.ends_with(".safetensors"));
    shards.flat_map(|file| read(work, &format!("{folder}/{file}"))).collect()
}

/// Adds tensors with these names, types and shapes to a file. Their bytes count upwards.
fn add(work: &Workdir, path: &str, more: &[(&str, Dtype, &[usize])]) {
    let mut tensors = read(work, path);
    for &(name, dtype, shape) in more {
        let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let bytes = (0..len).map(|index| (index % 251) as u8).collect();
        tensors.insert(name.to_owned(), Stored { dtype, shape: shape.to_vec(), bytes });
    }
    write(work, path, &tensors);
}

/// Makes each of the `replacements` in the names of a file's tensors. They must change some name.
fn rename(work: &Workdir, path: &str, replacements: &[(&str, &str)]) {
    let renamed = |name: String| replacements.iter().fold(name, |name, (from, to)| name.replace(from, to));
    let before = read(work, path);
    let after: Tensors = before.clone().into_iter().map(|(name, tensor)| (renamed(name), tensor)).collect();
    assert!(after != before);
    write(work, path, &after);
}

fn is_skipped(name: &str) -> bool {
    ["visual.", "vision_tower.", "multi_modal_projector.", "mtp."].iter().any(|part| name.contains(part))
}

fn skipped(tensors: &Tensors) -> Tensors {
    tensors.clone().into_iter().filter(|(name, _)| is_skipped(name)).collect()
}

/// Tensors that could not be loaded as weights: integers, half bytes, a scalar and an empty one.
const ODD_TENSORS: [(&str, Dtype, &[usize]); 5] = [
    ("model.visual.mask", Dtype::BOOL, &[3]),
    ("model.visual.packed", Dtype::F4, &[2, 3]),
    ("model.visual.input_max", Dtype::F64, &[]),
    ("model.visual.empty", Dtype::F32, &[0, 7]),
    ("mtp.positions", Dtype::I64, &[1, 5]),
];

#[test]
fn towers_are_neither_planned_nor_reported_and_a_plan_needs_only_the_config() {
    for wrapper in WRAPPERS {
        let work = Workdir::of(wrapper);
        // With bf16, the weights' size does not depend on the type that config.json names.
        let plan = || {
            let report = work.ask("plan train.yaml adapter_name_or_path=null bf16=true").ok();
            (bytes(&report, "planned_bytes"), bytes(&report, "parameters"))
        };
        let with_weights = plan();
        let text = read(&work, WEIGHTS).into_iter().filter(|(name, _)| !is_skipped(name));
        assert_eq!(with_weights.1, text.map(|(_, tensor)| tensor.bytes.len() as u64 / 2).sum::<u64>(), "{wrapper}");
        let said = notices(&work.train("max_steps=1").ok());
        assert!(!said.contains("no place") && !said.contains("tie_word_embeddings"), "{wrapper}: {said}");
        fs::remove_file(work.path(WEIGHTS)).unwrap();
        assert_eq!(plan(), with_weights, "{wrapper}");
    }
}

#[test]
fn a_wrapper_that_ties_by_default_ties_a_missing_head_whatever_its_text_config_says() {
    let work = Workdir::of("mistral3_ministral3");
    let expected = eval_loss(&work, "");
    let mut config = work.json("model/config.json");
    config["text_config"]["tie_word_embeddings"] = json!(false);
    work.write("model/config.json", config.to_string());
    assert_eq!(eval_loss(&work, ""), expected);
    work.edit_json("model/config.json", json!({ "tie_word_embeddings": false }));
    work.train("").fails(2, "invalid", &["lm_head.weight is missing"]);
}

#[test]
fn a_tensor_of_no_known_part_is_still_reported() {
    let work = Workdir::of("qwen3_vl");
    add(&work, WEIGHTS, &ODD_TENSORS);
    add(&work, WEIGHTS, &[("model.visualizer.weight", Dtype::F32, &[2])]);
    let said = notices(&work.train("max_steps=1").ok());
    assert!(said.contains("no place for 1 of the tensors, such as model.visualizer.weight"), "{said}");
}

#[test]
fn each_layout_of_names_gives_the_same_run_and_is_kept_by_an_export() {
    let from_flat = [("model.", "model.language_model."), ("visual.", "model.visual.")];
    let from_nested = [
        ("language_model.model.", "model.language_model."),
        ("language_model.lm_head", "lm_head"),
        ("vision_tower.", "model.vision_tower."),
        ("multi_modal_projector.", "model.multi_modal_projector."),
    ];
    for (wrapper, replacements) in [("qwen2_5_vl", &from_flat[..]), ("mistral3", &from_nested)] {
        let published = Workdir::of(wrapper);
        let current = Workdir::of(wrapper);
        rename(&current, WEIGHTS, replacements);
        let [first, second] = [&published, &current].map(|work| (losses(&work.train("").ok()), work.read(ADAPTER)));
        assert!(first == second, "{wrapper}");
        current.ask("export train.yaml export_dir=merged").ok();
        assert!(read_shards(&current, "merged").keys().eq(read(&current, WEIGHTS).keys()), "{wrapper}");
    }
}

#[test]
fn a_new_adapter_names_the_text_models_layers_in_full() {
    let work = Workdir::of("mistral3");
    work.train("adapter_name_or_path=null max_steps=1").ok();
    let targets = |folder: &str| work.json(&format!("{folder}/adapter_config.json"))["target_modules"].clone();
    assert_eq!(targets("output"), targets("adapter"));
    assert!(read(&work, ADAPTER).keys().eq(read(&work, REFERENCE_ADAPTER).keys()));

    work.train("adapter_name_or_path=null max_steps=1 lora_target=q_proj output_dir=some").ok();
    let layers = (0..3).map(|layer| format!("model.language_model.layers.{layer}.self_attn.q_proj"));
    assert_eq!(targets("some"), Value::from_iter(layers));
    work.ask("plan train.yaml adapter_name_or_path=null lora_target=linear_1").fails(2, "invalid", &["linear_1"]);
}

#[test]
fn a_stopped_run_resumes_to_the_same_adapter() {
    let work = Workdir::of("qwen2_vl");
    work.train("adapter_name_or_path=null output_dir=whole").ok();
    work.train("adapter_name_or_path=null stop_at_step=3").ok();
    work.train("adapter_name_or_path=null").ok();
    assert!(work.read(ADAPTER) == work.read("whole/adapter_model.safetensors"));
}

#[test]
fn an_adapter_with_older_names_gives_the_same_run() {
    for (wrapper, older) in [("qwen2_5_vl", "model."), ("mistral3", "language_model.model.")] {
        let [current, renamed] = [(); 2].map(|()| Workdir::of(wrapper));
        let with_own_alpha = |text_model: &str| json!({ format!("{text_model}layers.1.mlp.up_proj"): 64 });
        let path = "adapter/adapter_config.json";
        current.edit_json(path, json!({ "alpha_pattern": with_own_alpha("model.language_model.") }));
        let config = renamed.json(path).to_string().replace("model.language_model.", older);
        renamed.write(path, config);
        renamed.edit_json(path, json!({ "alpha_pattern": with_own_alpha(older) }));
        rename(&renamed, REFERENCE_ADAPTER, &[(".model.model.language_model.", &format!(".model.{older}"))]);

        let [first, second] = [&current, &renamed]
            .map(|work| (losses(&work.train("").ok()), work.read(ADAPTER), work.read("output/adapter_config.json")));
        assert!(first == second, "{wrapper}");
    }
}

#[test]
fn an_adapter_on_a_tower_is_refused() {
    for (wrapper, module) in [
        ("qwen3_vl", "model.visual.blocks.0.attn.qkv"),
        ("qwen2_vl", "visual.merger.mlp.0"),
        ("mistral3", "model.multi_modal_projector.linear_1"),
    ] {
        let work = Workdir::of(wrapper);
        add(&work, REFERENCE_ADAPTER, &[(&format!("base_model.model.{module}.lora_A.weight"), Dtype::F32, &[4, 8])]);
        for command in ["plan train.yaml", "train train.yaml", "export train.yaml export_dir=merged"] {
            work.ask(command).fails(2, "invalid", &[module, "outside the text model", "merge this adapter"]);
        }
    }
}

#[test]
fn keys_that_would_train_a_tower_are_refused_only_where_there_is_one() {
    let work = Workdir::of("qwen3_vl");
    for key in ["freeze_vision_tower", "freeze_multi_modal_projector"] {
        work.ask(&format!("plan train.yaml {key}=true")).ok();
        work.ask(&format!("plan train.yaml {key}=false")).fails(2, "invalid", &[key]);
        work.ask(&format!("export train.yaml export_dir=merged {key}=false")).ok();
        Workdir::new().ask(&format!("plan train.yaml {key}=false")).ok();
    }
    work.ask("plan train.yaml freeze_language_model=true").fails(2, "invalid", &["freeze_language_model"]);
}

#[test]
fn an_export_has_the_adapters_loss_and_keeps_the_towers_and_the_processor() {
    for wrapper in WRAPPERS {
        let work = Workdir::of(wrapper);
        if wrapper.starts_with("qwen") {
            add(&work, WEIGHTS, &ODD_TENSORS);
        }
        work.ask("export train.yaml export_dir=merged infer_dtype=float32 export_size=0.0002").ok();
        assert!((eval_loss(&work, MERGED_ALONE) - eval_loss(&work, "")).abs() < 1e-4, "{wrapper}");

        let [original, exported] = ["model", "merged"].map(|folder| read_shards(&work, folder));
        assert!(exported.keys().eq(original.keys()), "{wrapper}");
        assert!(skipped(&original).len() > 10 && skipped(&exported) == skipped(&original), "{wrapper}");
        let index = work.json("merged/model.safetensors.index.json");
        assert!(index["weight_map"].as_object().unwrap().keys().eq(original.keys()), "{wrapper}");
        let files = work.listing("merged");
        for (file, contents) in work.listing("model") {
            if file.contains("processor") || file == "chat_template.json" {
                assert!(files.get(&file) == Some(&contents), "{wrapper}: {file}");
            }
        }
    }
}

#[test]
fn an_export_describes_a_context_that_the_config_extended() {
    for wrapper in ["qwen2_vl", "qwen3_vl"] {
        let work = Workdir::of(wrapper);
        let extended = "rope_scaling=yarn cutoff_len=1024";
        work.ask(&format!("export train.yaml export_dir=merged infer_dtype=float32 {extended}")).ok();
        let expected = eval_loss(&work, extended);
        assert!((expected - eval_loss(&work, "")).abs() > 1e-3, "{wrapper}");
        assert!((expected - eval_loss(&work, MERGED_ALONE)).abs() < 1e-4, "{wrapper}");
        // transformers cannot run the model without this key.
        assert!(work.json("merged/config.json").to_string().contains("mrope_section"), "{wrapper}");
    }
}

#[test]
fn a_tower_in_a_pytorch_file_is_exported_with_its_types_and_in_row_major_order() {
    let work = Workdir::of("qwen3_vl");
    let weight_map = json!({ "text": "text.safetensors", "tower": "tower.bin" });
    work.write("model/model.safetensors.index.json", json!({ "weight_map": weight_map }).to_string());
    fs::rename(work.path(WEIGHTS), work.path("model/text.safetensors")).unwrap();
    fs::copy(repository().join("tests/formats/layouts/tower.bin"), work.path("model/tower.bin")).unwrap();
    work.ask("export train.yaml export_dir=merged").ok();
    let exported = read_shards(&work, "merged");
    for (name, dtype, shape, bytes) in [
        ("transposed", Dtype::I16, vec![3, 2], [0_i16, 3, 1, 4, 2, 5].map(i16::to_le_bytes).concat()),
        ("scalar", Dtype::F64, vec![], 0.1_f64.to_le_bytes().to_vec()),
        ("empty", Dtype::U8, vec![0, 7], vec![]),
    ] {
        assert!(exported[&format!("model.visual.{name}")] == Stored { dtype, shape, bytes }, "{name}");
    }
}

#[test]
fn a_tower_that_is_larger_than_the_plan_is_exported_within_it() {
    let work = Workdir::of("qwen3_vl");
    add(&work, WEIGHTS, &[("model.visual.large", Dtype::U8, &[80 << 20])]);
    let report = work.ask("export train.yaml export_dir=merged --memory 70MiB").ok();
    assert!(bytes(&report, "peak_bytes") <= 70 << 20);
    assert!(skipped(&read_shards(&work, "merged")) == skipped(&read(&work, WEIGHTS)));
}

#[test]
fn an_export_states_its_tie_its_type_and_its_eos_in_both_configs() {
    for (wrapper, head) in [("qwen3_vl", "lm_head.weight"), ("mistral3_ministral3", "language_model.lm_head.weight")] {
        let work = Workdir::of(wrapper);
        work.edit_json("model/tokenizer_config.json", json!({ "eos_token": "<|endoftext|>" }));
        let mut config = work.json("model/config.json");
        config["text_config"]["eos_token_id"] = json!(5);
        work.write("model/config.json", config.to_string());
        work.train("adapter_name_or_path=null lora_target=lm_head,q_proj").ok();
        // The export then takes the model's tokenizer, whose EOS the template replaces.
        fs::remove_file(work.path("output/tokenizer.json")).unwrap();
        work.ask("export train.yaml adapter_name_or_path=output export_dir=merged infer_dtype=float16").ok();

        let config = work.json("merged/config.json");
        let expected = json!({ "tie_word_embeddings": false, "dtype": "float16", "eos_token_id": 2 });
        for keys in [&config, &config["text_config"]] {
            assert_eq!(*keys, merged(keys.clone(), expected.clone()), "{wrapper}");
        }
        // The stop tokens are the template's two, the tokenizer's EOS, and that of `text_config`.
        assert_eq!(work.json("merged/generation_config.json")["eos_token_id"], json!([2, 1, 0, 5]), "{wrapper}");
        assert!(read_shards(&work, "merged").contains_key(head), "{wrapper}");
    }
}

#[test]
fn the_processors_chat_template_writes_the_prompts_that_were_trained() {
    let work = Workdir::of("qwen2_5_vl");
    let template_in = |file: &str| work.json(file)["chat_template"].as_str().unwrap().to_owned();
    let of_processor = template_in("model/tokenizer_config.json") + "{# This one has a place for images. #}";
    work.write("model/chat_template.json", json!({ "chat_template": of_processor }).to_string());

    let report = work.ask("export train.yaml export_dir=merged template=null default_system=Otters").ok();
    let exported = template_in("merged/chat_template.json");
    assert!(exported.contains("Otters") && exported.ends_with(&of_processor), "{exported}");
    assert!(!notices(&report).contains("images"));

    let report = work.ask("export train.yaml export_dir=merged template=default").ok();
    assert!(template_in("merged/chat_template.json").as_bytes() == work.read("merged/chat_template.jinja"));
    assert!(notices(&report).contains("no place for images"));

    fs::remove_file(work.path("model/preprocessor_config.json")).unwrap();
    let report = work.ask("export train.yaml export_dir=merged").ok();
    assert!(notices(&report).contains("has no processor_config.json or preprocessor_config.json"));
    assert!(!work.path("merged/preprocessor_config.json").exists());
}

#[test]
fn a_gguf_file_is_that_of_the_text_model_alone() {
    for (wrapper, family, text_model) in [
        ("qwen3_vl", "qwen3", "model.language_model."),
        ("mistral3", "mistral", "language_model.model."),
        ("mistral3_ministral3", "ministral3", "language_model.model."),
    ] {
        let whole = Workdir::of(wrapper);
        let alone = Workdir::of(wrapper);
        let config = merged(alone.json("model/config.json")["text_config"].clone(), json!({ "model_type": family }));
        alone.write("model/config.json", config.to_string());
        write(
            &alone,
            WEIGHTS,
            &read(&alone, WEIGHTS).into_iter().filter(|(name, _)| !is_skipped(name)).collect::<Tensors>(),
        );
        rename(&alone, WEIGHTS, &[(text_model, "model."), ("language_model.lm_head", "lm_head")]);

        let export = "export train.yaml adapter_name_or_path=null export_dir=merged export_gguf=f16";
        assert!(notices(&whole.ask(export).ok()).contains("only the text model"), "{wrapper}");
        alone.ask(export).ok();
        assert!(whole.read("merged/model-f16.gguf") == alone.read("merged/model-f16.gguf"), "{wrapper}");
    }
}

#[test]
fn an_adapter_for_the_text_model_alone_fits_the_whole_model_and_the_reverse_is_explained() {
    for name in ["qwen3_5", "gemma3"] {
        let work = Workdir::of(name);
        let expected = eval_loss(&work, "");
        rename(&work, REFERENCE_ADAPTER, &[("model.language_model.", "model.")]);
        let config = String::from_utf8(work.read("adapter/adapter_config.json")).unwrap();
        work.write("adapter/adapter_config.json", config.replace("model.language_model.", "model."));
        assert_eq!(eval_loss(&work, ""), expected, "{name}");
    }
    let work = Workdir::of("qwen3_5_text");
    rename(&work, REFERENCE_ADAPTER, &[("model.layers.", "model.language_model.layers.")]);
    work.train("").fails(2, "invalid", &["was made for a multimodal model", "model_name_or_path"]);
}
