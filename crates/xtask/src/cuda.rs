//! Compiling the GPU's kernels with NVIDIA's tools from PyPI, and running the tests on a GPU.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use xshell::{Shell, cmd};

/// The first of CUDA 12, so that every driver since takes its PTX.
const PACKAGES: [&str; 3] = [
    "nvidia-cuda-nvrtc-cu12==12.0.140",
    "nvidia-cuda-nvcc-cu12==12.0.140",
    "nvidia-cuda-runtime-cu12==12.0.146",
];

const SOURCE: &str = "crates/hcomm/src/cuda/kernels.cu";
const PTX: &str = "crates/hcomm/src/cuda/kernels.ptx";

/// Arithmetic as the processor's: subnormals kept, division exact, and nothing fused.
const OPTIONS: [&str; 5] = [
    "--gpu-architecture=compute_70",
    "--std=c++17",
    "--ftz=false",
    "--prec-div=true",
    "--fmad=false",
];

pub fn write_ptx(shell: &Shell) -> Result<()> {
    Ok(shell.write_file(PTX, compile(shell, &install(shell)?)?)?)
}

/// Checks that the PTX is current and sound, and shows the tests where `cuda.h` is.
pub fn check(shell: &Shell) -> Result<()> {
    if !cfg!(target_arch = "x86_64") {
        eprintln!("Skipped the checks against CUDA's tools, which are for x86-64");
        return Ok(());
    }
    let tools = install(shell)?;
    ensure!(
        compile(shell, &tools)? == shell.read_file(PTX)?,
        "{PTX} is stale; run `cargo xtask ptx`"
    );
    cmd!(shell, "{tools}/cuda_nvcc/bin/ptxas --gpu-name sm_90 --output-file /dev/null {PTX}")
        .run()?;
    shell.set_var("CUDA_HEADERS", tools.join("cuda_runtime/include"));
    Ok(())
}

pub fn test_on_gpu(shell: &Shell, filters: &[String]) -> Result<()> {
    let _real = shell.push_env("GPU_TESTS_DRIVER", "real");
    let test = || cmd!(shell, "cargo test --locked --package gpu-tests --");
    let probed = test().args(["--exact", "devices::there_is_a_gpu"]).run();
    probed.context("there is no GPU to test on; `cargo xtask test` simulates one")?;
    crate::filters::run(test, filters)
}

/// The folder of the packages.
fn install(shell: &Shell) -> Result<PathBuf> {
    let (home, wanted) = (xtask::target(shell).join("cuda"), PACKAGES.join("\n"));
    let receipt = home.join("installed");
    if shell.read_file(&receipt).ok().as_ref() != Some(&wanted) {
        shell.remove_path(&home)?;
        let quietly = ["--quiet", "--disable-pip-version-check", "--no-compile"];
        cmd!(shell, "python3 -m pip install {quietly...} --target {home} {PACKAGES...}").run()?;
        shell.write_file(receipt, wanted)?;
    }
    Ok(home.join("nvidia"))
}

fn compile(shell: &Shell, tools: &Path) -> Result<String> {
    type Program = *mut c_void;
    type Text = *const c_char;
    type Create =
        unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int;
    type Compile = unsafe extern "C" fn(Program, c_int, *const Text) -> c_int;
    type Measure = unsafe extern "C" fn(Program, *mut usize) -> c_int;
    type Fetch = unsafe extern "C" fn(Program, *mut u8) -> c_int;

    let source = CString::new(shell.read_file(SOURCE)?)?;
    let options = OPTIONS.map(CString::new).into_iter().collect::<Result<Vec<_>, _>>()?;
    let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
    let (folder, mut program) = (tools.join("cuda_nvrtc/lib"), null_mut());
    // SAFETY: these are the prototypes of `nvrtc.h`. The strings outlive the calls, and each result
    // is fetched into as many bytes as NVRTC has asked for.
    unsafe {
        // NVRTC opens this one by its bare name, which works once it is loaded.
        let _builtins = Library::new(folder.join("libnvrtc-builtins.so.12.0"))?;
        let nvrtc = Box::leak(Box::new(Library::new(folder.join("libnvrtc.so.12"))?));
        let create = nvrtc.get::<Create>(b"nvrtcCreateProgram")?;
        let status =
            create(&mut program, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null());
        ensure!(status == 0, "NVRTC cannot start: error {status}");
        let fetch = |name: &str| -> Result<String> {
            let mut bytes = 0;
            nvrtc.get::<Measure>(format!("{name}Size").as_bytes())?(program, &mut bytes);
            let mut text = vec![0; bytes];
            nvrtc.get::<Fetch>(name.as_bytes())?(program, text.as_mut_ptr());
            Ok(String::from_utf8(text)?.trim_end_matches('\0').into())
        };
        let compile = nvrtc.get::<Compile>(b"nvrtcCompileProgram")?;
        let status = compile(program, options.len() as c_int, options.as_ptr());
        ensure!(status == 0, "{}", fetch("nvrtcGetProgramLog")?);
        fetch("nvrtcGetPTX")
    }
}
