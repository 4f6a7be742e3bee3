//! Holds RoPE's frequencies to those of transformers and LLaMA-Factory, which `tests/reference/make_rope.py` records.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{JsonSettings, ModelSpec, RopeExtension, RopeMethod};

#[derive(Deserialize)]
struct Reference {
    config: Map<String, Value>,
    key: Option<RopeMethod>,
    cutoff_len: Option<usize>,
    frequencies: Vec<f32>,
    #[serde(default)]
    long_frequencies: Vec<f32>,
    longest_short_sequence: Option<usize>,
    attention_factor: f32,
}

fn read(config: &Map<String, Value>) -> ModelSpec {
    ModelSpec::from_config(&JsonSettings::new(config.clone())).unwrap()
}

fn are_close(found: &[f32], expected: &[f32]) -> bool {
    found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-6)
}

#[test]
fn frequencies_match_transformers_and_survive_an_export() {
    let lines: Vec<_> = include_str!("../../../../tests/reference/rope.jsonl").lines().collect();
    assert!(lines.len() > 30);
    for line in lines {
        let reference: Reference = serde_json::from_str(line).unwrap();
        let mut spec = read(&reference.config);
        let original_len = spec.original_context_len().unwrap().unwrap();
        if let Some(method) = reference.key
            && let Some(extension) = RopeExtension::reaching(method, original_len, reference.cutoff_len)
        {
            spec.extend_rope(extension).unwrap();
        }
        let rope = spec.layers[0].rope.as_ref().unwrap();
        assert!(are_close(&rope.frequencies(), &reference.frequencies), "{:?} against {line}", rope.frequencies());
        assert!(are_close(&rope.long_frequencies(), &reference.long_frequencies), "{rope:?} against {line}");
        assert!(are_close(&[rope.attention_factor()], &[reference.attention_factor]), "{rope:?} against {line}");
        assert_eq!(rope.longest_short_sequence(), reference.longest_short_sequence, "{line}");

        let mut exported_config = reference.config;
        spec.write_rope_extension(&mut exported_config);
        let exported = read(&exported_config);
        assert_eq!(exported.layers[0].rope.as_ref(), Some(rope), "{line}");
        assert_eq!(exported.context_len, spec.context_len, "{line}");
    }
}

#[test]
fn an_exported_extension_is_read_back_as_the_same_rope() {
    for config in [
        json!({ "model_type": "qwen3_5_text", "rope_parameters": { "partial_rotary_factor": 0.5 } }),
        // A model for text alone never reads its `text_config`.
        json!({ "model_type": "qwen3_5_text", "text_config": {} }),
    ] {
        let mut config = config.as_object().unwrap().clone();
        config.insert("max_position_embeddings".to_owned(), 4096.into());
        let mut spec = read(&config);
        spec.extend_rope(RopeExtension::reaching(RopeMethod::Yarn, 4096, None).unwrap()).unwrap();
        spec.write_rope_extension(&mut config);
        assert_eq!(read(&config).layers[3].rope.as_ref().unwrap(), spec.layers[3].rope.as_ref().unwrap());
    }
}
