//! Starting ranks with a driver, waiting for them, and cleaning up.
//!
//! A test runs one job. Each of its processes is this binary running the same test.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use hccl::cuda::{Device, Stream};
use hccl::{Communicator, Config, Error, ErrorKind, RootInfo};
use hcomm::cuda as driver;
use test_servers::Servers;

/// Only a hang takes this long.
const DEADLINE: Duration = Duration::from_secs(120);

/// Holds the process's number, and the job's folder.
const ROLE: &str = "GPU_TESTS_ROLE";

/// The folder of the simulated `libcuda.so.1`. The GPU kit brings its own.
static SIMULATED: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(folder) = env::var_os("GPU_TESTS_DRIVER") {
        return folder.into();
    }
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("simulated-driver");
    fs::create_dir_all(&folder).unwrap();
    // Another run may be using the last one.
    let library = tempfile::NamedTempFile::new_in(&folder).unwrap().into_temp_path();
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]);
    compiler.args(["-Wno-unknown-pragmas", "-ffp-contract=off", "-fno-strict-aliasing"]);
    // A GPU does not forgive a misaligned access.
    compiler.args(["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]);
    compiler.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/driver/driver.cpp"));
    assert!(compiler.args(["-ldl", "-o"]).arg(&library).status().unwrap().success());
    library.persist(folder.join("libcuda.so.1")).unwrap();
    folder
});

pub fn is_simulated() -> bool {
    env::var_os("GPU_TESTS_DRIVER").is_none_or(|driver| driver != "real")
}

pub struct Job {
    processes: usize,
    threads: usize,
    variables: Vec<(&'static str, String)>,
    killed: Option<usize>,
    is_spread: bool,
}

impl Job {
    /// So many processes, with so many ranks in each.
    pub fn new(processes: usize, threads: usize) -> Self {
        Self { processes, threads, variables: Vec::new(), killed: None, is_spread: false }
    }

    pub fn alone() -> Self {
        Self::new(1, 1)
    }

    pub fn variable(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    pub fn on_one_queue(self) -> Self {
        self.variable("CUDA_DEVICE_MAX_CONNECTIONS", 1)
    }

    /// One of the hazards that `driver.cpp` lists. A real driver ignores it.
    pub fn simulating(self, hazard: &str) -> Self {
        self.variable("SIMULATED_GPU", hazard)
    }

    pub fn with_a_server_for_each_process(self) -> Self {
        Self { is_spread: true, ..self }
    }

    /// Expects this process to [die](Rank::die).
    pub fn losing(self, process: usize) -> Self {
        Self { killed: Some(process), ..self }
    }

    pub fn run(self, body: impl Fn(&Rank) + Sync) {
        match env::var(ROLE) {
            Ok(role) => self.play(&role, body),
            Err(_) => self.supervise(),
        }
    }

    fn play(self, role: &str, body: impl Fn(&Rank) + Sync) {
        // SAFETY: the call touches no memory. It ends this process even if the test is killed.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            // Unwinding would wait for streams, and the other threads for this one.
            process::abort();
        }));
        let (process, folder) = role.split_once(' ').unwrap();
        let first = process.parse::<usize>().unwrap() * self.threads;
        thread::scope(|scope| {
            for index in first..first + self.threads {
                let (size, body) = (self.processes * self.threads, &body);
                scope.spawn(move || body(&Rank { index, size, folder: folder.into() }));
            }
        });
        fs::write(Path::new(folder).join(format!("end-{process}")), "").unwrap();
    }

    fn supervise(self) {
        let (test, folder) = (thread::current(), tempfile::tempdir().unwrap());
        let servers = self.is_spread.then(|| Servers::for_test(self.processes));
        if let Some(None) = servers {
            return;
        }
        let mut running = Running(Vec::new());
        for process in 0..self.processes {
            let mut command = Command::new("/proc/self/exe");
            command.args([test.name().unwrap(), "--exact", "--nocapture"]).stdout(Stdio::null());
            command.env(ROLE, format!("{process} {}", folder.path().display()));
            if is_simulated() {
                command.env("LD_LIBRARY_PATH", &*SIMULATED);
            }
            command.env("HCCL_JOB", folder.path()).env("HCCL_RANK", process.to_string());
            command.env("HCCL_RANKS", self.processes.to_string());
            command.env("HCCL_BUFFSIZE", "1").env_remove("CUDA_DEVICE_MAX_CONNECTIONS");
            if let Some(Some(servers)) = &servers {
                servers.place(process, &mut command);
            }
            running.0.push(command.envs(self.variables.iter().cloned()).spawn().unwrap());
        }
        eventually("the job's end", || {
            let ended = running.0.iter_mut().enumerate().filter_map(|(process, child)| {
                let status = child.try_wait().unwrap()?;
                let has_finished = folder.path().join(format!("end-{process}")).exists();
                let is_excused =
                    self.killed == Some(process) && folder.path().join("died").exists();
                assert!(
                    status.success() && has_finished || is_excused,
                    "process {process}: {status}"
                );
                Some(())
            });
            ended.count() == self.processes
        });
    }
}

struct Running(Vec<Child>);

impl Drop for Running {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < DEADLINE, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(3));
    }
}

pub struct Rank {
    pub index: usize,
    pub size: usize,
    folder: PathBuf,
}

impl Rank {
    /// The job's communicator, with no GPU.
    pub fn join(&self, config: &Config) -> Communicator {
        let path = self.folder.join("root");
        if self.index == 0 {
            fs::write(&path, RootInfo::new().unwrap().to_bytes()).unwrap();
            self.reach("root");
        }
        self.wait_until(0, "root");
        let root = RootInfo::from_bytes(&fs::read(path).unwrap()).unwrap();
        Communicator::with_config(&root, self.index, self.size, config).unwrap()
    }

    /// The job's communicator in strict mode, and a stream, both on the first GPU.
    pub fn start(&self) -> (Communicator, Stream) {
        attached(self.join(&Config::new().strict(true)), Device::open(0).unwrap())
    }

    pub fn reach(&self, event: &str) {
        fs::write(self.folder.join(format!("{event}-{}", self.index)), "").unwrap();
    }

    pub fn wait_until(&self, peer: usize, event: &str) {
        eventually(event, || self.folder.join(format!("{event}-{peer}")).exists());
    }

    /// A barrier that does not touch the library.
    pub fn meet(&self, event: &str) {
        self.reach(event);
        (0..self.size).for_each(|peer| self.wait_until(peer, event));
    }

    pub fn die(&self) -> ! {
        fs::write(self.folder.join("died"), "").unwrap();
        // SAFETY: the call touches no memory.
        unsafe { libc::raise(libc::SIGKILL) };
        unreachable!()
    }
}

pub fn attached(world: Communicator, device: Device) -> (Communicator, Stream) {
    world.attach(device).unwrap();
    (world, Stream::new(device).unwrap())
}

#[track_caller]
pub fn fails<T>(result: Result<T, Error>, kind: ErrorKind, words: &str) -> Error {
    let error = result.map(drop).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

/// How many kernels this process has launched, if the driver is the simulated one.
pub fn kernels() -> Option<u64> {
    count(c"simulated_kernels")
}

/// Likewise, its calls' copies to and from the host.
pub fn host_copies() -> Option<u64> {
    count(c"simulated_host_copies")
}

/// Whether a simulated kernel has faulted. The library does not learn of it from this.
pub fn has_faulted() -> bool {
    count(c"simulated_faults") == Some(1)
}

fn count(name: &CStr) -> Option<u64> {
    // SAFETY: `driver.cpp` defines these names with this prototype.
    is_simulated().then(|| unsafe {
        let symbol =
            libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr());
        std::mem::transmute::<*mut libc::c_void, extern "C" fn() -> u64>(symbol)()
    })
}

/// The lines that this process logs from now on.
pub struct Log(Mutex<String>);

impl Log {
    pub fn start() -> &'static Self {
        static LOG: Log = Log(Mutex::new(String::new()));
        log::set_logger(&LOG).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        &LOG
    }

    pub fn text(&self) -> String {
        self.0.lock().unwrap().clone()
    }
}

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        *self.0.lock().unwrap() += &format!("{}\n", record.args());
    }

    fn flush(&self) {}
}

#[repr(align(4096))]
struct Page(AtomicU32);

/// Holds up streams of the first GPU until it is opened.
pub struct Gate {
    flag: &'static AtomicU32,
    address: driver::Address,
}

impl Gate {
    pub fn new() -> Self {
        let (Page(flag), device) = (&*Box::leak(Box::new(Page(0.into()))), first_gpu());
        // SAFETY: the page is never freed.
        let page =
            unsafe { driver::Registered::new(device, flag.as_ptr().cast(), size_of::<Page>()) };
        Self { flag, address: Box::leak(Box::new(page.unwrap())).address_of(flag) }
    }

    pub fn hold(&self, stream: &Stream) {
        // SAFETY: the flag is never unregistered.
        unsafe { below(stream).wait_for_value(self.address, 1) }.unwrap();
    }

    pub fn open(&self) {
        self.flag.store(1, Ordering::Release);
    }

    pub fn open_from(&self, stream: &Stream) {
        // SAFETY: as in `hold`.
        unsafe { below(stream).write_value(self.address, 1) }.unwrap();
    }

    pub fn is_open(&self) -> bool {
        self.flag.load(Ordering::Acquire) == 1
    }
}

pub fn first_gpu() -> driver::Device {
    driver::Device::open(0).unwrap()
}

/// A stream of the first GPU, for work of the test's own.
pub fn below(stream: &Stream) -> driver::Stream {
    // SAFETY: every caller drops it before `stream`.
    unsafe { driver::Stream::borrow(first_gpu(), stream.as_raw()) }
}
