//! The calls to the CUDA driver: one context, one stream, one allocation, and a small pinned buffer.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{DriverError, result};

use super::{Architecture, Compiler, Library};
use crate::{Buf, DType, Error, Fill, Result, Sink, chunk_ranges};

/// The size of the pinned buffer that all uploads and downloads go through.
pub const PINNED: usize = 8 << 20;

/// Returns a function that turns the driver's error from `call` into ours.
pub fn failed(call: &str) -> impl Fn(DriverError) -> Error {
    move |cause| {
        let meaning = cause.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Error::Cuda(format!("{call}: {:?}: {meaning}", cause.0))
    }
}

/// A buffer as `tensor.cuh` sees it. The default has a null address.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tensor {
    data: u64,
    dtype: u32,
    stride: u32,
}

/// The most blocks along a grid's second dimension.
pub const MAX_GRID_Y: usize = 65_535;

/// A kernel launch's grid, block size and dynamic shared memory.
#[derive(Clone, Copy)]
pub struct Launch {
    pub blocks: [usize; 2],
    pub threads: usize,
    pub shared_bytes: usize,
}

/// Lists a kernel's arguments. Each must have the type that its `.cu` file declares. The list
/// points to temporaries, so it must be made in the statement that launches the kernel.
macro_rules! arguments {
    ($($value:expr),*) => { [$(std::ptr::from_ref(&$value).cast_mut().cast::<std::ffi::c_void>()),*].as_slice() };
}
pub(super) use arguments;

/// What profiling has measured of one kernel.
#[derive(Default)]
pub struct KernelTiming {
    pub calls: u64,
    pub time: Duration,
}

/// An open GPU. It belongs to the thread that opened it, because it sets that thread's context.
pub struct Gpu {
    device: sys::CUdevice,
    pub stream: sys::CUstream,
    base: sys::CUdeviceptr,
    pinned: *mut u8,
    /// How much of the pinned buffer holds uploads that may not have left it yet.
    in_flight: usize,
    modules: Vec<sys::CUmodule>,
    functions: HashMap<&'static str, sys::CUfunction>,
    /// The calls and the time of each kernel, if they are measured.
    pub profile: Option<BTreeMap<&'static str, KernelTiming>>,
}

impl Gpu {
    /// Opens the first visible GPU, loads the libraries that suit it, and allocates `bytes` on it.
    pub fn open(bytes: usize, compiler: &Compiler) -> Result<Self> {
        Library::Driver.load(None)?;
        result::init().map_err(failed("cuInit"))?;
        let device = result::device::get(0).map_err(failed("cuDeviceGet"))?;
        // SAFETY: the device came from the driver.
        let attribute =
            |which| unsafe { result::device::get_attribute(device, which) }.map_err(failed("cuDeviceGetAttribute"));
        let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let architecture = Architecture::of_capability([major, minor]);
        let compiled = compiler.compile(architecture)?;
        Library::Cublas.load(Some(architecture))?;

        // SAFETY: each handle comes from the call before, and `drop` frees those that are set.
        unsafe {
            let context = result::primary_ctx::retain(device).map_err(failed("cuDevicePrimaryCtxRetain"))?;

            let mut gpu = Self {
                device,
                stream: null_mut(),
                base: 0,
                pinned: null_mut(),
                in_flight: 0,
                modules: Vec::new(),
                functions: HashMap::new(),
                profile: None,
            };
            result::ctx::set_current(context).map_err(failed("cuCtxSetCurrent"))?;
            gpu.stream =
                result::stream::create(result::stream::StreamKind::NonBlocking).map_err(failed("cuStreamCreate"))?;
            gpu.base = result::malloc_sync(bytes).map_err(|cause| match cause.0 {
                sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                    Error::Commit { bytes, cause: std::io::ErrorKind::OutOfMemory.into() }
                }
                _ => failed("cuMemAlloc")(cause),
            })?;
            gpu.pinned = result::malloc_host(PINNED, 0).map_err(failed("cuMemHostAlloc"))?.cast();
            gpu.pinned.write_bytes(0, PINNED);
            for (_, code) in compiled.modules {
                gpu.modules.push(result::module::load_data(code.as_ptr().cast()).map_err(failed("cuModuleLoadData"))?);
            }
            Ok(gpu)
        }
    }

    pub fn address(&self, buf: Buf) -> u64 {
        self.base + buf.offset as u64
    }

    pub fn tensor(&self, buf: Buf) -> Tensor {
        let dtype = match buf.dtype {
            DType::F32 | DType::U32 | DType::Quantized(_) => 0,
            DType::Bf16 => 1,
            DType::F16 => 2,
        };
        // Only kernels that take strided buffers read the stride, and `Checked` holds theirs to 32 bits.
        Tensor { data: self.address(buf), dtype, stride: buf.stride as u32 }
    }

    /// Waits until the stream is idle.
    pub fn synchronize(&mut self) -> Result {
        // SAFETY: the stream is ours.
        unsafe { result::stream::synchronize(self.stream) }.map_err(failed("cuStreamSynchronize"))?;
        self.in_flight = 0;
        Ok(())
    }

    /// Runs `enqueue`. When profiling, it waits before and after, to charge the time to `name`.
    pub fn timed(&mut self, name: &'static str, enqueue: impl FnOnce() -> Result) -> Result {
        if self.profile.is_none() {
            return enqueue();
        }
        self.synchronize()?;
        let started = Instant::now();
        enqueue()?;
        self.synchronize()?;
        if let Some(profile) = &mut self.profile {
            let timing = profile.entry(name).or_default();
            timing.calls += 1;
            timing.time += started.elapsed();
        }
        Ok(())
    }

    /// Uploads through the pinned buffer. It waits only when that is full, so the small uploads of a step never wait.
    pub fn upload(&mut self, buf: Buf, fill: Fill) -> Result {
        for piece in chunk_ranges(buf.bytes(), PINNED) {
            if self.in_flight + piece.len() > PINNED {
                self.synchronize()?;
            }
            // SAFETY: no copy is under way in this part of the pinned buffer, and `in_flight`
            // keeps it untouched until the next wait.
            unsafe {
                let staged = std::slice::from_raw_parts_mut(self.pinned.add(self.in_flight), piece.len());
                fill(staged)?;
                self.in_flight += piece.len().next_multiple_of(16);
                result::memcpy_htod_async(self.base + piece.start as u64, staged, self.stream)
                    .map_err(failed("cuMemcpyHtoDAsync"))?;
            }
        }
        Ok(())
    }

    pub fn download(&mut self, buf: Buf, sink: Sink) -> Result {
        for piece in chunk_ranges(buf.bytes(), PINNED) {
            let from = self.base + piece.start as u64;
            // SAFETY: the stream finishes earlier uploads before this copy overwrites their bytes,
            // and the wait comes before they are read.
            unsafe {
                sys::cuMemcpyDtoHAsync_v2(self.pinned.cast(), from, piece.len(), self.stream)
                    .result()
                    .map_err(failed("cuMemcpyDtoHAsync"))?;
                self.synchronize()?;
                sink(std::slice::from_raw_parts(self.pinned, piece.len()))?;
            }
        }
        Ok(())
    }

    pub fn zero(&mut self, buf: Buf) -> Result {
        let address = self.address(buf);
        let len = buf.bytes().len();
        let stream = self.stream;
        self.timed("zero", || {
            // SAFETY: it writes only device memory, inside our allocation.
            unsafe { result::memset_d8_async(address, 0, len, stream) }.map_err(failed("cuMemsetD8Async"))
        })
    }

    /// Looks a kernel up, and remembers it. A kernel must always ask for the same amount of shared memory.
    fn function(&mut self, name: &'static str, shared_bytes: i32) -> Result<sys::CUfunction> {
        if let Some(function) = self.functions.get(name) {
            return Ok(*function);
        }
        let symbol = CString::new(name).unwrap_or_default();
        // SAFETY: the modules are loaded.
        let mut lookups =
            self.modules.iter().map(|module| unsafe { result::module::get_function(*module, symbol.clone()) });
        let absent = Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_FOUND));
        let function = lookups.find(|lookup| *lookup != absent).unwrap_or(absent).map_err(failed(name))?;
        // More than 48 KiB has to be asked for.
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function came from the driver.
        unsafe { result::function::set_function_attribute(function, limit, shared_bytes) }
            .map_err(failed("cuFuncSetAttribute"))?;
        self.functions.insert(name, function);
        Ok(function)
    }

    /// Enqueues the kernel `name`, unless its grid is empty. `arguments` must come from [`arguments!`].
    pub fn launch(&mut self, name: &'static str, launch: Launch, arguments: &[*mut c_void]) -> Result {
        let Launch { blocks: [grid_x, grid_y], threads, shared_bytes } = launch;
        if grid_x == 0 || grid_y == 0 {
            return Ok(());
        }
        let function = self.function(name, checked_cast(shared_bytes)?)?;
        let stream = self.stream;
        let grid = (checked_cast(grid_x)?, checked_cast(grid_y)?, 1);
        let block = (checked_cast(threads)?, 1, 1);
        let shared = checked_cast(shared_bytes)?;
        self.timed(name, || {
            // SAFETY: the driver copies the arguments before it returns, and kernels touch only device memory.
            unsafe { result::launch_kernel(function, grid, block, shared, stream, &mut arguments.to_vec()) }
                .map_err(failed(name))
        })
    }
}

/// Gives the calling thread the context of the GPU that this process has opened. The context then lasts until the
/// process ends.
pub fn share_context() -> Result {
    Library::Driver.load(None)?;
    let device = result::device::get(0).map_err(failed("cuDeviceGet"))?;
    // SAFETY: each handle comes from the call before.
    unsafe {
        let context = result::primary_ctx::retain(device).map_err(failed("cuDevicePrimaryCtxRetain"))?;
        result::ctx::set_current(context).map_err(failed("cuCtxSetCurrent"))
    }
}

/// Converts a size to the integer type that the driver, cuBLAS or a kernel takes.
pub fn checked_cast<T: TryFrom<usize>>(size: usize) -> Result<T> {
    size.try_into().map_err(|_| Error::Cuda(format!("a size of {size} is too large for one launch")))
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // After a sticky error all of this fails, and only the process's exit frees the GPU.
        // SAFETY: each handle is ours, and nothing is under way after the wait.
        unsafe {
            if !self.stream.is_null() {
                let _ = self.synchronize();
                let _ = result::stream::destroy(self.stream);
            }
            for module in &self.modules {
                let _ = result::module::unload(*module);
            }
            if !self.pinned.is_null() {
                let _ = result::free_host(self.pinned.cast());
            }
            if self.base != 0 {
                let _ = result::free_sync(self.base);
            }
            let _ = result::primary_ctx::release(self.device);
        }
    }
}
