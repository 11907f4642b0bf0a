//! The virtual environment in `target/python`, and the checks that run in it.
//!
//! What it holds is the `dev` group of `pyproject.toml`, and this checkout's package.

use std::env;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

pub struct Environment<'a> {
    shell: &'a Shell,
    target: PathBuf,
    bin: PathBuf,
}

impl<'a> Environment<'a> {
    /// Makes it or brings it up to date, and puts its programs first on `shell`'s path.
    pub fn prepare(shell: &'a Shell) -> Result<Self> {
        let folder = shell.var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
        let target = shell.current_dir().canonicalize()?.join(folder);
        let (home, bin) = (target.join("python"), target.join("python/bin"));
        if !bin.join("uv").exists() {
            let venv = cmd!(shell, "python3 -m venv {home}").run();
            venv.context("the tests need Python 3.11 or later, with its venv module")?;
            cmd!(shell, "{bin}/pip install --quiet uv").run()?;
        }
        cmd!(shell, "{bin}/uv pip install --quiet --python {bin}/python --group dev").run()?;

        let path = env::var_os("PATH").unwrap_or_default();
        let folders = [bin.clone()].into_iter().chain(env::split_paths(&path));
        shell.set_var("PATH", env::join_paths(folders)?);
        // Without cached bytecode, each import of a framework compiles thousands of files.
        shell.set_var("PYTHONDONTWRITEBYTECODE", "");
        Ok(Self { shell, target, bin })
    }

    pub fn lint(&self) -> Result<()> {
        self.program("ruff").args(["format", "--check"]).run()?;
        self.program("ruff").arg("check").run()?;
        Ok(self.program("mypy").run()?)
    }

    pub fn test(&self, arguments: &[String]) -> Result<()> {
        self.install_package()?;
        Ok(self.program("pytest").args(arguments).run()?)
    }

    /// As `maturin develop`, which would compile every crate once more with features of its own.
    fn install_package(&self) -> Result<()> {
        let shell = self.shell;
        // Asking for examples gives the crates the features that they have in the tests.
        cmd!(shell, "cargo build --workspace --locked --lib --examples").run()?;
        let sources = shell.current_dir().canonicalize()?.join("python");
        let module = sources.join("hccl/_native.abi3.so");
        shell.remove_path(&module)?;
        symlink(self.target.join("debug/libhccl_py.so"), module)?;

        let script = "import sysconfig; print(sysconfig.get_path('platlib'))";
        let packages = PathBuf::from(self.program("python").args(["-c", script]).read()?);
        shell.write_file(packages.join("hccl_rs.pth"), sources.as_os_str().as_encoded_bytes())?;
        let describe = ["pep517", "write-dist-info", "--metadata-directory"];
        Ok(self.program("maturin").args(describe).arg(packages).ignore_stdout().run()?)
    }

    fn program(&self, name: &str) -> Cmd<'a> {
        self.shell.cmd(self.bin.join(name))
    }
}
