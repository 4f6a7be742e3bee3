//! Objectives over groups of rows: DPO, KTO and the reward model.

use fthost_backend::DType;
use fthost_engine::{
    Dpo, Engine, GroupObjective, Kto, Plan, RewardModel, Row, RowOutputs, Sft, StepResult, TrainPass, ValueHeadInit,
    ValueHeadSpec,
};
use fthost_model::{HeadOutput, Noise, Targets};
use fthost_types::{AdamWConfig, DpoConfig, Offload, Policy, PreferenceLoss};

use crate::case::{
    Case, RowList, adamw, cpu, families, floats, read_grads, read_json, read_row, read_values, relative_error,
};

const PASS: TrainPass = TrainPass { seed: 3, step: 1, temperature: 1.0, returns_log_probs: true };

fn dpo(config: DpoConfig, reference: &[f64]) -> Dpo<'_> {
    Dpo { config, reference, logs_logits: true, label_weights: None }
}

/// Returns a case with the reference's two pairs, of which neither fits in one row of `cutoff_len`.
fn with_pairs(family: &str, output: HeadOutput) -> Case {
    let mut case = Case::new(family, DType::F32);
    let expected = read_json(case.folder.join("../llama/expected.json"));
    let pairs = expected["dpo"]["pairs"].as_array().unwrap();
    case.rows = RowList(pairs.iter().flat_map(|pair| [&pair["chosen"], &pair["rejected"]].map(read_row)).collect());
    let vocab_size = case.base.spec.vocab_size() as u32;
    for row in &mut case.rows.0 {
        for id in row.ids.iter_mut().chain(row.labels.iter_mut().flatten()) {
            *id %= vocab_size;
        }
    }
    case.cutoff_len = case.rows.0.iter().map(|row| row.ids.len()).max().unwrap();
    case.group_output = Some(output);
    if output == HeadOutput::Rewards {
        let init = ValueHeadInit::after_adapter(42, &case.lora.layout);
        case.lora.value_head = Some(ValueHeadSpec { hidden_size: case.base.spec.hidden_size(), dropout: 0.1, init });
    }
    case
}

/// Returns the leanest plan, which runs a pair one row at a time, and one with room for whole pairs.
fn lean_and_roomy(case: &mut Case) -> [Plan; 2] {
    let lean = case.plans().remove(0);
    case.cutoff_len *= 4;
    [lean, case.plans().pop().unwrap()]
}

fn step(engine: &mut Engine, case: &Case, objective: &dyn GroupObjective) -> (StepResult, Vec<f32>) {
    engine.forward_backward_groups(&case.rows, objective, 2.0, PASS).unwrap();
    let grads = read_grads(engine);
    (engine.optim_step(adamw(0.0)).unwrap(), grads)
}

#[test]
fn dpo_matches_pytorch_whether_or_not_a_pair_fits_one_micro_batch() {
    let mut case = with_pairs("llama", HeadOutput::LogProbs);
    let expected = &read_json(case.folder.join("expected.json"))["dpo"];
    let tensors = std::fs::read(case.folder.join("expected.safetensors")).unwrap();
    for plan in lean_and_roomy(&mut case) {
        case.with_engine(&mut cpu(&plan), &plan, |engine| {
            let reference = engine.summed_log_probs(&case.rows, Policy::Base).unwrap();
            let objective = dpo(DpoConfig::default(), &reference);
            let evaluated = engine.evaluate_groups(&case.rows, &objective, 1.0).unwrap().metrics.means();
            engine.forward_backward_groups(&case.rows, &objective, 2.0, PASS).unwrap();
            for tensor in engine.params().named_tensors(engine.params().grads, "") {
                let found = engine.device().read(tensor.buf).unwrap();
                let error = relative_error(&found, &floats(&tensors, &format!("dpo.grad.{}", tensor.name)));
                assert!(error < 1e-4, "the gradient of {} is off by {error}", tensor.name);
            }
            for loss in [evaluated["loss"], engine.optim_step(adamw(0.0)).unwrap().loss] {
                assert!((loss - expected["loss"].as_f64().unwrap()).abs() < 1e-5, "{loss}");
            }
        });
    }
}

#[test]
fn micro_batches_and_offloading_change_only_rounding_under_dropout_and_noise_in_every_family() {
    for family in families() {
        for output in [HeadOutput::LogProbs, HeadOutput::Rewards] {
            let mut case = with_pairs(&family, output);
            case.lora.layout.spec.dropout = 0.2;
            case.noise = Noise { dropout: true, neftune_alpha: Some(0.5) };
            let simpo = dpo(DpoConfig { loss: PreferenceLoss::Simpo, ..DpoConfig::default() }, &[]);
            let objective: &dyn GroupObjective = if output == HeadOutput::Rewards { &RewardModel } else { &simpo };
            let run =
                |case: &Case, plan| case.with_engine(&mut cpu(plan), plan, |engine| step(engine, case, objective));
            let [lean, _] = lean_and_roomy(&mut case);
            let (lean_step, lean_grads) = run(&case, &lean);
            case.storage.offload = Offload::All;
            let roomy = case.plans().pop().unwrap();
            let (roomy_step, roomy_grads) = run(&case, &roomy);
            assert!((lean_step.loss - roomy_step.loss).abs() < 1e-5, "{family}: {lean_step:?}, {roomy_step:?}");
            let error = relative_error(&lean_grads, &roomy_grads);
            assert!(error < 1e-4, "{family}, {output:?}: the gradients differ by {error}");
        }
    }
}

#[test]
fn a_reward_models_gradient_predicts_the_change_of_its_loss() {
    let mut case = with_pairs("llama", HeadOutput::Rewards);
    let [_, plan] = lean_and_roomy(&mut case);
    case.with_engine(&mut cpu(&plan), &plan, |engine| {
        let values = read_values(engine);
        let (StepResult { grad_norm, .. }, grads) = step(engine, &case, &RewardModel);
        let distance = 2e-3;
        let mut loss_along_gradient = |distance: f64| {
            let factor = (distance / grad_norm) as f32;
            let moved: Vec<_> = values.iter().zip(&grads).map(|(value, grad)| value + factor * grad).collect();
            let flat = engine.params().values;
            engine.device().write(flat, &moved).unwrap();
            step(engine, &case, &RewardModel).0.loss
        };
        let slope = (loss_along_gradient(distance) - loss_along_gradient(-distance)) / (2.0 * distance);
        assert!((slope / grad_norm - 1.0).abs() < 2e-3, "{slope} against {grad_norm}");
    });
}

#[test]
fn a_step_changes_every_tensor_but_those_of_the_head_that_its_loss_does_not_use() {
    let with_targets = |targets: &[&str]| {
        let targets = Targets::Named(targets.iter().map(ToString::to_string).collect());
        with_pairs("llama", HeadOutput::Rewards).with_new_adapter(targets, 0.0).with_dora()
    };
    for case in [
        with_targets(&["v_proj", "lm_head"]),
        with_targets(&["v_proj"]).with_trained_modules(&["embed_tokens", "lm_head"], &[]),
        with_targets(&["v_proj"]).with_trained_modules(&["norm"], &[1, 2]),
    ] {
        let plan = &case.plans()[0];
        case.with_engine(&mut cpu(plan), plan, |engine| {
            let tensors = engine.params().named_tensors(engine.params().values, "");
            for unused_head in ["lm_head", "v_head"] {
                let before: Vec<_> = tensors.iter().map(|tensor| engine.device().read(tensor.buf).unwrap()).collect();
                if unused_head == "lm_head" {
                    engine.forward_backward_groups(&case.rows, &RewardModel, 2.0, PASS).unwrap();
                } else {
                    case.forward_backward(engine);
                }
                // Without momentum, nothing of the first step's gradient reaches the second.
                engine.optim_step(AdamWConfig { betas: [0.0, 0.999], ..adamw(1e-2) }).unwrap();
                for (tensor, before) in tensors.iter().zip(before) {
                    let is_unused = tensor.name.contains(unused_head) || tensor.name == "v_head.summary.bias";
                    let is_unchanged = engine.device().read(tensor.buf).unwrap() == before;
                    assert_eq!(is_unchanged, is_unused, "{} in a step without {unused_head}", tensor.name);
                }
            }
        });
    }
}

#[test]
fn every_objectives_weights_are_the_negated_derivatives_of_its_loss() {
    let reference = [-2.5, -1.0];
    let label_weights = [vec![1.0, 0.5], vec![2.0, 1.0, 0.25]];
    let kto = |is_desirable| Kto {
        beta: 0.4,
        desirable_weight: 1.5,
        undesirable_weight: 0.7,
        sft_weight: 0.3,
        kl: 0.2,
        is_desirable,
        reference: &reference,
    };
    let mut objectives: Vec<Box<dyn GroupObjective>> =
        vec![Box::new(RewardModel), Box::new(kto(&[true])), Box::new(kto(&[false]))];
    for loss in PreferenceLoss::ALL {
        let config = DpoConfig { loss, beta: 0.3, label_smoothing: 0.1, sft_weight: 0.2, simpo_gamma: 0.5 };
        objectives.push(Box::new(dpo(config, &reference)));
        objectives.push(Box::new(Dpo { label_weights: Some(&label_weights), ..dpo(config, &reference) }));
    }
    let rows = [vec![-0.5, -1.25], vec![-0.25, -1.0, -0.75]].map(|values| RowOutputs { values, mean_logit: None });
    let delta = 1.0 / 1024.0;
    for (index, objective) in objectives.iter().enumerate() {
        let rows = &rows[..objective.group_size()];
        for (row, weights) in objective.loss(0, rows).weights.iter().enumerate() {
            assert_eq!(weights.len(), rows[row].values.len());
            for (label, weight) in weights.iter().enumerate() {
                let loss_at = |delta: f32| {
                    let mut moved = rows.to_vec();
                    moved[row].values[label] += delta;
                    objective.loss(0, &moved).loss
                };
                let slope = (loss_at(delta) - loss_at(-delta)) / f64::from(2.0 * delta);
                assert!(slope != 0.0 && (slope + f64::from(*weight)).abs() < 1e-5, "{index}: {slope}, {weight}");
            }
        }
    }
}

#[test]
fn a_plan_for_groups_is_exact_for_its_fullest_batch() {
    let mut case = with_pairs("qwen3", HeadOutput::LogProbs);
    case.cutoff_len = 300;
    let full_row = Row { ids: vec![5; 300], labels: vec![Some(5); 300], ..Row::default() };
    case.rows.0 = vec![full_row; 2];
    for plan in case.plans() {
        let mut device = cpu(&plan);
        case.with_engine(&mut device, &plan, |engine| step(engine, &case, &dpo(DpoConfig::default(), &[0.0; 2])));
        let peak = device.take_peak();
        // The dry run counts a label in each row's first position, which has none.
        assert!(peak.stack <= plan.layout.stack && peak.stack + 4096 > plan.layout.stack, "{peak:?}, {plan:?}");
    }
}

#[test]
fn neftune_changes_training_alone_and_differs_from_step_to_step() {
    let mut case = Case::new("llama", DType::F32);
    let losses = |case: &Case| {
        let plan = &case.plans()[0];
        case.with_engine(&mut cpu(plan), plan, |engine| {
            let scored = engine.summed_log_probs(&case.rows, Policy::Current).unwrap();
            let trained = [0, 0, 1].map(|step| {
                engine.forward_backward(&case.rows, &Sft, TrainPass { step, ..PASS }).unwrap();
                engine.optim_step(adamw(0.0)).unwrap().loss
            });
            (scored, trained)
        })
    };
    let (plain_scores, [plain, ..]) = losses(&case);
    case.noise.neftune_alpha = Some(5.0);
    let (scores, [first, again, next]) = losses(&case);
    assert_eq!(scores, plain_scores);
    assert!(first == again && first != next && first != plain, "{plain}, {first}, {again}, {next}");
}
