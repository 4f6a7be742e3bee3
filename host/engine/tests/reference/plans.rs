//! Holds the engine to its own plans.

use fthost_backend::DType;
use fthost_engine::Row;
use fthost_model::Targets;

use crate::case::{Case, cpu};

#[test]
fn every_plan_is_exact_for_its_fullest_batch() {
    let mut case = Case::new("qwen3", DType::F32).with_new_adapter(Targets::All, 0.1);
    case.cutoff_len = 600;
    let plans = case.plans();
    assert!(plans.len() > 2);
    for plan in plans {
        let full_row = Row { ids: vec![5; 600], labels: vec![Some(5); 600], ..Row::default() };
        case.rows.0 = vec![full_row; plan.strategy.micro_batch_tokens / 600];
        let mut device = cpu(&plan);
        case.with_engine(&mut device, &plan, |engine| case.forward_backward(engine));
        assert_eq!(device.take_peak(), plan.layout);
    }
}
