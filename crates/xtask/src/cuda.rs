//! Compiling the GPU's kernels with NVIDIA's tools from PyPI, and testing the `cuda` feature.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use xshell::{Cmd, Shell, cmd};
use xtask::sdk;

use crate::{filters, gpu_kit};

/// The first of CUDA 12, so that every driver since takes its PTX.
const PACKAGES: [&str; 3] = [
    "nvidia-cuda-nvrtc-cu12==12.0.140",
    "nvidia-cuda-nvcc-cu12==12.0.140",
    "nvidia-cuda-runtime-cu12==12.0.146",
];

const NO_TOOLS: &str = "CUDA's tools are for x86-64";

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
    let tools = install_tools(shell)?.context(NO_TOOLS)?;
    Ok(shell.write_file(PTX, compile(shell, &tools)?)?)
}

/// Checks that the PTX is current and sound.
pub fn check(shell: &Shell) -> Result<()> {
    let Some(tools) = install_tools(shell)? else {
        eprintln!("Skipped the checks of the PTX: {NO_TOOLS}");
        return Ok(());
    };
    ensure!(
        compile(shell, &tools)? == shell.read_file(PTX)?,
        "{PTX} is stale; run `cargo xtask ptx`"
    );
    let ptxas = tools.join("cuda_nvcc/bin/ptxas");
    Ok(cmd!(shell, "{ptxas} --gpu-name sm_90 --output-file /dev/null {PTX}").run()?)
}

/// Tells the tests where `cuda.h` is.
pub fn show_headers(shell: &Shell) -> Result<()> {
    if let Some(tools) = install_tools(shell)? {
        shell.set_var("CUDA_HEADERS", tools.join("cuda_runtime/include"));
    }
    Ok(())
}

/// With the whole workspace, so that other crates have the features that they were built with.
/// Ours are built once more, and optimising them would take longer than it saves.
fn cargo_test(shell: &Shell) -> Cmd<'_> {
    cmd!(shell, "cargo test --workspace --locked --features cuda")
        .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
}

pub fn build_tests(shell: &Shell) -> Result<()> {
    gpu_kit::compile(shell, "dev").map(drop)
}

pub fn test_simulated(shell: &Shell) -> Result<()> {
    cargo_test(shell).args(["--test", "gpu"]).run()?;
    gpu_kit::test_simulated(shell)?;
    filters::run(|| cargo_test(shell).args(["--quiet", "--doc", "--"]), &["cuda"])
}

pub fn test_on_gpu(shell: &Shell, chosen: &[String]) -> Result<()> {
    let _real = shell.push_env("GPU_TESTS_DRIVER", "real");
    let test = || cmd!(shell, "cargo test --locked --package gpu-tests --features cuda --");
    let probed = filters::run(test, &["devices::there_is_a_gpu"]);
    probed.context("there is no GPU to test on; `cargo xtask test` simulates one")?;
    filters::run(test, chosen)
}

pub fn build_sdk(shell: &Shell, profile: &str) -> Result<PathBuf> {
    let (packages, folder) = (sdk::PACKAGES, xtask::target(shell).join("sdk-cuda"));
    cmd!(shell, "cargo build --locked --profile {profile} {packages...} --features cuda").run()?;
    sdk::lay_out(shell, &xtask::built_with(shell, profile), &folder).map(|()| folder)
}

/// The folder of the packages, if they exist for this machine.
pub fn install_tools(shell: &Shell) -> Result<Option<PathBuf>> {
    if !cfg!(target_arch = "x86_64") {
        return Ok(None);
    }
    let (home, wanted) = (xtask::target(shell).join("cuda"), PACKAGES.join("\n"));
    let receipt = home.join("installed");
    if shell.read_file(&receipt).ok().as_ref() != Some(&wanted) {
        shell.remove_path(&home)?;
        let quietly = ["--quiet", "--disable-pip-version-check", "--no-compile"];
        cmd!(shell, "python3 -m pip install {quietly...} --target {home} {PACKAGES...}").run()?;
        shell.write_file(receipt, wanted)?;
    }
    Ok(Some(home.join("nvidia")))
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
