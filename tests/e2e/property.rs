//! A property test of the memory plan, over seeded random shapes, lengths, settings and budgets.

use rand_mt::Mt;
use serde_json::{Value, json};

use crate::budget::bytes;
use crate::methods::{preference_stages, row_for, tuning_methods};
use crate::models::write_model;
use crate::train::losses;
use crate::workdir::{Workdir, config, merged};

const SEEDS: u32 = 24;
/// The most words in each text of the random rows.
const ROW_SIZES: [usize; 6] = [2, 2, 20, 20, 90, 90];

struct Draws(Mt);

impl Draws {
    fn below(&mut self, end: usize) -> usize {
        self.0.next_u32() as usize % end
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn text(&mut self, most_words: usize) -> String {
        (0..1 + self.below(most_words)).map(|_| format!("{} ", self.below(1000))).collect()
    }

    fn model(&mut self, family: &str) -> Value {
        let (heads, groups) = self.pick(&[(2, 1), (4, 2), (6, 3)]);
        let dim = self.pick(&[4, 12, 32]);
        let vocab = 320 + self.below(3000);
        let wide = 1 + self.below(700);
        let layers = 1 + self.below(4);
        json!({
            "model_type": family, "hidden_size": heads * dim, "vocab_size": vocab, "padded_vocab_size": vocab,
            "num_hidden_layers": layers, "num_layers": layers, "intermediate_size": wide, "ffn_hidden_size": wide,
            "num_attention_heads": heads, "num_key_value_heads": groups, "sliding_window": 1 + self.below(300),
            "kv_channels": dim, "multi_query_group_num": groups, "multi_query_attention": true, "add_qkv_bias": true,
            "fp32_residual_connection": self.pick(&[false, true]), "residual_in_fp32": self.pick(&[false, true]),
            "head_dim": dim, "num_heads": 2 * heads, "expand": 2, "n_groups": groups,
            "state_size": 1 + self.below(40), "conv_kernel": 1 + self.below(4),
        })
    }

    fn settings(&mut self) -> Value {
        let (stage, packing, neat) = self.pick(&[
            ("sft", false, false),
            ("sft", true, false),
            ("sft", true, true),
            ("pt", false, false),
            ("pt", true, false),
        ]);
        config(json!({
            "dataset": "rows.json", "eval_dataset": "rows.json", "max_steps": 2, "save_steps": 1, "learning_rate": 1e-4,
            "stage": stage, "packing": packing, "neat_packing": neat, "cutoff_len": 30 + self.below(700),
            "bf16": self.pick(&[false, false, true]), "quantization_bit": self.pick(&[None, None, Some(8), Some(4)]),
            "lora_rank": 1 + self.below(20), "lora_dropout": self.pick(&[0.0, 0.2]),
            "per_device_train_batch_size": 1 + self.below(4), "gradient_accumulation_steps": 1 + self.below(2),
        }))
    }
}

const FAMILIES: [&str; 6] = ["llama", "mistral", "qwen2", "chatglm", "mamba2", "mamba2"];

/// Trains `settings` in the leanest plan, the fastest and one between. Returns whether those differ.
fn check_three_budgets(work: &Workdir, draws: &mut Draws, settings: &Value, label: &str) -> bool {
    work.write("train.yaml", settings.to_string());
    let plan = work.ask("plan train.yaml").ok();
    let [leanest, fastest] = ["leanest_bytes", "planned_bytes"].map(|key| bytes(&plan, key));
    let between = leanest + draws.below(1 + (fastest - leanest) as usize) as u64;
    let [lean, others @ ..] = [leanest, between, fastest].map(|budget| {
        let report = work.train(&format!("--memory {budget}")).ok();
        let [peak, planned] = ["peak_bytes", "planned_bytes"].map(|key| bytes(&report, key));
        assert!(peak <= planned && planned <= budget, "{label}: {report}");
        [losses(&report), vec![report["eval_loss"].as_f64().unwrap()]].concat()
    });
    let rounding = if settings["bf16"] == true { 5e-3 } else { 1e-5 };
    for other in others {
        let close = lean.len() == 3 && lean.iter().zip(&other).all(|(a, b)| (a - b).abs() < rounding);
        assert!(close, "{label}: {lean:?} against {other:?}, for {settings}");
    }
    fastest > leanest
}

#[test]
fn no_run_passes_its_plan_and_no_loss_depends_on_the_budget() {
    let mut with_several_plans = 0;
    for (seed, family) in (0..SEEDS).zip(FAMILIES.into_iter().cycle()) {
        let work = Workdir::new();
        let mut draws = Draws(Mt::new(seed));
        let model = draws.model(family);
        let settings = draws.settings();
        write_model(&work, &model, draws.pick(&["F32", "BF16"]));
        let mut rows: Vec<_> =
            ROW_SIZES.map(|most| json!({ "instruction": draws.text(most), "output": draws.text(most) })).into();
        rows.push(json!({ "instruction": "Fill the row. ".repeat(100), "output": "all of it ".repeat(200) }));
        work.write("rows.json", json!(rows).to_string());
        let label = format!("seed {seed}, {model}");
        with_several_plans += u32::from(check_three_budgets(&work, &mut draws, &settings, &label));
    }
    assert!(with_several_plans > SEEDS * 2 / 3, "{with_several_plans}");
}

/// The numbers of stages, methods and families share no factor, so every seed has another combination.
#[test]
fn no_stage_or_tuning_method_passes_its_plan_or_depends_on_the_budget() {
    let mut stages = Vec::from(preference_stages());
    stages.push(json!({ "stage": "sft", "compute_accuracy": true }));
    let families = ["llama", "mamba2", "qwen2", "chatglm"];
    let mut with_several_plans = 0;
    for seed in 0..SEEDS {
        let work = Workdir::new();
        let mut draws = Draws(Mt::new(1000 + seed));
        let family = families[seed as usize % families.len()];
        let model = draws.model(family);
        write_model(&work, &model, draws.pick(&["F32", "BF16"]));
        let methods = tuning_methods(match family {
            "mamba2" => "embeddings,norm_f",
            "chatglm" => "word_embeddings,output_layer",
            _ => "embed_tokens,lm_head,input_layernorm",
        });
        let stage = stages[seed as usize % stages.len()].clone();
        let method = methods[seed as usize % methods.len()].clone();
        let offload = draws.pick(&["none", "none", "activations", "all"]);
        let unpacked = json!({ "packing": false, "neat_packing": false, "offload": offload });
        let settings = [unpacked, stage, method].into_iter().fold(draws.settings(), merged);

        let mut texts: Vec<_> = ROW_SIZES.map(|most| [(); 3].map(|()| draws.text(most))).into();
        texts.push(["Fill the row. ".repeat(100), "all of it ".repeat(200), "none of it ".repeat(200)]);
        let rows = texts.into_iter().enumerate().map(|(index, texts)| row_for(&settings["stage"], index, texts));
        work.write("rows.json", Value::from_iter(rows).to_string());
        let label = format!("seed {seed}, {model}");
        with_several_plans += u32::from(check_three_budgets(&work, &mut draws, &settings, &label));
    }
    assert!(with_several_plans > SEEDS * 2 / 3, "{with_several_plans}");
}
