//! A pass of TensorFlow's graph optimizer, as `tensorflow/c/experimental/grappler/grappler.h`
//! declares plug-ins.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::OnceLock;

use libloading::Library;

use super::c_api::{Status, api};
use super::status::checked;
use crate::error::{Code, Error, Result};

/// The optimizer's own functions are not in the library that has those for ops.
const LIBRARY: &str = "libtensorflow_cc.so.2";

/// A graph that is about to be run.
pub struct Item<'a> {
    /// A serialized `GraphDef`.
    pub graph: &'a [u8],
    /// The nodes that are fetched.
    pub fetched: Vec<String>,
    /// Those, the nodes that are fed, and a function's nodes that must run.
    pub preserved: Vec<String>,
}

/// Gives the graph that replaces an item's.
pub type Pass = Box<dyn Fn(Item<'_>) -> Result<Vec<u8>> + Send + Sync>;

#[repr(C)]
struct Buffer {
    data: *const u8,
    len: usize,
    free: Option<unsafe extern "C" fn(*mut u8, usize)>,
}

#[repr(C)]
struct Optimizer {
    size: usize,
    extension: *mut c_void,
    create: *const c_void,
    optimize: Option<Optimize>,
    destroy: *const c_void,
}

#[repr(C)]
pub struct Registration {
    size: usize,
    extension: *mut c_void,
    version: [i32; 3],
    device_type: *const c_char,
    configs: *mut c_void,
    optimizer: *mut Optimizer,
}

type RawItem = *const c_void;
type Optimize = unsafe extern "C" fn(*mut c_void, *const Buffer, RawItem, *mut Buffer, *mut Status);
type Load = unsafe extern "C" fn(*const c_char, *mut Status) -> *mut c_void;
type Measure = unsafe extern "C" fn(RawItem, *mut c_int, *mut usize, *mut Status);
type Fill =
    unsafe extern "C" fn(RawItem, *mut *mut u8, *mut usize, c_int, *mut u8, usize, *mut Status);

struct Plugin {
    pass: Pass,
    fetched: (Measure, Fill),
    preserved: (Measure, Fill),
    load: Load,
    _library: Library,
}

static PLUGIN: OnceLock<Plugin> = OnceLock::new();

/// Has TensorFlow give `pass` every graph for the CPU that has one of our ops. `path` is the shared
/// library that holds this code. Only the first call has any effect.
///
/// TensorFlow aborts the process if another plug-in optimizes for the CPU.
pub fn add_pass(path: &[u8], pass: Pass) -> Result<()> {
    // SAFETY: TensorFlow has loaded the library already, and each type is its header's.
    let resolve = || unsafe {
        let library = Library::new(LIBRARY)?;
        let list = |name: &str| -> Result<(Measure, Fill), libloading::Error> {
            let measure = *library.get(format!("{name}Size").as_bytes())?;
            Ok((measure, *library.get(name.as_bytes())?))
        };
        let (fetched, preserved) =
            (list("TF_GetFetchNodesList")?, list("TF_GetNodesToPreserveList")?);
        let load = *library.get(b"TF_LoadPluggableDeviceLibrary")?;
        Ok(Plugin { pass, fetched, preserved, load, _library: library })
    };
    let plugin = resolve().map_err(|error: libloading::Error| {
        Error::new(Code::FailedPrecondition, format!("cannot use {LIBRARY}: {error}"))
    })?;
    let (path, load) = (CString::new(path).map_err(Error::invalid)?, plugin.load);
    if PLUGIN.set(plugin).is_ok() {
        // SAFETY: both are alive. The handle that it returns is meant to stay open.
        checked(|status| unsafe { load(path.as_ptr(), status) })?;
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TF_InitGraph(registration: *mut Registration, _: *mut Status) {
    // SAFETY: TensorFlow passes both structures, with their sizes and its version filled in.
    unsafe {
        (*registration).device_type = c"CPU".as_ptr();
        (*(*registration).optimizer).optimize = Some(optimize);
    }
}

unsafe extern "C" fn optimize(
    _: *mut c_void,
    graph: *const Buffer,
    item: RawItem,
    optimized: *mut Buffer,
    status: *mut Status,
) {
    // SAFETY: TensorFlow passes a live buffer, whose bytes are null only if there are none.
    let graph = unsafe {
        let Buffer { data, len, .. } = *graph;
        if len == 0 { &[] } else { std::slice::from_raw_parts(data, len) }
    };
    let rewrite = |plugin: &Plugin| {
        // SAFETY: the item is alive during this call.
        let [fetched, preserved] =
            [plugin.fetched, plugin.preserved].map(|it| unsafe { names(item, it) });
        (plugin.pass)(Item { graph, fetched: fetched?, preserved: preserved? })
    };
    let has_our_ops = memchr::memmem::find(graph, b"Hcom").is_some();
    let result = PLUGIN.get().filter(|_| has_our_ops).map_or_else(|| Ok(graph.to_vec()), rewrite);
    // SAFETY: the buffer and the status are TensorFlow's, for this call to fill.
    unsafe {
        match result {
            Ok(bytes) => {
                let bytes = Box::leak(bytes.into_boxed_slice());
                *optimized =
                    Buffer { len: bytes.len(), data: bytes.as_mut_ptr(), free: Some(free) };
            }
            Err(error) => {
                let message = CString::new(error.to_string()).unwrap_or_default();
                (api().TF_SetStatus)(status, error.code as _, message.as_ptr());
            }
        }
    }
}

unsafe extern "C" fn free(data: *mut u8, len: usize) {
    // SAFETY: `optimize` has leaked this slice, and TensorFlow has finished with it.
    drop(unsafe { Box::from_raw(std::ptr::slice_from_raw_parts_mut(data, len)) });
}

/// # Safety
/// The item is alive.
unsafe fn names(item: RawItem, (measure, fill): (Measure, Fill)) -> Result<Vec<String>> {
    let (mut count, mut room) = (0, 0);
    // SAFETY: all four are alive.
    checked(|status| unsafe { measure(item, &mut count, &mut room, status) })?;
    let len = count.max(0) as usize;
    let (mut starts, mut lengths) = (vec![std::ptr::null_mut(); len], vec![0; len]);
    let mut text = vec![0_u8; room];
    // SAFETY: each list is as long as was asked for.
    checked(|status| unsafe {
        let (starts, lengths) = (starts.as_mut_ptr(), lengths.as_mut_ptr());
        fill(item, starts, lengths, count, text.as_mut_ptr(), room, status);
    })?;
    let name = |(start, len): (*mut u8, usize)| {
        let bytes = text.get(start.addr().wrapping_sub(text.as_ptr().addr())..)?.get(..len)?;
        Some(String::from_utf8_lossy(bytes).into_owned())
    };
    Ok(starts.into_iter().zip(lengths).filter_map(name).collect())
}
