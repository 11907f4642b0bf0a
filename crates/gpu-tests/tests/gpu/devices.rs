//! Finding the driver and its GPUs, or not.

use hccl::ErrorKind::{InvalidArgument, OutOfMemory, System, Unsupported};
use hccl::cuda::{Buffer, Device, Stream};

use crate::harness::{Job, fails, is_simulated};

/// `cargo xtask test-gpu` runs this one first.
#[test]
fn there_is_a_gpu() {
    Job::alone().run(|_| {
        let count = Device::count().unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(Device::open(count - 1).unwrap().index(), count - 1);
        fails(Device::open(count), InvalidArgument, &format!("no GPU {count} among {count}"));
    });
}

#[test]
fn a_driver_that_cannot_be_loaded_is_not_called_missing() {
    // The loader stops at this file, even on a machine that has the real one.
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libcuda.so.1"), "").unwrap();
    Job::alone().variable("LD_LIBRARY_PATH", folder.path().display()).run(|_| {
        fails(Device::count(), System, "libcuda.so.1: file too short");
        fails(Device::open(0), System, "driver is installed, but cannot be used");
    });
}

#[test]
fn nor_is_one_that_cannot_start() {
    Job::alone().simulating("mismatched-driver").run(|_| match is_simulated() {
        true => drop(fails(Device::count(), System, "cannot be used: cannot start CUDA")),
        false => assert!(Device::count().is_ok()),
    });
}

#[test]
fn a_missing_driver_is_called_so() {
    Job::alone().variable("LD_LIBRARY_PATH", "").run(|_| {
        // SAFETY: the name ends with a zero, and a driver may be loaded.
        match unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW) }.is_null() {
            true => drop(fails(Device::count(), Unsupported, "there is no libcuda.so.1")),
            false => assert!(!format!("{:?}", Device::count()).contains("there is no")),
        }
    });
}

#[test]
fn a_driver_without_a_gpu_is_an_error() {
    Job::alone().variable("CUDA_VISIBLE_DEVICES", "").run(|_| {
        fails(Device::open(0), Unsupported, "CUDA_ERROR_NO_DEVICE");
    });
}

#[test]
fn buffers_start_as_zeroes_and_keep_to_their_bounds() {
    Job::alone().run(|_| {
        let stream = Stream::new(Device::open(0).unwrap()).unwrap();
        let buffer = Buffer::<u16>::zeroed(&stream, 4).unwrap();
        buffer.slice(1..3).unwrap().write(&stream, &[5, 6]).unwrap();
        assert_eq!(buffer.to_vec(&stream).unwrap(), [0, 5, 6, 0]);
        fails(buffer.slice(3..5), InvalidArgument, "not within 4 elements");
        fails(buffer.write(&stream, &[1]), InvalidArgument, "the source has 1 elements");
        fails(Buffer::<u64>::zeroed(&stream, 1 << 40), OutOfMemory, "free some");
    });
}

#[test]
fn a_forked_child_is_refused_and_spoils_nothing() {
    Job::alone().run(|rank| {
        let (world, stream) = rank.start();
        let buffer = Buffer::from_slice(&stream, &[7_u8]).unwrap();
        world.broadcast(stream.with(&buffer), 0).unwrap();
        let mut status = -1;
        // SAFETY: the child never returns from here, and `status` is a live local.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(60);
                fails(world.broadcast(stream.with(&buffer), 0), InvalidArgument, "fork");
                fails(buffer.write(&stream, &[8]), InvalidArgument, "fork");
                drop((buffer, stream, world));
                libc::_exit(0);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!((status, buffer.to_vec(&stream).unwrap()), (0, vec![7]));
    });
}
