//! Models of any shape, with random weights.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use rand_mt::Mt;
use serde_json::{Map, Value, json};

use crate::workdir::{Workdir, repository};

/// Every tensor that `config` calls for, with its shape.
fn shapes(config: &Value) -> Vec<(String, Vec<usize>)> {
    let size = |key: &str| config[key].as_u64().unwrap_or_else(|| panic!("{key}")) as usize;
    let family = config["model_type"].as_str().unwrap();
    let hidden = size("hidden_size");
    let (ends, layer, layers, vocab, each): (_, _, _, _, Vec<(&str, Vec<usize>)>) = match family {
        "mamba2" => {
            let heads = size("num_heads");
            let inner = size("expand") * hidden;
            let channels = inner + 2 * size("n_groups") * size("state_size");
            let each = vec![
                ("norm.weight", vec![hidden]),
                ("mixer.in_proj.weight", vec![inner + channels + heads, hidden]),
                ("mixer.conv1d.weight", vec![channels, 1, size("conv_kernel")]),
                ("mixer.conv1d.bias", vec![channels]),
                ("mixer.dt_bias mixer.A_log mixer.D", vec![heads]),
                ("mixer.norm.weight", vec![inner]),
                ("mixer.out_proj.weight", vec![hidden, inner]),
            ];
            ("backbone.embeddings lm_head backbone.norm_f", "backbone", "num_hidden_layers", "vocab_size", each)
        }
        "chatglm" => {
            let queries = size("num_attention_heads") * size("kv_channels");
            let wide = size("ffn_hidden_size");
            let fused = queries + 2 * size("multi_query_group_num") * size("kv_channels");
            let each = vec![
                ("input_layernorm.weight post_attention_layernorm.weight", vec![hidden]),
                ("self_attention.query_key_value.weight", vec![fused, hidden]),
                ("self_attention.query_key_value.bias", vec![fused]),
                ("self_attention.dense.weight", vec![hidden, queries]),
                ("mlp.dense_h_to_4h.weight", vec![2 * wide, hidden]),
                ("mlp.dense_4h_to_h.weight", vec![hidden, wide]),
            ];
            let ends =
                "transformer.embedding.word_embeddings transformer.output_layer transformer.encoder.final_layernorm";
            (ends, "transformer.encoder", "num_layers", "padded_vocab_size", each)
        }
        _ => {
            let keys = hidden / size("num_attention_heads") * size("num_key_value_heads");
            let wide = size("intermediate_size");
            let mut each = vec![
                ("input_layernorm.weight post_attention_layernorm.weight", vec![hidden]),
                ("self_attn.q_proj.weight self_attn.o_proj.weight", vec![hidden, hidden]),
                ("self_attn.k_proj.weight self_attn.v_proj.weight", vec![keys, hidden]),
                ("mlp.gate_proj.weight mlp.up_proj.weight", vec![wide, hidden]),
                ("mlp.down_proj.weight", vec![hidden, wide]),
            ];
            if family == "qwen2" {
                each.extend([
                    ("self_attn.q_proj.bias", vec![hidden]),
                    ("self_attn.k_proj.bias self_attn.v_proj.bias", vec![keys]),
                ]);
            }
            ("model.embed_tokens lm_head model.norm", "model", "num_hidden_layers", "vocab_size", each)
        }
    };
    let tables = [vec![size(vocab), hidden], vec![size(vocab), hidden], vec![hidden]];
    let mut all: Vec<_> = ends.split(' ').map(|name| format!("{name}.weight")).zip(tables).collect();
    for index in 0..size(layers) {
        for (names, shape) in &each {
            all.extend(names.split(' ').map(|name| (format!("{layer}.layers.{index}.{name}"), shape.clone())));
        }
    }
    all
}

/// Replaces the working folder's model, and keeps its tokenizer. The weights are f32 or bf16.
pub fn write_model(work: &Workdir, config: &Value, dtype: &str) {
    const PERIOD: usize = 100_003;
    let shapes = shapes(config);
    let width = if dtype == "F32" { 4 } else { 2 };
    let mut header = Map::new();
    let mut end = 0;
    for (name, shape) in &shapes {
        let start = end;
        end += width * shape.iter().product::<usize>();
        header.insert(name.clone(), json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] }));
    }
    work.write("model/config.json", config.to_string());
    let mut file = BufWriter::new(File::create(work.path("model/model.safetensors")).unwrap());
    let header = json!(header).to_string();
    file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();

    let mut random = Mt::new(1);
    for (name, shape) in shapes {
        let count = shape.iter().product::<usize>();
        let spread = 2.0 / (*shape.last().unwrap() as f32).sqrt();
        let middle = if name.contains("norm") { 1.0 } else { 0.0 };
        let mut draw = || (middle + spread * (random.next_u32() as f32 / 2_147_483_648.0 - 1.0)).to_le_bytes();
        let mut run = Vec::new();
        (0..count.min(PERIOD)).for_each(|_| run.extend_from_slice(&draw()[4 - width..]));
        (0..count).step_by(PERIOD).for_each(|at| file.write_all(&run[..width * PERIOD.min(count - at)]).unwrap());
    }
    file.flush().unwrap();
}

/// The working folder's `config.json`, with a number in place of Python's bare `Infinity`.
pub fn model_config(work: &Workdir) -> Value {
    serde_json::from_str(&String::from_utf8(work.read("model/config.json")).unwrap().replace("Infinity", "1e9"))
        .unwrap()
}

/// Replaces the model's `tokenizer.json` with a SentencePiece model under this `config`.
pub fn take_sentencepiece(work: &Workdir, config: Value) {
    let pieces = fs::read(repository().join("tests/templates/spm-bpe/tokenizer.model")).unwrap();
    fs::remove_file(work.path("model/tokenizer.json")).unwrap();
    work.write("model/tokenizer.model", pieces);
    work.write("model/tokenizer_config.json", config.to_string());
}
