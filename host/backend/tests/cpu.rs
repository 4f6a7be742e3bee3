//! Tests of the CPU backend, and of the checks in front of it. As unit tests, they would compile every kernel a second
//! time.

use fthost_backend::conformance::{LAYOUT, check, first_disagreement};
use fthost_backend::{
    AdamW, Backend, Candle, Costs, Cpu, DType, Device, Direction, DryRun, Error, ExpertOps, GroupedMatmul, Kernels,
    Layout, MAX_EXPERTS, MAX_TOP_K, Region, Result, Routing, Scan, ScanShape,
};

#[test]
fn every_cpu_kernel_conforms() {
    for kernels in Kernels::available().into_iter().chain([Kernels::EMULATED_AVX512]) {
        for (name, result) in check(&mut Cpu::device(LAYOUT, 3, kernels).unwrap()) {
            assert_eq!(result, Ok(()), "{name} on {kernels}");
        }
    }
}

#[test]
fn threads_change_no_bit() {
    let device = |threads| Cpu::device(LAYOUT, threads, Kernels::fastest()).unwrap();
    // The larger pool has more threads than most operations have rows or heads.
    for threads in [3, 64] {
        assert_eq!(first_disagreement(&mut device(1), &mut device(threads)), Ok(None), "{threads} threads");
    }
}

#[test]
fn overlapping_or_misshapen_buffers_are_refused() {
    let mut cpu = Cpu::device(LAYOUT, 1, Kernels::fastest()).unwrap();
    let square = cpu.push([4, 4], DType::F32).unwrap();
    let wide = cpu.push([4, 5], DType::F32).unwrap();
    assert!(matches!(cpu.matmul(square, 1.0, &[(square.n(), square.n())], &[]), Err(Error::Shape("matmul"))));
    assert!(matches!(cpu.matmul(square, 1.0, &[(wide.n(), wide.n())], &[]), Err(Error::Shape("matmul"))));
}

/// A GPU's kernels would write the bits of bf16 there.
#[test]
fn an_output_in_f16_is_refused() {
    let mut cpu = Cpu::device(LAYOUT, 1, Kernels::fastest()).unwrap();
    let half = cpu.push([2, 2], DType::F16).unwrap();
    let full = cpu.push([2, 2], DType::F32).unwrap();
    assert!(matches!(cpu.scale(half, 2.0), Err(Error::Shape("scale"))));
    assert!(matches!(cpu.copy(half, full), Err(Error::Shape("copy"))));
    cpu.copy(full, half).unwrap();
}

#[test]
fn routing_puts_nan_first_and_breaks_ties_by_the_lowest_id() {
    let mut cpu = Cpu::device(LAYOUT, 1, Kernels::fastest()).unwrap();
    let logits = cpu.push([2, 4], DType::F32).unwrap();
    let ids = cpu.push([2, 2], DType::U32).unwrap();
    let weights = cpu.push([2, 2], DType::F32).unwrap();
    cpu.write(logits, &[-200.0, -0.0, 0.0, 0.0, 1.0, f32::INFINITY, 2.0, -f32::NAN]).unwrap();
    for (renormalize, weight) in [(false, 1.0 / 3.0), (true, 0.5)] {
        cpu.route(&Routing { logits, renormalize, expert_scales: None, ids }, weights).unwrap();
        assert_eq!(cpu.read(ids).unwrap(), [1.0, 2.0, 3.0, 1.0]);
        let weights = cpu.read(weights).unwrap();
        assert!(weights[..2] == [weight; 2] && weights[2..].iter().all(|weight| weight.is_nan()), "{weights:?}");
    }
}

#[test]
fn routing_past_its_limits_and_a_ragged_stack_are_refused() {
    let mut cpu = Cpu::device(LAYOUT, 1, Kernels::fastest()).unwrap();
    for (experts, top_k) in [(MAX_EXPERTS + 1, 1), (MAX_EXPERTS, MAX_TOP_K + 1), (2, 3), (2, 0)] {
        let logits = cpu.push([1, experts], DType::F32).unwrap();
        let ids = cpu.push([1, top_k], DType::U32).unwrap();
        let weights = cpu.push([1, top_k], DType::F32).unwrap();
        let routed = cpu.route(&Routing { logits, renormalize: true, expert_scales: None, ids }, weights);
        assert!(matches!(routed, Err(Error::Shape("route"))), "{experts} experts, top {top_k}: {routed:?}");
    }
    let offsets = cpu.push_ids(&[0, 1, 2], 1).unwrap();
    let [x, out] = [(); 2].map(|()| cpu.push([2, 3], DType::F32).unwrap());
    let weights = cpu.push([7, 3], DType::F32).unwrap().t();
    let op = GroupedMatmul { offsets, x, weights, scale: 1.0, bias: None, accumulate: false };
    assert!(matches!(cpu.grouped_matmul(&op, out), Err(Error::Shape("grouped_matmul"))));
}

/// A token's result must not depend on how a batch is split, though that changes how many rows its expert has.
#[test]
fn an_experts_other_rows_change_no_bit() {
    let mut cpu = Cpu::device(LAYOUT, 2, Kernels::fastest()).unwrap();
    let mut noise = |shape: [usize; 2]| {
        let buf = cpu.push(shape, DType::F32).unwrap();
        cpu.write(buf, &(0..buf.elements()).map(|at| (at as f32).sin()).collect::<Vec<_>>()).unwrap();
        buf
    };
    let all_x = noise([150, 200]);
    for (weights, cols) in [(noise([70, 200]).t(), 70), (noise([200, 70]).n(), 70), (noise([20, 200]).t(), 20)] {
        let last_rows = [1, 5, 150].map(|rows| {
            let offsets = cpu.push_ids(&[0, rows as u32], 1).unwrap();
            let out = cpu.push([rows, cols], DType::F32).unwrap();
            let x = all_x.slice(150 - rows..150);
            let op = GroupedMatmul { offsets, x, weights, scale: 1.0, bias: None, accumulate: false };
            cpu.grouped_matmul(&op, out).unwrap();
            cpu.read(out.slice(rows - 1..rows)).unwrap()
        });
        assert!(last_rows.iter().all(|row| *row == last_rows[0]), "{weights:?}");
    }
}

#[test]
fn a_buffer_in_transit_is_kept_from_whatever_would_race_with_it() {
    let mut device = Cpu::device(Layout { frozen: 0, stack: 512, offload: 256 }, 1, Kernels::fastest()).unwrap();
    let [first, second] = [(); 2].map(|()| device.push([1, 2], DType::F32).unwrap());
    let slot = device.push_offload_slot(first).unwrap();
    device.write(first, &[1.0_f32, 2.0]).unwrap();
    device.transfer(first, slot, Direction::Offload).unwrap();
    device.transfer(second, slot, Direction::Prefetch).unwrap();
    assert!(device.read(first).is_ok() && device.zero(first).is_err() && device.read(second).is_err());
    device.wait_transfers().unwrap();
    assert_eq!(device.read(second).unwrap(), [1.0, 2.0]);
}

/// Runs `test` on each backend that needs no GPU. It is told whether the backend holds values.
fn on_every_backend(test: impl Fn(&mut Device, bool)) {
    let layout = Layout { frozen: 1024, stack: 2048, offload: 512 };
    test(&mut Cpu::device(layout, 1, Kernels::fastest()).unwrap(), true);
    test(&mut Candle::device(layout), true);
    test(&mut DryRun::device(Costs::CPU), false);
}

#[track_caller]
fn assert_frozen<T: std::fmt::Debug>(result: Result<T>) {
    assert!(matches!(result, Err(Error::FrozenWrite(_))), "{result:?}");
}

#[test]
fn no_computation_writes_frozen_weights() {
    on_every_backend(|device, holds_values| {
        let weight = device.frozen([2, 2], DType::F32).unwrap();
        device.write(weight, &[1.0_f32, 2.0, 3.0, 4.0]).unwrap();
        let [x, y, z] = [(); 3].map(|()| device.push_zeroed([2, 2], DType::F32).unwrap());
        let squared_norm = device.push_zeroed([1, 1], DType::F32).unwrap();
        let ids = device.push_ids(&[1, 0], 1).unwrap();
        assert_eq!([weight.region(), x.region()], [Region::Frozen, Region::Stack]);

        assert_frozen(device.zero(weight));
        assert_frozen(device.zero(weight.slice(1..2).with_cols(1)));
        assert_frozen(device.copy(weight, x));
        assert_frozen(device.scatter(weight, x, ids));
        assert_frozen(device.matmul(weight, 1.0, &[(x.n(), y.n())], &[weight]));
        assert_frozen(device.glu_backward(x, weight, y, fthost_backend::Activation::Silu));
        assert_frozen(device.adamw(&AdamW {
            values: weight,
            grads: x,
            first_moments: y,
            second_moments: z,
            squared_norm,
            max_norm: None,
            step: 1,
            learning_rate: 0.1,
            betas: [0.9, 0.99],
            epsilon: 1e-8,
            weight_decay: 0.1,
        }));

        device.copy(x, weight).unwrap();
        if holds_values {
            assert_eq!(device.read(x).unwrap(), [1.0, 2.0, 3.0, 4.0]);
        }
    });
}

#[test]
fn sealing_ends_loading_but_offloaded_layers_still_stream_in() {
    on_every_backend(|device, holds_values| {
        // Two layers are loaded through one buffer, and each is offloaded to a slot of its own.
        let buffer = device.frozen([1, 2], DType::F32).unwrap();
        let layers = [[1.0_f32, 2.0], [3.0, 4.0]].map(|values| {
            device.place_frozen(Some(buffer));
            let weight = device.frozen([1, 2], DType::F32).unwrap();
            let slot = device.push_offload_slot(buffer).unwrap();
            device.write(weight, &values).unwrap();
            device.transfer(buffer, slot, Direction::Offload).unwrap();
            device.wait_transfers().unwrap();
            (weight, slot, values)
        });
        device.place_frozen(None);
        device.seal_frozen();

        assert_frozen(device.write(buffer, &[0.0_f32; 2]));
        assert_frozen(device.upload(buffer, &mut |_| unreachable!("nothing may be read for a refused upload")));
        assert_frozen(device.frozen([1, 1], DType::F32));
        device.push_ids(&[7], 1).unwrap();
        for (weight, slot, values) in layers {
            device.transfer(buffer, slot, Direction::Prefetch).unwrap();
            device.wait_transfers().unwrap();
            if holds_values {
                assert_eq!(device.read(weight).unwrap(), values);
            }
        }
    });
}

#[test]
#[should_panic(expected = "two runs share a state")]
fn cached_scans_that_would_race_are_stopped() {
    let mut cpu = Cpu::device(LAYOUT, 1, Kernels::fastest()).unwrap();
    let shape = ScanShape { heads: 1, head_dim: 1, groups: 1, state: 1 };
    let xbc = cpu.push_zeroed([2, 3], DType::F32).unwrap();
    let [dt, out, states] = [(); 3].map(|()| cpu.push_zeroed([2, 1], DType::F32).unwrap());
    let zero = cpu.push_zeroed([1, 1], DType::F32).unwrap();
    let op = Scan {
        shape,
        xbc,
        dt,
        dt_bias: zero,
        a_log: zero,
        d: zero,
        positions: zero,
        dt_limits: [0.0, 1.0],
        scratch: zero,
    };
    let runs = cpu.push_ids(&[0, 1, 1, 1, 2, 1], 3).unwrap();
    let _ = cpu.scan_cached(&op, runs, states, out);
}
