//! Data parallel training, with a thread for each rank.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::sync::{Barrier, Mutex};

use fthost_backend::DType;
use fthost_engine::{Engine, ProcessGroup, Relay, Sft};
use fthost_model::Targets;
use fthost_types::{Error, RankInfo, Result};
use serde_json::{Value, json};

use crate::case::{Case, adamw, cpu, read_values, relative_error};

/// Where the ranks' threads exchange their values.
struct Exchange {
    values: Mutex<Vec<Value>>,
    barrier: Barrier,
}

struct ThreadRelay<'a> {
    exchange: &'a Exchange,
    rank: usize,
    started: RefCell<VecDeque<Vec<u8>>>,
}

impl Relay for ThreadRelay<'_> {
    fn all_gather(&self, value: Value) -> Result<Vec<Value>> {
        self.exchange.values.lock().unwrap()[self.rank] = value;
        self.exchange.barrier.wait();
        let values = self.exchange.values.lock().unwrap().clone();
        self.exchange.barrier.wait();
        Ok(values)
    }

    fn start_all_reduce(&self, values: Vec<u8>) {
        self.started.borrow_mut().push_back(values);
    }

    fn finish_all_reduce(&self) -> Result<Vec<u8>> {
        let own = self.started.borrow_mut().pop_front().unwrap();
        let mut sums = vec![0.0_f32; own.len() / 4];
        for of_rank in self.all_gather(json!(own))? {
            let bytes: Vec<u8> = serde_json::from_value(of_rank).unwrap();
            for (sum, value) in sums.iter_mut().zip(bytes.as_chunks().0) {
                *sum += f32::from_le_bytes(*value);
            }
        }
        Ok(sums.into_iter().flat_map(f32::to_le_bytes).collect())
    }

    fn abort_handle(&self) -> Box<dyn FnOnce(Error) + Send> {
        Box::new(|error| panic!("{error}"))
    }
}

/// Runs `work` on each rank, with the rank's number, and returns the results in rank order.
fn on_ranks<T: Send>(world_size: usize, work: impl Fn(usize, &Case, &mut Engine) -> T + Sync) -> Vec<T> {
    on_ranks_with(|| Case::new("llama", DType::F32).with_new_adapter(Targets::All, 0.2), world_size, work)
}

/// Works like [`on_ranks`], for the case that `new_case` makes.
fn on_ranks_with<T: Send>(
    new_case: impl Fn() -> Case + Sync,
    world_size: usize,
    work: impl Fn(usize, &Case, &mut Engine) -> T + Sync,
) -> Vec<T> {
    let exchange = &Exchange { values: Mutex::new(vec![Value::Null; world_size]), barrier: Barrier::new(world_size) };
    let on_rank = &|rank| {
        let relay = ThreadRelay { exchange, rank, started: RefCell::default() };
        let group = ProcessGroup::new(RankInfo { rank, world_size }, &relay);
        let case = new_case();
        let plan = &case.plans()[0];
        case.with_engine_in_group(&mut cpu(plan), &group, plan, |engine| work(rank, &case, engine))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..world_size).map(|rank| scope.spawn(move || on_rank(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn the_world_size_changes_only_rounding_and_all_ranks_hold_the_same_bits() {
    let train = |_, case: &Case, engine: &mut Engine| {
        let mut last_loss = 0.0;
        for _ in 0..3 {
            case.forward_backward(engine);
            last_loss = engine.optim_step(adamw(1e-2)).unwrap().loss;
        }
        (last_loss, read_values(engine))
    };
    let (loss_alone, values_alone) = on_ranks(1, train).remove(0);
    let of_ranks = on_ranks(3, train);
    assert!(of_ranks.iter().all(|of_rank| *of_rank == of_ranks[0]));
    let (loss, values) = &of_ranks[0];
    assert!((loss - loss_alone).abs() < 1e-5, "{loss} against {loss_alone}");
    assert!(relative_error(values, &values_alone) < 1e-3);
}

/// With a row or none for each rank, some experts get no token on some ranks.
#[test]
fn ranks_sum_the_gradients_of_experts_and_of_shared_keys() {
    let step = |_, case: &Case, engine: &mut Engine| {
        case.forward_backward(engine);
        engine.optim_step(adamw(1e-2)).unwrap().grad_norm
    };
    for family in ["qwen3_moe_lora", "gpt_oss_lora", "gemma4"] {
        let new_case = || Case::new(family, DType::F32);
        let alone = on_ranks_with(new_case, 1, step)[0];
        for norm in on_ranks_with(new_case, 4, step) {
            assert!((norm / alone - 1.0).abs() < 1e-5, "{family}: {norm} against {alone}");
        }
    }
}

/// Each rank reads other tokens, and so has a gradient for other rows of the embedding.
#[test]
fn ranks_sum_the_gradients_of_trained_rows_and_of_whole_modules() {
    let train = |_, case: &Case, engine: &mut Engine| {
        case.forward_backward(engine);
        let grad_norm = engine.optim_step(adamw(1e-2)).unwrap().grad_norm;
        (grad_norm, read_values(engine))
    };
    for (family, whole, has_rows) in
        [("llama", "norm", true), ("llama3", "norm", true), ("llama3", "embed_tokens", false)]
    {
        let new_case = || {
            let case = Case::new(family, DType::F32).with_new_adapter(Targets::All, 0.2).with_dora();
            let last_inputs: BTreeSet<_> = case.rows.0.iter().map(|row| row.ids[row.ids.len() - 2]).collect();
            let ids = if has_rows { Vec::from_iter(last_inputs) } else { Vec::new() };
            case.with_trained_modules(&[whole], &ids)
        };
        let (norm_alone, values_alone) = on_ranks_with(new_case, 1, train).remove(0);
        let of_ranks = on_ranks_with(new_case, 2, train);
        assert!(of_ranks[0] == of_ranks[1], "{family}, {whole}");
        let (norm, values) = &of_ranks[0];
        assert!((norm / norm_alone - 1.0).abs() < 1e-5, "{family}, {whole}: {norm} against {norm_alone}");
        assert!(relative_error(values, &values_alone) < 1e-3, "{family}, {whole}");
    }
}

#[test]
fn a_broadcast_gives_every_rank_the_values_of_rank_zero() {
    let of_ranks = on_ranks(2, |rank, _, engine| {
        let flat = engine.params().values;
        engine.device().write(flat, &vec![rank as f32 + 1.5; flat.elements()]).unwrap();
        engine.broadcast_state().unwrap();
        read_values(engine)
    });
    assert!(of_ranks.iter().flatten().all(|value| *value == 1.5));
}

#[test]
fn an_evaluation_that_one_rank_stops_is_stopped_for_all() {
    let evaluate = |stopping_rank| {
        on_ranks(2, |rank, case, engine| {
            let batch = crate::case::RowList(case.rows.0.clone());
            let totals = engine.evaluate([Ok(batch)].into_iter(), &Sft, || Some(rank) == stopping_rank).unwrap();
            totals.map(|totals| totals.loss_sum)
        })
    };
    assert_eq!(evaluate(Some(1)), [None, None]);
    let finished = evaluate(None);
    assert!(finished[0].is_some_and(|loss_sum| loss_sum > 0.0) && finished[0] == finished[1]);
}
