//! Dropout masks are computed again and never stored, so every pass over a row must find the same mask.

use fthost_backend::DType;
use fthost_engine::Engine;
use fthost_model::Targets;
use fthost_types::Strategy;

use crate::case::{Case, adamw, cpu, read_grads, read_values, relative_error};

/// Gives `work` a new adapter with dropout whose B is not zero. `strategy` replaces that of the fastest plan.
fn with_dropout<T>(rate: f64, strategy: Option<Strategy>, work: impl FnOnce(&Case, &mut Engine) -> T) -> T {
    let targets = Targets::Named(["q_proj", "down_proj", "lm_head"].map(String::from).into());
    let case = Case::new("llama", DType::F32).with_new_adapter(targets, rate);
    let mut plan = case.plans().pop().unwrap();
    let after_one_step = case.with_engine(&mut cpu(&plan), &plan, |engine| {
        case.forward_backward(engine);
        engine.optim_step(adamw(0.1)).unwrap();
        read_values(engine)
    });
    plan.strategy = strategy.unwrap_or(plan.strategy);
    case.with_engine(&mut cpu(&plan), &plan, |engine| {
        write_values(engine, &after_one_step);
        work(&case, engine)
    })
}

fn write_values(engine: &mut Engine, values: &[f32]) {
    let flat = engine.params().values;
    engine.device().write(flat, values).unwrap();
}

#[test]
fn dropout_survives_recomputation_and_splitting() {
    let gradient = |rate, strategy| {
        with_dropout(rate, strategy, |case, engine| {
            case.forward_backward(engine);
            read_grads(engine)
        })
    };
    let split = Strategy { micro_batch_tokens: 1, kept_layers: 0, mlp_chunk_tokens: 11, loss_chunk_tokens: 7 };
    let whole = gradient(0.3, None);
    assert!(relative_error(&gradient(0.3, Some(split)), &whole) < 1e-5);
    assert!(relative_error(&gradient(0.0, Some(split)), &whole) > 0.1);
}

#[test]
fn the_gradient_under_dropout_is_the_slope_of_the_loss() {
    with_dropout(0.3, None, |case, engine| {
        case.forward_backward(engine);
        let values = read_values(engine);
        let gradient = read_grads(engine);
        let norm = engine.optim_step(adamw(0.0)).unwrap().grad_norm;
        let mut loss_at = |distance: f32| {
            let moved = values.iter().zip(&gradient).map(|(value, slope)| value + distance * slope / norm as f32);
            write_values(engine, &moved.collect::<Vec<_>>());
            case.forward_backward(engine);
            engine.optim_step(adamw(0.0)).unwrap().loss
        };
        let ahead = loss_at(3e-3);
        let behind = loss_at(-3e-3);
        assert!(((ahead - behind) / 6e-3 / norm - 1.0).abs() < 2e-3, "{ahead} - {behind} against {norm}");
    });
}
