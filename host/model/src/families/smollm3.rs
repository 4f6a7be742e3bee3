//! SmolLM3: Llama in which some layers have no RoPE. Those layers may have a sliding window instead.

use fthost_types::Result;

use super::family::{Family, SILU};
use super::llama_like::{Bias, LlamaLike};
use super::sliding_window::read_layer_types;
use crate::error::bad_model;
use crate::json_settings::JsonSettings;

pub(super) const FAMILY: Family = Family {
    model_type: "smollm3",
    aliases: &[],
    hidden_acts: SILU,
    context_key: Some("max_position_embeddings"),
    read: |config| SMOLLM3.read(config),
};

const SMOLLM3: LlamaLike = LlamaLike {
    default_key_value_heads: Some(4),
    default_rope_theta: 2e6,
    default_tie_word_embeddings: true,
    qkv_bias: Bias::IfKey("attention_bias"),
    output_bias: Bias::IfKey("attention_bias"),
    mlp_bias: Bias::IfKey("mlp_bias"),
    windows: read_windows,
    rope_layers: read_rope_layers,
    ..LlamaLike::PLAIN
};

/// Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE. It may be longer than the model.
fn read_rope_layers(config: &JsonSettings, layer_count: usize) -> Result<Vec<bool>> {
    let Some(flags) = config.get::<Vec<u32>>("no_rope_layers")? else {
        let interval = config.size("no_rope_layer_interval", Some(4), usize::MAX)?;
        return Ok((1..=layer_count).map(|number| number % interval != 0).collect());
    };
    if flags.len() < layer_count {
        return Err(bad_model(format!("no_rope_layers: found {} entries for {layer_count} layers", flags.len())));
    }
    Ok(flags.iter().take(layer_count).map(|flag| *flag != 0).collect())
}

/// Unless `layer_types` says otherwise, `use_sliding_window` gives the window to the layers without RoPE.
fn read_windows(config: &JsonSettings, layer_count: usize) -> Result<Vec<Option<usize>>> {
    let mut window = None;
    if config.flag("use_sliding_window", false)? && config.get::<usize>("sliding_window")?.is_some() {
        window = Some(config.size("sliding_window", None, usize::MAX)?);
    }
    let sliding = match read_layer_types(config, layer_count)? {
        Some(sliding) => {
            // In this case, transformers' implementations of attention disagree on whether there is a window.
            if window.is_none() && sliding.contains(&true) {
                config.note_unsupported(
                    "layer_types: \"sliding_attention\" is not supported without use_sliding_window: true and a \
                     sliding_window"
                        .to_owned(),
                );
            }
            sliding
        }
        None => read_rope_layers(config, layer_count)?.into_iter().map(|has_rope| !has_rope).collect(),
    };
    Ok(sliding.into_iter().map(|slides| if slides { window } else { None }).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layer::LayerSpec;
    use crate::mixers::{AttentionSpec, MixerSpec};
    use crate::spec::ModelSpec;

    const FIRST_SLIDES: &str =
        r#""layer_types": ["sliding_attention", "full_attention", "full_attention", "full_attention"]"#;

    fn read(more: &str) -> Result<ModelSpec> {
        let text = format!(
            r#"{{"model_type": "smollm3", "vocab_size": 9, "hidden_size": 32, "intermediate_size": 8,
                "num_attention_heads": 8, "num_hidden_layers": 4, {more}}}"#
        );
        ModelSpec::from_config(&JsonSettings::new(serde_json::from_str(&text).unwrap()))
    }

    fn attention(layer: &LayerSpec) -> AttentionSpec {
        let MixerSpec::Attention(attention) = layer.mixer else { panic!("{layer:?}") };
        attention
    }

    #[test]
    fn absent_keys_have_the_familys_own_defaults() {
        let spec = read(r#""sliding_window": null"#).unwrap();
        assert!(spec.head.is_tied);
        assert_eq!(attention(&spec.layers[0]).key_value_heads, 4);
        assert_eq!(spec.layers[0].rope.as_ref().unwrap().frequencies(), [1.0, 1.0 / 2e6_f32.sqrt()]);
    }

    #[test]
    fn rope_and_windows_go_to_the_layers_that_transformers_gives_them() {
        let on = r#""use_sliding_window": true, "sliding_window": 5"#;
        for (keys, rope, windows) in [
            (r#""sliding_window": 5"#, [true, true, true, false], [None; 4]),
            (r#""use_sliding_window": true"#, [true, true, true, false], [None; 4]),
            (
                &format!(r#"{on}, "no_rope_layer_interval": 2"#),
                [true, false, true, false],
                [None, Some(5), None, Some(5)],
            ),
            (
                &format!(r#"{on}, "no_rope_layers": [1, 0, 1, 1, 0]"#),
                [true, false, true, true],
                [None, Some(5), None, None],
            ),
            (&format!("{on}, {FIRST_SLIDES}"), [true, true, true, false], [Some(5), None, None, None]),
        ] {
            let layers = read(keys).unwrap().layers;
            assert_eq!(layers.iter().map(|layer| layer.rope.is_some()).collect::<Vec<_>>(), rope, "{keys}");
            assert_eq!(layers.iter().map(|layer| attention(layer).window).collect::<Vec<_>>(), windows, "{keys}");
        }
    }

    #[test]
    fn what_is_unclear_or_not_implemented_is_refused_by_name() {
        for (keys, named) in [
            (r#""no_rope_layers": [1, 0]"#, "no_rope_layers: found 2 entries"),
            (r#""no_rope_layer_interval": 0"#, "no_rope_layer_interval"),
            (r#""use_sliding_window": true, "sliding_window": 0"#, "sliding_window"),
            (&format!(r#""sliding_window": 5, {FIRST_SLIDES}"#), "use_sliding_window"),
            (r#""rope_scaling": {"type": "dynamic", "factor": 2}"#, "dynamic"),
        ] {
            assert!(read(keys).unwrap_err().message.contains(named), "{keys}");
        }
    }
}
