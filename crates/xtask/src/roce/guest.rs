//! A QEMU guest with the kernel's Soft-RoCE driver, and no network to the outside.
//!
//! QEMU and the kernel are unpacked, not installed: either package would change the machine.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

/// The modules to load, for the host's files, Soft-RoCE and the tests' servers, ...
const DRIVERS: &str = "virtio_pci 9pnet_virtio 9p crc32_generic rdma_rxe dummy veth bridge sch_tbf";
/// ... and the names of those and of all that they need.
const MODULES: &str = r".*/\(virtio.*\|9p.*\|netfs\|fscache\|crc32_generic\|rdma_rxe\|ib_core\|ib_uverbs\|.*udp_tunnel\|dummy\|veth\|bridge\|stp\|llc\|sch_tbf\)\.ko.*";

/// Only a hang takes this long.
const DEADLINE: &str = "60m";

pub struct Guest<'a> {
    shell: &'a Shell,
    folder: PathBuf,
}

impl<'a> Guest<'a> {
    /// Fetches its parts into `folder`, unless they are there.
    pub fn prepare(shell: &'a Shell, folder: PathBuf) -> Result<Self> {
        let guest = Self { shell, folder };
        let stamp = guest.folder.join("recipe");
        if !shell.read_file(&stamp).is_ok_and(|text| text == MODULES) {
            eprintln!("Unpacking QEMU and a kernel into {}", guest.folder.display());
            shell.remove_path(&guest.folder)?;
            guest.fetch().context("run `apt-get update`, then try again")?;
            shell.write_file(stamp, MODULES)?;
        }
        Ok(guest)
    }

    /// Runs a shell script in the current folder, and fails if that does.
    pub fn run(&self, script: &str) -> Result<()> {
        let (shell, scratch) = (self.shell, self.shell.create_temp_dir()?);
        let [root, archive, status] =
            ["root", "initrd", "status"].map(|it| scratch.path().join(it));
        let [modules, kernel, qemu] = ["modules", "vmlinuz", "qemu"].map(|it| self.folder.join(it));
        cmd!(shell, "cp -r {modules} {root}").quiet().run()?;
        shell.copy_file("/bin/busybox", shell.create_dir(root.join("bin"))?)?;
        shell.copy_file("crates/xtask/guest/init", &root)?;
        shell.copy_file("crates/xtask/guest/start", &root)?;
        shell.write_file(root.join("drivers"), DRIVERS)?;
        shell.write_file(
            root.join("job"),
            format!("cd {}\n{script}\n", quoted(&shell.current_dir())),
        )?;
        let pack = r#"cd "$1" && find . | busybox cpio -o -H newc -R 0:0 >"$2" 2>/dev/null"#;
        cmd!(shell, "sh -c {pack} sh {root} {archive}").quiet().run()?;

        // Emulated, so that it runs the same wherever the tests do.
        let machine = "-accel tcg -cpu max -smp 2 -m 3G -nodefaults -display none -no-reboot";
        let machine = machine.split(' ');
        let files = "local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap";
        let options = "console=ttyS0 loglevel=1 panic=-1 mitigations=off cryptomgr.notests dummy.numdummies=0";
        let libraries = qemu.join("usr/lib/x86_64-linux-gnu");
        let unpacked = qemu.join("usr/bin/qemu-system-x86_64");
        cmd!(
            shell,
            "timeout --foreground {DEADLINE} {unpacked} {machine...}
             -L {qemu}/usr/share/qemu -L {qemu}/usr/share/seabios -virtfs {files}
             -kernel {kernel} -initrd {archive} -append {options}
             -serial stdio -serial file:{status}"
        )
        .env("LD_LIBRARY_PATH", &libraries)
        .env("QEMU_MODULE_DIR", libraries.join("qemu"))
        .stdin("")
        .quiet()
        .run()?;
        let status = shell.read_file(status)?;
        ensure!(!status.is_empty(), "the guest stopped before its job had ended");
        ensure!(status.trim() == "0", "the guest's job ended with status {}", status.trim());
        Ok(())
    }

    fn fetch(&self) -> Result<()> {
        let shell = self.shell;
        let wanted = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"];
        let plan = cmd!(shell, "apt-get -s --no-install-recommends install {wanted...}").read()?;
        let missing = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        let mut packages = Vec::from_iter(missing.chain(wanted));
        packages.sort_unstable();
        packages.dedup();
        self.unpack(&packages, "qemu")?;

        let depends = cmd!(shell, "apt-cache depends linux-image-amd64").read()?;
        let package = depends.split_whitespace().skip_while(|&word| word != "Depends:").nth(1);
        let package = package.context("apt knows no linux-image-amd64")?;
        let (linux, release) =
            (self.unpack(&[package], "linux")?, package.trim_start_matches("linux-image-"));
        shell.copy_file(
            linux.join(format!("boot/vmlinuz-{release}")),
            self.folder.join("vmlinuz"),
        )?;
        let modules = shell.create_dir(self.folder.join("modules/lib/modules").join(release))?;
        for module in cmd!(shell, "find {linux} -type f -regex {MODULES}").read()?.lines() {
            shell.copy_file(module, &modules)?;
        }
        Ok(shell.remove_path(linux)?)
    }

    fn unpack(&self, packages: &[&str], name: &str) -> Result<PathBuf> {
        let (shell, into) = (self.shell, self.shell.create_dir(self.folder.join(name))?);
        let downloads = shell.create_temp_dir()?;
        let _folder = shell.push_dir(downloads.path());
        cmd!(shell, "apt-get -qq -o APT::Sandbox::User=root download {packages...}")
            .quiet()
            .run()?;
        for file in shell.read_dir(".")? {
            cmd!(shell, "dpkg-deb --extract {file} {into}").quiet().run()?;
        }
        Ok(into)
    }
}

/// A path as one word of a shell script.
pub fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
