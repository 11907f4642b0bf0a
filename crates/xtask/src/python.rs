//! The virtual environment in `target/python`, and the checks that run in it.
//!
//! What it holds is the `dev` group of `pyproject.toml`, and this checkout's package.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};
use xtask::{TEST_BUILD, sdk};

pub struct Environment<'a> {
    shell: &'a Shell,
    bin: PathBuf,
}

impl<'a> Environment<'a> {
    /// Makes it or brings it up to date, and enters it.
    pub fn prepare(shell: &'a Shell) -> Result<Self> {
        Self::prepare_in(shell, home(shell), "dev")
    }

    /// As [`prepare`](Self::prepare), for another that holds the real packages of `bench/packages`.
    pub fn prepare_packages(shell: &'a Shell) -> Result<Self> {
        // Otherwise DeepSpeed may compile its operators for GPUs.
        shell.set_var("DS_BUILD_OPS", "0");
        Self::prepare_in(shell, xtask::target(shell).join("packages"), "packages")
    }

    fn prepare_in(shell: &'a Shell, home: PathBuf, group: &str) -> Result<Self> {
        if !home.join("bin/uv").exists() {
            let venv = cmd!(shell, "python3 -m venv {home}").run();
            venv.context("the tests need Python 3.11 or later, with its venv module")?;
            cmd!(shell, "{home}/bin/pip install --quiet uv").run()?;
        }
        let environment = Self::enter_at(shell, home)?;
        environment.install(group).map(|()| environment)
    }

    /// Puts the programs of one that is prepared first on `shell`'s path.
    pub fn enter(shell: &'a Shell) -> Result<Self> {
        Self::enter_at(shell, home(shell))
    }

    fn enter_at(shell: &'a Shell, home: PathBuf) -> Result<Self> {
        let bin = home.join("bin");
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = [bin.clone()].into_iter().chain(env::split_paths(&path));
        shell.set_var("PATH", env::join_paths(folders)?);
        // Without cached bytecode, each import of a framework compiles thousands of files.
        shell.set_var("PYTHONDONTWRITEBYTECODE", "");
        Ok(Self { shell, bin })
    }

    /// Installs a dependency group of `pyproject.toml`.
    pub fn install(&self, group: &str) -> Result<()> {
        let Self { shell, bin } = self;
        Ok(cmd!(shell, "{bin}/uv pip install --quiet --python {bin}/python --group {group}")
            .run()?)
    }

    pub fn lint(&self) -> Result<()> {
        self.program("ruff").args(["format", "--check"]).run()?;
        self.program("ruff").arg("check").run()?;
        Ok(self.program("mypy").run()?)
    }

    pub fn test(&self, arguments: &[String]) -> Result<()> {
        // Not `maturin develop`, which would compile every crate once more with features of its own.
        cmd!(self.shell, "cargo build --locked {TEST_BUILD...}").run()?;
        self.install_package("dev")?;
        Ok(self.program("pytest").args(arguments).run()?)
    }

    pub fn bench(&self, arguments: &[String]) -> Result<()> {
        let (sdk, folder) =
            (sdk::build("release", "sdk")?, xtask::target(self.shell).join("bench"));
        cmd!(self.shell, "cargo build --locked --release -p hccl-py").run()?;
        self.install_package("release")?;
        let bench = self.program("python").args(["-m", "bench", "--sdk"]).arg(sdk);
        Ok(bench.arg("--folder").arg(folder).args(arguments).quiet().run()?)
    }

    pub fn compare_packages(&self, arguments: &[String]) -> Result<()> {
        cmd!(self.shell, "cargo build --locked --release -p hccl-py").run()?;
        self.install_package("release")?;
        Ok(self.program("python").args(["-m", "bench.packages"]).args(arguments).quiet().run()?)
    }

    /// Makes this checkout importable, with the extension module and the program that Cargo has built.
    pub fn install_package(&self, profile: &str) -> Result<()> {
        let shell = self.shell;
        let sources = shell.current_dir().join("python");
        let module = sources.join("hccl/_native.abi3.so");
        for (built, link) in [("libhccl_py.so", module), ("hccl", self.bin.join("hccl"))] {
            cmd!(shell, "ln -sf")
                .arg(xtask::built_with(shell, profile).join(built))
                .arg(link)
                .run()?;
        }

        let script = "import sysconfig; print(sysconfig.get_path('platlib'))";
        let packages = PathBuf::from(self.program("python").args(["-c", script]).read()?);
        shell.write_file(packages.join("hccl_rs.pth"), sources.as_os_str().as_encoded_bytes())?;
        shell.copy_file(sources.join("hccl_rs_jax.pth"), &packages)?;
        let describe = ["pep517", "write-dist-info", "--metadata-directory"];
        Ok(self.program("maturin").args(describe).arg(packages).ignore_stdout().run()?)
    }

    pub fn program(&self, name: &str) -> Cmd<'a> {
        self.shell.cmd(self.bin.join(name))
    }
}

fn home(shell: &Shell) -> PathBuf {
    xtask::target(shell).join("python")
}
