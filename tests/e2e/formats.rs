//! Models that ship PyTorch `.bin` files, or only a SentencePiece tokenizer.

use std::fs;

use rand_mt::Mt;
use serde_json::json;

use crate::models::{take_sentencepiece, write_model};
use crate::train::{ADAPTER, losses};
use crate::workdir::{Workdir, config, merged, repository};

const SHARD: &str = "model/pytorch_model-00002-of-00002.bin";

fn chatglm3() -> Workdir {
    let work = Workdir::of("chatglm3");
    work.write("rows.json", fs::read(repository().join("tests/reference/llama/data/tiny.json")).unwrap());
    work.write("train.yaml", config(json!({ "dataset": "rows.json", "output_dir": "output" })).to_string());
    work
}

/// Returns a working folder whose weights are only in PyTorch `.bin` files.
pub fn in_pytorch_files() -> Workdir {
    let work = chatglm3();
    for entry in fs::read_dir(repository().join("tests/formats")).unwrap().flatten() {
        let name = entry.file_name().into_string().unwrap();
        if name.contains(".bin") {
            fs::copy(entry.path(), work.path(if name.starts_with("adapter") { "adapter" } else { "model" }).join(name))
                .unwrap();
        }
    }
    ["model/model.safetensors", "adapter/adapter_model.safetensors"]
        .iter()
        .for_each(|name| fs::remove_file(work.path(name)).unwrap());
    work
}

#[test]
fn bin_files_give_the_same_bits_and_nothing_in_the_folder_is_run() {
    let usual = chatglm3();
    let older = in_pytorch_files();
    older.write("model/modeling_chatglm.py", "open('executed', 'w')");
    for keys in ["adapter_name_or_path=adapter trust_remote_code=true", "bf16=true quantization_bit=8"] {
        let [first, second] = [&usual, &older].map(|work| (losses(&work.train(keys).ok()), work.read(ADAPTER)));
        assert!(first == second && !older.path("executed").exists(), "{keys}");
    }
}

/// Replaces the weights with a `pytorch_model.bin` from `tests/formats/layouts`.
fn in_layout(name: &str) -> Workdir {
    let work = chatglm3();
    fs::remove_file(work.path("model/model.safetensors")).unwrap();
    fs::copy(repository().join("tests/formats/layouts").join(name), work.path("model/pytorch_model.bin")).unwrap();
    work
}

#[test]
fn the_legacy_format_and_transposed_views_give_the_same_losses() {
    let expected = losses(&chatglm3().train("").ok());
    for name in ["legacy.bin", "attributes.bin"] {
        assert_eq!(losses(&in_layout(name).train("").ok()), expected, "{name}");
    }
}

#[test]
fn a_damaged_file_in_the_legacy_format_is_named() {
    const FILE: &str = "model/pytorch_model.bin";
    let work = in_layout("legacy.bin");
    let whole = work.read(FILE);
    for len in [100, 1000, whole.len() / 2, whole.len() - 1] {
        work.write(FILE, &whole[..len]);
        work.ask("plan train.yaml").fails(2, "invalid", &[FILE]);
    }
    let mut random = Mt::new(7);
    for _ in 0..20 {
        let mut bytes = whole.clone();
        bytes[random.next_u32() as usize % 2500] ^= 1 << (random.next_u32() % 8);
        work.write(FILE, bytes);
        let answer = work.ask("plan train.yaml");
        assert!([0, 2].contains(&answer.code), "{answer:?}");
    }
}

#[test]
fn a_damaged_bin_file_is_named() {
    let work = in_pytorch_files();
    let whole = work.read(SHARD);
    for (contents, cause) in [
        (&whole[..whole.len() / 2], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "cut short"),
    ] {
        work.write(SHARD, contents);
        work.train("").fails(2, "invalid", &[SHARD, cause]);
    }

    // The archive's pickle comes first, and its directory last.
    let mut random = Mt::new(5);
    let mut refused = 0;
    for round in 0..40 {
        let mut bytes = whole.clone();
        let at = random.next_u32() as usize % 1500;
        bytes[if round % 2 == 0 { at } else { whole.len() - 1 - at }] ^= 1 << (random.next_u32() % 8);
        work.write(SHARD, bytes);
        let answer = work.ask("plan train.yaml");
        assert!([0, 2].contains(&answer.code), "{answer:?}");
        refused += answer.code / 2;
    }
    assert!(refused >= 20, "{refused}");
}

#[test]
fn chatglm3_trains_with_its_template_and_only_a_sentencepiece_model() {
    let work = chatglm3();
    write_model(&work, &merged(work.json("model/config.json"), json!({ "padded_vocab_size": 429 })), "BF16");
    take_sentencepiece(&work, json!({ "tokenizer_class": "ChatGLMTokenizer", "eos_token": "</s>" }));
    work.train("template=chatglm3").ok();
    assert_eq!(work.read("output/checkpoint-3/tokenizer.model"), work.read("model/tokenizer.model"));
    let targets = json!(["dense", "dense_4h_to_h", "dense_h_to_4h", "query_key_value"]);
    assert_eq!(work.json("output/adapter_config.json")["target_modules"], targets);

    work.write("model/tokenizer.model", "IQ== 0\nIg== 1\n");
    work.train("template=chatglm3").fails(2, "invalid", &["model/tokenizer.model", "not a SentencePiece model"]);
}

#[test]
fn mamba_takes_lora_only_where_peft_does() {
    let work = Workdir::of("mamba2");
    work.train("adapter_name_or_path=null lora_target=out_proj").fails(2, "invalid", &["out_proj", "in_proj, lm_head"]);
    work.train("adapter_name_or_path=null").ok();
    assert_eq!(work.json("output/adapter_config.json")["target_modules"], json!(["in_proj"]));
}
