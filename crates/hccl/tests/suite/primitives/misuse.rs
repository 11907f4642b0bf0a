//! Calls that are refused, and leave the communicator usable.

use hccl::ErrorKind::{Busy, InvalidArgument, Unsupported};
use hccl::Reduction::{Average, Sum};
use hccl::internal::batch_end;
use hccl::primitives::{Channel, Span, Thread};
use hccl::{Buffer, Config, DataType, Stream};

use super::{NEVER, on_every_link};
use crate::harness::assert_error;

#[test]
fn an_access_outside_a_peers_window_is_refused() {
    on_every_link(|_, mesh| {
        let ([next, previous], main) = (&mesh.channels[..], &mesh.main) else { panic!() };
        let (data, window) = (Buffer::from_slice(&[1_u8; 8])?, next.window::<u8>());
        let (own, wrong) = (mesh.world.window::<u8>()?, previous.window::<u8>());
        let (start, words) = (window.as_ptr(), format!("rank {}'s HCCL buffer", next.peer()));
        let across_edges = [start.wrapping_sub(1), start.wrapping_add(window.len() - 7)];
        let elsewhere = [own.as_ptr(), wrong.as_ptr(), usize::MAX as *mut u8];
        // SAFETY: every call is refused, which is what is under test.
        let span = |address: *mut u8| unsafe { Span::raw(address, 8, DataType::U8) };
        for address in across_edges.into_iter().chain(elsewhere) {
            let words = if address.addr() == usize::MAX { "too large" } else { &words };
            assert_error(main.write(next, &data, span(address)), InvalidArgument, &[words]);
            assert_error(
                main.read_reduce(next, span(address), &data, Sum),
                InvalidArgument,
                &[words],
            );
        }
        for address in across_edges {
            assert_error(main.copy(&data, span(address)), InvalidArgument, &[&words]);
        }
        assert_error(window.slice(1..window.len() + 1), InvalidArgument, &["HCCL_BUFFSIZE"]);
        mesh.meet()?;
        for at in [0, own.len() - 8] {
            main.copy(&own.slice(at..at + 8)?, &data)?;
            assert_eq!(*data.read()?, [0; 8]);
        }
        Ok(())
    });
}

#[test]
fn bad_arguments_are_named() {
    on_every_link(|rank, mesh| {
        let (main, next, world) = (&mesh.main, &mesh.channels[0], &mesh.world);
        let (data, bytes) = (Buffer::<u32>::zeroed(4)?, Buffer::<u8>::zeroed(4)?);
        let (head, tail) = (data.slice(0..3)?, data.slice(1..4)?);
        let other = world.subset(&[rank.index], &Config::new())?;
        let (stranger, stranded) = (Thread::new(&other), Thread::on_stream(world, &Stream::new()));
        for (result, words) in [
            (main.copy(&data, &head), "LocalCopy: the source has 4 elements of"),
            (main.copy(&data, &bytes), "but the target 4 of"),
            (main.copy(&head, &tail), "overlap"),
            (main.reduce(&data, &data, Average), "cannot average"),
            (main.copy(&data, &other.window::<u32>()?.slice(0..4)?), "window belongs to another"),
            (main.notify(&stranger, 0), "notify belongs to another"),
            (stranger.notify_peer(next, 0), "channel belongs to another"),
            (main.wait_for_peer(next, 64, NEVER), "ChannelNotifyWait: notify is 64"),
            (stranded.copy(&data, &data), "stream is gone"),
            (hccl::group(|| main.copy(&data, &data)), "use a batch"),
            (batch_end(), "no batch to end"),
            (Channel::open(world, &[rank.index]).map(drop), "no channel to itself"),
            (Channel::open(world, &[3]).map(drop), "peer is 3"),
        ] {
            assert_error(result, InvalidArgument, &[words]);
        }
        let scale = Buffer::<hccl::F8E8M0>::zeroed(1)?;
        assert_error(main.reduce(&scale, &scale, Sum), Unsupported, &["not reduced"]);
        let _guard = data.read()?;
        assert_error(main.copy(&data, &data), Busy, &["guard"]);

        let [from, into] = [0, 1].map(|at| mesh.channels[at].window::<u8>().slice(8..9).unwrap());
        if world.servers().iter().filter(|&&it| it == world.servers()[rank.index]).count() == 1 {
            assert_error(main.copy(&from, &into), InvalidArgument, &["both ends"]);
        }
        Ok(())
    });
}
