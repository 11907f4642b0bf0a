//! The part of `<cuda.h>` that is used, under its own names. A test compares the two.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{CStr, c_char, c_float, c_int, c_uchar, c_uint, c_void};

use super::{Error, Result};
use crate::sys::fork::PerProcess;

macro_rules! declare {
    (
        $(type $alias:ident = $kind:ty;)*
        $(const $constant:ident = $value:expr;)*
        $(fn $function:ident($($argument:ty),*);)*
    ) => {
        $(pub type $alias = $kind;)*
        $(pub const $constant: c_uint = $value;)*

        /// `libcuda`, which stays loaded.
        pub struct Driver {
            $(pub $function: unsafe extern "C" fn($($argument),*) -> CUresult,)*
        }

        impl Driver {
            fn bind(file: &libloading::Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the header gives the functions these types, as the test below checks.
                unsafe { Ok(Self { $($function: *file.get(stringify!($function).as_bytes())?,)* }) }
            }
        }

        #[cfg(test)]
        const SIZES: &[(&str, usize)] = &[$((stringify!($alias), size_of::<$alias>())),*];
        #[cfg(test)]
        const CONSTANTS: &[(&str, c_uint)] = &[$((stringify!($constant), $constant)),*];
        #[cfg(test)]
        const PROTOTYPES: &[(&str, &[&str])] =
            &[$((stringify!($function), &[$(stringify!($argument)),*])),*];
    };
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Opaque(pub [u8; 64]);

declare! {
    type CUresult = c_uint;
    type CUdevice = c_int;
    type CUdeviceptr = u64;
    type CUcontext = *mut c_void;
    type CUmodule = *mut c_void;
    type CUfunction = *mut c_void;
    type CUstream = *mut c_void;
    type CUevent = *mut c_void;
    type CUipcMemHandle = Opaque;
    type CUuuid = super::Uuid;
    type CUpointer_attribute = c_uint;
    type CUstreamCaptureStatus = c_uint;
    type cuuint32_t = u32;
    type CUDA_MEMCPY2D = super::runtime::RowCopy;

    const CUDA_SUCCESS = 0;
    const CUDA_ERROR_INVALID_VALUE = 1;
    const CUDA_ERROR_OUT_OF_MEMORY = 2;
    const CUDA_ERROR_NO_DEVICE = 100;
    const CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704;
    const CU_EVENT_DISABLE_TIMING = 2;
    const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1;
    const CU_MEMHOSTREGISTER_DEVICEMAP = 2;
    const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9;
    const CU_STREAM_CAPTURE_STATUS_NONE = 0;
    const CU_STREAM_NON_BLOCKING = 1;
    const CU_STREAM_WAIT_VALUE_GEQ = 0;
    const CU_STREAM_WRITE_VALUE_DEFAULT = 0;

    const CUDA_ERROR_NOT_FOUND = 500;
    const CUDA_ERROR_NOT_READY = 600;
    const CU_EVENT_DEFAULT = 0;
    const CU_MEMHOSTALLOC_PORTABLE = 1;
    const CU_MEMORYTYPE_UNIFIED = 4;

    const CUDA_ERROR_ECC_UNCORRECTABLE = 214;
    const CUDA_ERROR_NVLINK_UNCORRECTABLE = 220;
    const CUDA_ERROR_ILLEGAL_ADDRESS = 700;
    const CUDA_ERROR_LAUNCH_TIMEOUT = 702;
    const CUDA_ERROR_ASSERT = 710;
    const CUDA_ERROR_HARDWARE_STACK_ERROR = 714;
    const CUDA_ERROR_ILLEGAL_INSTRUCTION = 715;
    const CUDA_ERROR_MISALIGNED_ADDRESS = 716;
    const CUDA_ERROR_INVALID_ADDRESS_SPACE = 717;
    const CUDA_ERROR_INVALID_PC = 718;
    const CUDA_ERROR_LAUNCH_FAILED = 719;
    const CUDA_ERROR_MPS_CLIENT_TERMINATED = 810;
    const CUDA_ERROR_EXTERNAL_DEVICE = 911;

    fn cuInit(c_uint);
    fn cuGetErrorName(CUresult, *mut *const c_char);
    fn cuDeviceGetCount(*mut c_int);
    fn cuDeviceGet(*mut CUdevice, c_int);
    fn cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
    fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    fn cuCtxPushCurrent_v2(CUcontext);
    fn cuCtxPopCurrent_v2(*mut CUcontext);
    fn cuCtxSynchronize();
    fn cuCtxEnablePeerAccess(CUcontext, c_uint);
    fn cuModuleLoadData(*mut CUmodule, *const c_void);
    fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    fn cuMemAlloc_v2(*mut CUdeviceptr, usize);
    fn cuMemFree_v2(CUdeviceptr);
    fn cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    fn cuMemHostUnregister(*mut c_void);
    fn cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    fn cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream);
    fn cuPointerGetAttribute(*mut c_void, CUpointer_attribute, CUdeviceptr);
    fn cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
    fn cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
    fn cuIpcCloseMemHandle(CUdeviceptr);
    fn cuStreamCreate(*mut CUstream, c_uint);
    fn cuStreamDestroy_v2(CUstream);
    fn cuStreamSynchronize(CUstream);
    fn cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
    fn cuStreamWaitEvent(CUstream, CUevent, c_uint);
    fn cuStreamWaitValue32_v2(CUstream, CUdeviceptr, cuuint32_t, c_uint);
    fn cuStreamWriteValue32_v2(CUstream, CUdeviceptr, cuuint32_t, c_uint);
    fn cuEventCreate(*mut CUevent, c_uint);
    fn cuEventDestroy_v2(CUevent);
    fn cuEventRecord(CUevent, CUstream);
    fn cuEventSynchronize(CUevent);
    fn cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );

    fn cuDeviceGetName(*mut c_char, c_int, CUdevice);
    fn cuMemGetInfo_v2(*mut usize, *mut usize);
    fn cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
    fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    fn cuMemFreeHost(*mut c_void);
    fn cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    fn cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream);
    fn cuStreamQuery(CUstream);
    fn cuEventQuery(CUevent);
    fn cuEventElapsedTime(*mut c_float, CUevent, CUevent);
}

const LIBRARY: &str = "libcuda.so.1";

/// One of the driver's objects.
#[derive(Clone, Copy)]
pub struct Handle(pub *mut c_void);

// SAFETY: only the driver follows a handle, and it takes calls from any thread.
unsafe impl Send for Handle {}
// SAFETY: a shared `Handle` gives out only a copy of the pointer, which may be sent.
unsafe impl Sync for Handle {}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        static DRIVER: PerProcess<Result<Driver>> = PerProcess::new(Driver::load);
        DRIVER.as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: the driver's initialisers need nothing of us. It is leaked, so bound functions
        // last.
        let file = unsafe { libloading::Library::new(LIBRARY) };
        let driver = file.and_then(|file| Self::bind(Box::leak(Box::new(file))));
        let driver = driver.map_err(|error| match error.to_string() {
            text if is_missing(&text) => Error::Unavailable(format!("there is no {LIBRARY}")),
            text => Error::Unusable(text),
        })?;
        // SAFETY: it takes no pointer, and CUDA lets any thread repeat it.
        let result = unsafe { (driver.cuInit)(0) };
        match driver.check("start CUDA", result).map_err(|error| error.to_string()) {
            Ok(()) => Ok(driver),
            Err(text) if result == CUDA_ERROR_NO_DEVICE => Err(Error::Unavailable(text)),
            Err(text) => Err(Error::Unusable(text)),
        }
    }

    pub fn check(&self, action: &'static str, result: CUresult) -> Result<()> {
        match result {
            CUDA_SUCCESS => Ok(()),
            CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(action)),
            CUDA_ERROR_ECC_UNCORRECTABLE
            | CUDA_ERROR_NVLINK_UNCORRECTABLE
            | CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_LAUNCH_TIMEOUT
            | CUDA_ERROR_ASSERT
            | CUDA_ERROR_HARDWARE_STACK_ERROR
            | CUDA_ERROR_ILLEGAL_INSTRUCTION
            | CUDA_ERROR_MISALIGNED_ADDRESS
            | CUDA_ERROR_INVALID_ADDRESS_SPACE
            | CUDA_ERROR_INVALID_PC
            | CUDA_ERROR_LAUNCH_FAILED
            | CUDA_ERROR_MPS_CLIENT_TERMINATED
            | CUDA_ERROR_EXTERNAL_DEVICE => {
                Err(Error::Faulted { action, answer: self.name(result) })
            }
            _ => Err(Error::Refused { action, answer: self.name(result) }),
        }
    }

    fn name(&self, result: CUresult) -> String {
        let mut name = std::ptr::null();
        // SAFETY: on success, the driver points `name` at a static string.
        unsafe {
            match (self.cuGetErrorName)(result, &mut name) {
                CUDA_SUCCESS => CStr::from_ptr(name).to_string_lossy().into_owned(),
                _ => format!("error {result}"),
            }
        }
    }
}

/// The loader gives only a `text`. That names the file at fault, which may be one that the driver
/// needs, and ends with the reason in the user's language.
fn is_missing(text: &str) -> bool {
    let not_found = std::io::Error::from_raw_os_error(libc::ENOENT).to_string();
    let reason = not_found.rsplit_once(" (").map_or(&*not_found, |(words, _)| words);
    text.contains(&format!("{LIBRARY}: ")) && text.ends_with(reason)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    const PRELUDE: &str = "#include <cuda.h>\n#include <string_view>\n#include <type_traits>\n\
        #define QUOTE(name) #name\n#define NAME(macro) QUOTE(macro)\n\
        using c_char = char; using c_uchar = unsigned char; using c_int = int;\n\
        using c_float = float;\n\
        using c_uint = unsigned; using c_void = void; using usize = size_t;\n";

    fn in_c(rust: &str) -> String {
        match (rust.strip_prefix("*mut "), rust.strip_prefix("*const ")) {
            (Some(target), _) => format!("{} *", in_c(target)),
            (_, Some(target)) => format!("{} const *", in_c(target)),
            _ => rust.into(),
        }
    }

    #[test]
    fn types_constants_and_prototypes_are_the_headers() {
        let Some(folder) = std::env::var_os("CUDA_HEADERS") else {
            return match cfg!(target_arch = "x86_64") {
                true => test_skip::skip("needs CUDA_HEADERS, which `cargo xtask test` sets"),
                false => test_skip::skip_on_this_machine("CUDA's tools are for x86-64"),
            };
        };
        let mut program = String::from(PRELUDE);
        for (name, size) in SIZES {
            program += &format!("static_assert(sizeof({name}) == {size});\n");
        }
        for (name, value) in CONSTANTS {
            program += &format!("static_assert({name} == {value});\n");
        }
        for (name, arguments) in PROTOTYPES {
            let arguments = Vec::from_iter(arguments.iter().map(|it| in_c(it))).join(", ");
            // The header renames a function to its latest version, and declares no other.
            program += &format!("static_assert(std::string_view(NAME({name})) == \"{name}\");\n");
            program += &format!(
                "static_assert(std::is_same_v<decltype({name}), CUresult({arguments})>);\n"
            );
        }
        let mut compiler = Command::new("c++");
        compiler.args(["-std=c++17", "-fsyntax-only", "-xc++", "-", "-I"]).arg(folder);
        let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(program.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
