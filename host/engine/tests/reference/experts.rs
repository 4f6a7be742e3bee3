//! Holds mixtures of experts to their plans. `parity` holds them to transformers and PEFT.

use std::fs;

use fthost_backend::DType;
use fthost_engine::Row;
use fthost_types::Bytes;
use safetensors::SafeTensors;

use crate::case::{Case, cpu, open_adapter, open_base, reference_folder};

#[test]
fn a_plan_is_exact_even_if_every_token_goes_to_the_same_experts() {
    for family in ["qwen3_moe_lora", "gpt_oss_lora"] {
        let mut case = Case::new(family, DType::F32);
        case.cutoff_len = 600;
        for plan in case.plans() {
            let full_row = Row { ids: vec![5; 600], labels: vec![Some(5); 600], ..Row::default() };
            case.rows.0 = vec![full_row; plan.strategy.micro_batch_tokens / 600];
            let mut device = cpu(&plan);
            case.with_engine(&mut device, &plan, |engine| case.forward_backward(engine));
            assert_eq!(device.take_peak(), plan.layout, "{family}");
        }
    }
}

#[test]
fn only_a_mixture_of_experts_takes_a_long_micro_batch_as_one_chunk() {
    for (family, chunk_tokens) in [("qwen3_moe", 4096), ("qwen3", 2048)] {
        let mut case = Case::new(family, DType::F32);
        case.cutoff_len = 4096;
        assert_eq!(case.plans().pop().unwrap().strategy.mlp_chunk_tokens, chunk_tokens, "{family}");
    }
}

/// The matrices of the experts that were merged last stay in memory while the next linear layer's are read.
#[test]
fn merging_is_planned_for_the_lora_of_experts_and_of_a_linear_layer_at_once() {
    for family in ["qwen3_moe_lora", "gpt_oss_lora"] {
        let reference = reference_folder().join(family);
        let mut base = open_base(&reference);
        base.merge(vec![open_adapter(&reference)]).unwrap();

        let file = fs::read(reference.join("adapter/adapter_model.safetensors")).unwrap();
        let tensors = SafeTensors::deserialize(&file).unwrap();
        let largest_pair = |module: &str| {
            let bytes = |name: &str| tensors.tensor(name).unwrap().data().len();
            let a_names = tensors.names().into_iter().filter(|name| name.contains(module) && name.contains("lora_A"));
            a_names.map(|name| bytes(name) + bytes(&name.replace("lora_A", "lora_B"))).max().unwrap()
        };
        let held = Bytes::from(largest_pair(".experts.") + largest_pair(".self_attn."));
        assert!(base.merging_bytes() >= held, "{family}: {} against {held}", base.merging_bytes());
    }
}
