//! Holds mixtures of experts to their plans. `parity` holds them to transformers and PEFT.

use fthost_backend::DType;
use fthost_engine::Row;

use crate::case::{Case, cpu};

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
