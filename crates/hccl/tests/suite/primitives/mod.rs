//! HCOMM's interface in Rust.

mod control;
mod faults;
mod graphs;
mod misuse;
mod notifies;
mod transfers;

use std::time::Duration;

use hccl::primitives::{Channel, Thread};
use hccl::{Communicator, Config, Stream};

use crate::harness::{Job, Rank};

const NEVER: Duration = Duration::MAX;

/// Fields drop in order.
struct Mesh {
    main: Thread,
    /// To the next rank first, and to the previous one last.
    channels: Vec<Channel>,
    stream: Stream,
    world: Communicator,
}

impl Mesh {
    fn join(rank: &Rank, config: &Config) -> Self {
        let (world, stream) = (rank.join_with(config), Stream::new());
        let peers: Vec<_> = (1..rank.size).map(|hop| (rank.index + hop) % rank.size).collect();
        let channels = Channel::open(&world, &peers).unwrap();
        Self { main: Thread::on_stream(&world, &stream), channels, stream, world }
    }

    /// Queues a barrier that is made of notifies.
    fn meet(&self) -> hccl::Result<()> {
        self.channels.iter().try_for_each(|channel| self.main.notify_peer(channel, 63))?;
        self.channels.iter().try_for_each(|channel| self.main.wait_for_peer(channel, 63, NEVER))
    }
}

fn over(link: &str) -> Config {
    Config::new().variable("HCCL_LINK", link)
}

/// Runs three ranks: as threads and as processes on shared memory, over TCP, and on both links.
/// Where the suite runs over RoCE, that is the only link.
fn on_every_link(body: fn(&Rank, &Mesh) -> hccl::Result<()>) {
    let jobs = match std::env::var("HCCL_LINK").as_deref() {
        Ok("roce") => vec![(Job::processes(3), Config::new())],
        _ => vec![
            (Job::threads(3), over("shm")),
            (Job::processes(3), over("shm")),
            (Job::processes(3), over("tcp")),
            (Job::on_servers(&[0, 1, 0]), Config::new()),
        ],
    };
    for (job, config) in jobs {
        job.run(move |rank| {
            let mesh = Mesh::join(rank, &config);
            body(rank, &mesh).unwrap();
            mesh.meet().and_then(|()| mesh.stream.synchronize()).unwrap();
        });
    }
}
