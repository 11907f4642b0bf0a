//! How notifies count, and whom they wake.

use std::thread::{scope, sleep};
use std::time::Duration;

use hccl::primitives::{Channel, Thread};
use hccl::{Buffer, Stream};

use super::{NEVER, on_every_link};
use crate::harness::eventually;

const A_WHILE: Duration = Duration::from_millis(30);

#[test]
fn records_add_up_and_each_ends_one_wait_for_its_own_notify() {
    const RECORDS: usize = 1000;
    on_every_link(|rank, mesh| {
        let [next, previous] = &mesh.channels[..] else { panic!() };
        let others = Channel::open(&mesh.world, &[next.peer(), previous.peer()])?;
        (0..RECORDS).try_for_each(|_| mesh.main.notify_peer(next, 5))?;
        mesh.main.notify_peer(next, 4)?;
        mesh.main.notify_peer(&others[0], 5)?;
        mesh.stream.synchronize()?;
        mesh.world.barrier()?;
        (0..RECORDS).try_for_each(|_| mesh.main.wait_for_peer(previous, 5, NEVER))?;
        mesh.stream.synchronize()?;
        mesh.main.wait_for_peer(previous, 5, NEVER)?;
        assert!(!mesh.stream.synchronize_within(A_WHILE)?);
        rank.meet();
        let helper = Thread::new(&mesh.world);
        helper.notify_peer(next, 5)?;
        mesh.stream.synchronize()
    });
}

#[test]
fn a_record_wakes_a_thread_that_another_caller_waits_for() {
    on_every_link(|_, mesh| {
        let other = Stream::new();
        let sender = Thread::on_stream(&mesh.world, &other);
        (0..2).try_for_each(|_| sender.notify(&mesh.main, 1))?;
        (0..3).try_for_each(|_| mesh.main.wait(1, NEVER))?;
        assert!(!mesh.stream.synchronize_within(A_WHILE)?);
        scope(|scope| {
            scope.spawn(|| {
                sleep(A_WHILE);
                sender.notify(&mesh.main, 1).unwrap();
            });
            mesh.stream.synchronize()
        })
    });
}

#[test]
fn threads_that_nobody_waits_for_run_once_a_peer_needs_them() {
    on_every_link(|rank, mesh| {
        let [next, previous] = &mesh.channels[..] else { panic!() };
        let (helper, seen) = (Thread::new(&mesh.world), Buffer::<u8>::zeroed(1)?);
        if rank.index == 0 {
            mesh.main.wait(0, NEVER)?;
            mesh.main.notify_peer(next, 0)?;
            helper.wait_for_peer(previous, 0, NEVER)?;
            helper.write(next, &Buffer::from_slice(&[9_u8])?, &next.window::<u8>().slice(0..1)?)?;
            helper.notify(&mesh.main, 0)?;
        }
        rank.meet();
        if rank.index == 1 {
            mesh.main.wait_for_peer(previous, 0, NEVER)?;
            mesh.main.copy(&mesh.world.window::<u8>()?.slice(0..1)?, &seen)?;
            eventually("the stream to finish", || mesh.stream.is_idle());
            assert_eq!(seen.read()?[0], 9);
        } else if rank.index == 2 {
            mesh.main.notify_peer(next, 0)?;
            mesh.stream.synchronize()?;
        }
        rank.meet();
        Ok(())
    });
}
