//! Ranks that die, leave or abort: who hears of it, and what goes on working.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::Duration;

use hccl::{Algorithm, Communicator, Config, ErrorKind, Reduction, Result, Stream};

use crate::collectives::check_in_any_style;
use crate::events::hold;
use crate::harness::{Job, Random, assert_error, eventually};
use crate::model::{Case, Op};
use crate::streams::{assert_filled, filled};

#[track_caller]
fn assert_blames(result: Result<()>, kind: ErrorKind, culprit: usize) {
    let error = assert_error(result, kind, &[&format!("rank {culprit} ")]);
    assert_eq!(error.ranks(), [culprit], "{error}");
}

pub fn assert_works(world: &Communicator) {
    let mut random = Random::new(&[11]);
    for op in Op::all() {
        check_in_any_style(world, &Case::random(&mut random, op, world.size(), 600 << 10));
    }
}

#[test]
fn a_rank_killed_in_mid_call_is_named_on_every_rank() {
    for (victim, len) in [(0, 1), (0, 300_000), (4, 1), (6, 300_000)] {
        for &algorithm in Algorithm::ALL {
            Job::processes(7).losing(victim).run(move |rank| {
                let world = rank.join_with(&Config::new().algorithm(algorithm));
                let (input, output) = (filled(1, len), filled(0, len));
                let result = (0..).try_for_each(|round| {
                    if round == 3 && rank.index == 1 {
                        rank.kill(victim);
                    }
                    output.write()?.fill(0);
                    world.all_reduce((&input.read()?, &mut output.write()?), Reduction::Sum)?;
                    assert_filled(&output, 7);
                    Ok(())
                });
                assert_blames(result, ErrorKind::PeerLost, victim);
            });
        }
    }
}

#[test]
fn a_rank_that_exits_before_its_first_call_is_named_on_every_rank() {
    for victim in [0, 9] {
        Job::processes(12).losing(victim).run(move |rank| {
            let world = rank.join_with(&Config::new().algorithm(Algorithm::Ring));
            if rank.index == victim {
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(0) }
            }
            assert_blames(world.barrier(), ErrorKind::PeerLost, victim);
        });
    }
}

/// With a subset open, a long send is staged outside the lock before it finds its peer gone.
#[test]
fn a_long_send_to_a_rank_that_has_exited_fails_beside_a_subset() {
    Job::processes(2).losing(1).run(|rank| {
        let world = rank.join();
        let _subset = world.subset(&[0, 1], &Config::new()).unwrap();
        if rank.index == 1 {
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(0) }
        }
        eventually("the exit", || world.lost_ranks() == [1]);
        // A few may be accepted, as they would be by a peer that was alive.
        let sends = (0..1000).try_for_each(|_| world.send(&vec![0_u8; 1 << 20], 1));
        assert_blames(sends, ErrorKind::PeerLost, 1);
    });
}

#[test]
fn a_death_reaches_ranks_that_wait_for_it_only_through_others() {
    Job::processes(6).losing(0).run(|rank| {
        let world = rank.join();
        rank.meet();
        match rank.index {
            0 => rank.hang(),
            5 => rank.kill(0),
            _ => {}
        }
        assert_blames(world.recv(&mut [0_u8], rank.index - 1), ErrorKind::PeerLost, 0);
    });
}

#[test]
fn a_death_is_not_hidden_by_a_late_rank() {
    for &algorithm in Algorithm::ALL {
        Job::processes(12).losing(9).run(move |rank| {
            let world = rank.join_with(&Config::new().algorithm(algorithm));
            rank.meet();
            match rank.index {
                9 => rank.hang(),
                1 => rank.kill(9),
                _ => {}
            }
            // Every other rank comes only once this one has its error.
            if rank.index != 2 {
                rank.wait_until(2, "end");
            }
            assert_blames(world.all_reduce(&mut [0_u8], Reduction::Sum), ErrorKind::PeerLost, 9);
        });
    }
}

#[test]
fn a_death_is_not_hidden_by_a_rank_whose_stream_is_held_up() {
    Job::processes(3).losing(2).run(|rank| {
        let (world, stream) =
            (rank.join_with(&Config::new().algorithm(Algorithm::Mesh)), Stream::new());
        let _latch = (rank.index == 1).then(|| hold(&stream));
        if rank.index < 2 {
            world.all_reduce(stream.with(&filled(1, 1)), Reduction::Sum).unwrap();
        }
        rank.meet();
        match rank.index {
            0 => {
                rank.kill(2);
                assert_blames(stream.synchronize(), ErrorKind::PeerLost, 2);
            }
            1 => {
                rank.wait_until(0, "end");
                stream.cancel();
            }
            _ => rank.hang(),
        }
    });
}

#[test]
fn the_error_for_a_death_gives_the_host_and_the_call() {
    Job::on_servers(&[0, 1, 2, 2]).losing(2).run(|rank| {
        let world = rank.join();
        rank.meet();
        match rank.index {
            2 => rank.hang(),
            0 => rank.kill(2),
            _ => {}
        }
        let words = ["Barrier #0: rank 2 has exited", "(host server2)"];
        assert_error(world.barrier(), ErrorKind::PeerLost, &words);
    });
}

#[test]
fn a_send_whose_reader_dies_fails() {
    Job::processes(2).losing(1).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        if rank.index == 1 {
            rank.hang();
        }
        // More than any link takes unasked.
        world.send(stream.with(&filled(1, 4 << 20)), 1).unwrap();
        rank.kill(1);
        assert_blames(stream.synchronize(), ErrorKind::PeerLost, 1);
    });
}

#[test]
fn a_death_spares_the_calls_that_do_not_need_the_dead() {
    Job::processes(4).losing(0).run(|rank| {
        let world = rank.join();
        rank.meet();
        match rank.index {
            0 => rank.hang(),
            1 => rank.kill(0),
            _ => {}
        }
        rank.outlive(0);
        match rank.index {
            1 => world.send(&[1_u8], 3).unwrap(),
            3 => world.recv(&mut [0_u8], 1).unwrap(),
            _ => {}
        }
        let survivors = world.subset(&[1, 2, 3], &Config::new()).unwrap();
        survivors.barrier().unwrap();
        assert_blames(world.barrier(), ErrorKind::PeerLost, 0);
        assert_works(&survivors);
    });
}

#[test]
fn a_rank_that_drops_a_communicator_still_needed_is_named() {
    Job::threads(3).run(|rank| {
        let world = rank.join();
        let subset = world.subset(&[2, 1, 0], &Config::new()).unwrap();
        for communicator in [subset, world] {
            if communicator.rank() != 1 {
                assert_blames(communicator.barrier(), ErrorKind::PeerLost, 1);
            }
            drop(communicator);
            rank.meet();
        }
    });
}

#[test]
fn a_rank_that_panics_is_named_even_with_calls_queued() {
    Job::threads(3).run(|rank| {
        let world = rank.join();
        if rank.index != 1 {
            let error = assert_error(world.barrier(), ErrorKind::Aborted, &["rank 1 panicked"]);
            return assert_eq!(error.ranks(), [1]);
        }
        let doomed = AssertUnwindSafe(move || {
            let (world, stream) = (world, Stream::new());
            world.recv(stream.with(&filled(0, 1)), 0).unwrap();
            resume_unwind(Box::new(()))
        });
        assert!(catch_unwind::<_, ()>(doomed).is_err());
    });
}

#[test]
fn abort_ends_every_ranks_calls_and_reaches_idle_ranks() {
    Job::processes(9).run(|rank| {
        let world = rank.join();
        world.check().unwrap();
        rank.meet();
        thread::scope(|scope| {
            if rank.index == 4 {
                scope.spawn(|| {
                    // Most ranks are asleep by then, though they need not be.
                    thread::sleep(Duration::from_millis(100));
                    world.abort();
                });
            }
            match rank.index {
                8 => eventually("the abort", || world.check().is_err()),
                _ => assert_blames(world.barrier(), ErrorKind::Aborted, 4),
            }
        });
        assert_blames(world.lane(5).send(&[0_u8], 0), ErrorKind::Aborted, 4);
        assert_works(&rank.join());
    });
}

#[test]
fn a_failed_subset_leaves_its_parent_and_siblings_working() {
    Job::processes(4).run(|rank| {
        let world = rank.join();
        let subset = || world.subset(&[0, 1, 2, 3], &Config::new()).unwrap();
        let sibling = subset();
        for round in 0..20 {
            // The failure finds the links full of its messages, staged and lent.
            let (doomed, stream) = (subset(), Stream::new());
            let (buffer, mut plain) = (filled(1, 400_000), vec![0_u32; 400_000]);
            let result = match rank.index {
                0 => doomed.all_to_all(stream.with(&buffer)).inspect(|()| doomed.abort()),
                1 => doomed.all_to_all(&mut plain),
                _ => doomed.all_to_all((&buffer.read().unwrap(), &mut plain)),
            };
            let result = result.and_then(|()| stream.synchronize()).and_then(|()| doomed.barrier());
            assert_blames(result, ErrorKind::Aborted, 0);
            if round % 5 == 4 {
                assert_works(&world);
                assert_works(&sibling);
            }
        }
    });
}

#[test]
fn a_subset_made_after_it_failed_elsewhere_fails_too() {
    Job::threads(2).run(|rank| {
        let world = rank.join();
        let subset = || world.subset(&[1, 0], &Config::new()).unwrap();
        if rank.index == 0 {
            subset().abort();
        }
        world.barrier().unwrap();
        if rank.index == 1 {
            assert_blames(subset().barrier(), ErrorKind::Aborted, 1);
        }
        assert_works(&subset());
    });
}

#[test]
fn a_rank_that_was_stopped_through_many_failures_learns_the_cause_of_each() {
    Job::processes(2).run(|rank| {
        let world = rank.join();
        // More than a socket holds news of.
        let subsets = [(); 1000].map(|()| world.subset(&[0, 1], &Config::new()).unwrap());
        world.barrier().unwrap();
        if rank.index == 0 {
            rank.stop(1);
            subsets.iter().for_each(Communicator::abort);
            rank.resume(1);
        }
        subsets.iter().for_each(|subset| assert_blames(subset.barrier(), ErrorKind::Aborted, 0));
        rank.meet();
    });
}

/// The reader is stopped in mid-read, so on resuming it races the news of the abort.
#[test]
fn a_reader_never_gets_what_the_lender_wrote_after_giving_up() {
    Job::processes(2).run(|rank| {
        let (parent, buffer) = (rank.join(), filled(0, 1 << 18));
        for round in 0..100 {
            let (world, stream) = (parent.subset(&[0, 1], &Config::new()).unwrap(), Stream::new());
            buffer.write().unwrap().fill(1 - rank.index as u32);
            parent.barrier().unwrap();
            if rank.index == 1 {
                match world.recv(stream.with(&buffer), 0).and_then(|()| stream.synchronize()) {
                    Ok(()) => assert_filled(&buffer, 1),
                    Err(error) => assert_eq!(error.ranks(), [0], "{error}"),
                }
                continue;
            }
            if round % 2 == 0 {
                rank.stop(1);
            }
            world.send(stream.with(&buffer), 1).unwrap();
            rank.stop(1);
            world.abort();
            drop(stream.synchronize());
            buffer.write().unwrap().fill(2);
            rank.resume(1);
        }
        rank.meet();
    });
}
