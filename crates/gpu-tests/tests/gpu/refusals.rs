//! What a GPU's calls cannot do is an error, after which the communicator still works.

use std::ffi::{c_int, c_void};

use hccl::ErrorKind::{InvalidArgument, Unsupported};
use hccl::Reduction::Sum;
use hccl::cuda::{Buffer, Device, Stream};
use hccl::schedule::Buffer::Input;
use hccl::schedule::{Collective, Operator, Round, Schedule};
use hccl::{Config, DataType};

use crate::harness::{Job, fails};
use crate::model::{Case, Op};

#[test]
fn bad_memory_types_and_streams() {
    Job::alone().run(|rank| {
        let (world, stream) = rank.start();
        let (buffer, host) = (Buffer::<f32>::zeroed(&stream, 8).unwrap(), [0_f32; 4]);
        let (sound, on_host) = (buffer.address(), host.as_ptr().addr() as u64);
        for (input, output, words) in [
            (on_host, sound, "the input buffer is not memory of GPU 0"),
            (sound, on_host, "the output buffer is not memory of GPU 0"),
            (sound + 2, sound + 2, "not a multiple of 4"),
            (sound, sound + 4, "overlap"),
        ] {
            // SAFETY: the call is refused.
            let data = unsafe { stream.with_raw(input, output, 4, DataType::F32) };
            fails(world.all_reduce(data, Sum), InvalidArgument, words);
        }
        if let Ok(other) = Device::open(1) {
            let elsewhere = Stream::new(other).unwrap();
            fails(world.barrier_on_gpu(&elsewhere), InvalidArgument, "the stream is on GPU 1");
            let far = Buffer::<f32>::zeroed(&elsewhere, 8).unwrap();
            fails(world.all_reduce(stream.with(&far), Sum), InvalidArgument, "not memory of GPU 0");
        }
        Case::of(Op::AllReduce, 5).check(&world, &stream);
    });
}

#[test]
fn transfers_whose_other_half_is_not_known() {
    Job::alone().run(|rank| {
        let (world, stream) = rank.start();
        let buffer = Buffer::<u8>::zeroed(&stream, 8).unwrap();
        fails(world.recv_any(stream.with(&buffer)), Unsupported, "any rank");
        fails(world.send(stream.with(&buffer), 0), Unsupported, "the rank itself");
        fails(world.recv(stream.with(&buffer), 0), Unsupported, "the rank itself");
        let on_other_lanes = || {
            world.lane(1).send(stream.with(&buffer.slice(0..4)?), 0)?;
            world.lane(2).recv(stream.with(&buffer.slice(4..8)?), 0)
        };
        fails(hccl::group(on_other_lanes), Unsupported, "the rank itself");
        Case::of(Op::Ring, 5).check(&world, &stream);
    });
}

#[test]
fn a_stream_that_is_capturing_a_cuda_graph() {
    Job::alone().run(|rank| {
        let (world, stream) = rank.start();
        // SAFETY: the driver is loaded, this is the header's prototype, and the stream is alive.
        unsafe {
            let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
            let begin = libc::dlsym(driver, c"cuStreamBeginCapture_v2".as_ptr());
            let begin: extern "C" fn(*mut c_void, c_int) -> c_int = std::mem::transmute(begin);
            assert_eq!(begin(stream.as_raw(), 0), 0);
        }
        fails(world.barrier_on_gpu(&stream), Unsupported, "CUDA graphs");
    });
}

#[test]
fn a_communicator_needs_one_gpu() {
    Job::alone().run(|rank| {
        let (world, stream) = rank.start();
        fails(world.attach(Device::open(0).unwrap()), InvalidArgument, "a GPU already");
        let subset = world.subset(&[0], &Config::new()).unwrap();
        fails(subset.barrier_on_gpu(&stream), InvalidArgument, "call `attach`");
    });
}

#[test]
fn custom_operators() {
    Job::alone().run(|rank| {
        let keep = |_| Schedule::new(1, [Round::new().keep(Input.block(0))]);
        let operator = Operator::new("keep", Collective::AllGather, keep);
        let world = rank.join(&Config::new()).with_operator(&operator).unwrap();
        fails(world.attach(Device::open(0).unwrap()), Unsupported, "custom operators");
    });
}
