//! The jobs in `examples/cases`, each of which must plan within a target.

use std::fs;

use serde_json::json;

use crate::budget::{bytes, train_watching_peak};
use crate::every_family::references_with;
use crate::models::{model_config, take_sentencepiece, write_model};
use crate::workdir::{Workdir, merged, repository};

const GIB: u64 = 1 << 30;

/// Each case's name, its overrides, its number of parameters, and the GiB of GPU memory that its plan must fit in.
const CASES: [(&str, &str, u64, u64); 6] = [
    ("repeat-llama2", "", 6_738_415_616, 15),
    ("scan-mamba2", "", 7_285_403_648, 18),
    ("load-chatglm3", "", 6_243_584_000, 14),
    ("load-chatglm3", "quantization_bit=8", 6_243_584_000, 9),
    ("save-codellama", "", 6_738_546_688, 11),
    ("balance-qwen2", "", 14_770_033_664, 38),
];

/// The cases of newer families, in the same form. `tests/bench/cut_cases.py` trains these.
const NEWER_CASES: [(&str, &str, u64, u64); 5] = [
    ("hybrid-qwen3.5", "", 8_953_803_264, 20),
    ("experts-qwen3", "", 30_532_122_624, 18),
    ("experts-gpt-oss", "", 20_914_757_184, 15),
    ("dense-gemma3", "", 27_009_346_304, 20),
    ("dense-gemma4", "", 7_463_013_376, 17),
];

fn case(name: &str) -> Workdir {
    let work = Workdir::new();
    let folder = repository().join("examples/cases").join(name);
    ["train.yaml", "model/config.json"]
        .into_iter()
        .for_each(|file| work.write(file, fs::read(folder.join(file)).unwrap()));
    fs::remove_file(work.path("model/model.safetensors")).unwrap();
    work
}

#[test]
fn each_case_plans_within_its_target() {
    for (name, overrides, parameters, target) in CASES.into_iter().chain(NEWER_CASES) {
        let plan = case(name).ask(&format!("plan train.yaml {overrides} --device cuda --memory {target}GiB")).ok();
        assert_eq!((&plan["fits"], bytes(&plan, "parameters")), (&json!(true), parameters), "{name}");
        assert!(
            bytes(&plan, "planned_bytes") <= target * GIB && bytes(&plan, "leanest_bytes") > target * GIB / 2,
            "{plan}"
        );
    }
}

#[test]
fn preference_stages_need_at_most_five_percent_more_memory_than_sft() {
    let cases = CASES.into_iter().chain(NEWER_CASES).map(|(name, ..)| (name.to_owned(), case(name), "cuda"));
    let references = references_with("lora").into_iter().map(|name| (name.clone(), Workdir::of(&name), "cpu"));
    for (name, work, device) in cases.chain(references) {
        let leanest = |keys: &str| {
            let unpacked = "packing=false neat_packing=false";
            let plan = work.ask(&format!("plan train.yaml {unpacked} {keys} --device {device} --memory 1GiB")).ok();
            bytes(&plan, "leanest_bytes")
        };
        let sft = leanest("stage=sft");
        // In 4 bits, the reference model is no larger than the policy of any case.
        for keys in ["stage=dpo", "stage=dpo ref_model=model ref_model_quantization_bit=4", "stage=kto", "stage=rm"] {
            let needed = leanest(keys);
            assert!(needed as f64 <= 1.05 * sft as f64, "{name} with {keys}: {needed} against {sft}");
        }
    }
}

#[test]
fn two_gpus_and_offloading_plan_within_their_targets() {
    for (name, devices, mib, least_on_host) in [
        ("balance-qwen2", "cuda:0,cuda:1", 38 << 10, 0),
        ("long-llama3", "cuda", 24_064, 32),
        ("stream-llama70b", "cuda", 16 << 10, 33),
    ] {
        let plan = case(name).ask(&format!("plan train.yaml --device {devices} --memory {mib}MiB")).ok();
        assert!(plan["fits"] == true && bytes(&plan, "planned_bytes") <= mib << 20, "{plan}");
        assert!(bytes(&plan, "host_bytes") > least_on_host * GIB, "{plan}");
        assert_eq!(plan["parts"].to_string().contains("NCCL"), devices.contains(','));
    }
}

#[test]
fn a_refusal_offers_fewer_bits_or_several_changes_together() {
    let work = case("balance-qwen2");
    let advice = |memory: &str| {
        let plan = work.ask(&format!("plan train.yaml --device cuda --memory {memory}")).ok();
        let listed = plan["advice"].as_array().unwrap()[1..].iter().map(|advice| {
            let change = advice["change"].as_str().unwrap();
            let changed = work.ask(&format!("plan train.yaml {change} --device cuda --memory {memory}")).ok();
            assert_eq!([&changed["fits"], &changed["leanest_bytes"]], [&json!(true), &advice["leanest_bytes"]]);
            change.replace(|letter: char| change.contains("cutoff") && letter.is_ascii_digit(), "")
        });
        listed.collect::<Vec<_>>()
    };
    let single = ["cutoff_len=", "quantization_bit=8", "quantization_bit=4", "offload=activations", "offload=all"];
    assert_eq!(advice("32GiB"), single);
    assert_eq!(advice("20GiB"), ["quantization_bit=4", "offload=all"]);
    assert_eq!(advice("7GiB"), ["quantization_bit=4 offload=all"]);
    assert_eq!(advice("6GiB"), ["quantization_bit= offload=all cutoff_len="]);
    assert_eq!(advice("3GiB"), [""; 0]);
}

#[test]
fn a_mamba_plan_grows_in_proportion_to_the_length() {
    let work = case("scan-mamba2");
    let [short, long, longer] = [16_384, 32_768, 65_536].map(|len| {
        bytes(&work.ask(&format!("plan train.yaml cutoff_len={len} --device cuda --memory 1GiB")).ok(), "leanest_bytes")
            as f64
    });
    assert!(((longer - long) / (long - short) - 2.0).abs() < 0.01);
}

#[test]
#[ignore = "it writes models of up to 4 GiB; `make test-cases` runs it"]
fn each_case_cut_to_two_layers_trains_evaluates_and_saves_in_its_leanest_plan() {
    for (name, overrides, ..) in CASES {
        let work = case(name);
        let config = model_config(&work);
        let layers = if config["model_type"] == "chatglm" { "num_layers" } else { "num_hidden_layers" };
        write_model(&work, &merged(config, json!({ layers: 2 })), "BF16");
        if name == "load-chatglm3" {
            take_sentencepiece(&work, json!({}));
        }
        work.write(
            "rows.json",
            json!(vec![json!({ "instruction": "Count the otters. ".repeat(20), "output": "one 2 ".repeat(60) }); 3])
                .to_string(),
        );

        let keys = format!(
            "{overrides} dataset=rows.json cutoff_len=160 per_device_train_batch_size=1 gradient_accumulation_steps=1 \
             max_steps=2 save_steps=1 val_size=1 eval_strategy=steps eval_steps=1 output_dir=out"
        );
        let leanest = bytes(&work.ask(&format!("plan train.yaml {keys}")).ok(), "leanest_bytes");
        let (report, seen) = train_watching_peak(&work, &format!("{keys} --memory {leanest}"));
        println!("{name} {overrides}: {} MiB seen, of {} MiB planned", seen >> 20, leanest >> 20);
        assert!(
            leanest * 3 / 4 < seen && seen <= leanest && report["eval_history"][1]["eval_loss"].is_f64(),
            "{report}"
        );
        assert!(work.path("out/checkpoint-2/optimizer.safetensors").exists());
    }
}
