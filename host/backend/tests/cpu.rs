//! The CPU backend. As unit tests, these would compile every kernel a second time.

use fthost_backend::conformance::{LAYOUT, check, first_disagreement};
use fthost_backend::{Backend, Cpu, DType, Direction, Error, Kernels, Layout};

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
    let [mut one, mut three] = [1, 3].map(|threads| Cpu::device(LAYOUT, threads, Kernels::fastest()).unwrap());
    assert_eq!(first_disagreement(&mut one, &mut three), Ok(None));
}

#[test]
fn overlapping_or_misshapen_buffers_are_refused() {
    let mut cpu = Cpu::device(LAYOUT, 1, Kernels::fastest()).unwrap();
    let square = cpu.push([4, 4], DType::F32).unwrap();
    let wide = cpu.push([4, 5], DType::F32).unwrap();
    assert!(matches!(cpu.matmul(square, 1.0, &[(square.n(), square.n())], &[]), Err(Error::Shape("matmul"))));
    assert!(matches!(cpu.matmul(square, 1.0, &[(wide.n(), wide.n())], &[]), Err(Error::Shape("matmul"))));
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
