//! Making namespaces, and starting processes in them.

use std::env;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// The user namespace comes first, since it gives the right to enter the others.
const KINDS: [&str; 4] = ["user", "mnt", "net", "uts"];

/// A set of namespaces, kept by a process that ends with this one, however this one ends.
pub struct Namespaces(Child);

impl Namespaces {
    /// New ones, with a user namespace in which the caller is root.
    pub fn outermost() -> io::Result<Self> {
        Self::hold(Command::new("unshare").args(["--user", "--map-root-user"]))
    }

    /// New ones, in the same user namespace.
    pub fn beside(&self) -> io::Result<Self> {
        Self::hold(self.place(&mut Command::new("unshare"))?)
    }

    fn hold(unshare: &mut Command) -> io::Result<Self> {
        unshare.args(["--mount", "--net", "--uts", "sh", "-c", "echo; exec cat"]);
        unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut holder = unshare.spawn()?;
        // Until that line, the process may still be in the caller's namespaces.
        if holder.stdout.take().is_some_and(|mut out| out.read_exact(&mut [0]).is_ok()) {
            return Ok(Self(holder));
        }
        Err(complaint(&holder.wait_with_output()?.stderr))
    }

    pub fn holder(&self) -> u32 {
        self.0.id()
    }

    /// Makes `command` start in these namespaces.
    pub fn place<'a>(&self, command: &'a mut Command) -> io::Result<&'a mut Command> {
        let open = |kind| File::open(format!("/proc/{}/ns/{kind}", self.holder()));
        let files = KINDS.into_iter().map(open).collect::<io::Result<Vec<_>>>()?;
        // Entering a mount namespace resets the working directory.
        let folder = CString::new(env::current_dir()?.into_os_string().into_vec())?;
        let enter = move || {
            // SAFETY: the descriptors are open, and the path ends with a NUL.
            let has_entered = unsafe {
                files.iter().all(|file| libc::setns(file.as_raw_fd(), 0) == 0)
                    && libc::chdir(folder.as_ptr()) == 0
            };
            if has_entered { Ok(()) } else { Err(io::Error::last_os_error()) }
        };
        // SAFETY: `enter` only makes system calls, so it needs no lock that the fork left held.
        Ok(unsafe { command.pre_exec(enter) })
    }

    /// Runs a short shell script here, and returns its output.
    pub fn run(&self, script: &str) -> io::Result<String> {
        run(self.place(&mut shell(script))?)
    }
}

/// A shell that stops at the first failure, and finds root's programs.
pub fn shell(script: &str) -> Command {
    let mut shell = Command::new("timeout");
    shell.args(["60", "sh", "-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")]);
    shell
}

/// The command's output, or its complaint.
pub fn run(command: &mut Command) -> io::Result<String> {
    let output = command.output()?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(complaint(&output.stderr)),
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn complaint(stderr: &[u8]) -> io::Error {
    io::Error::other(String::from_utf8_lossy(stderr).trim())
}
