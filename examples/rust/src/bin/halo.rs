//! Heat spreads over a plate, of which each rank has a band of rows. Before each step, neighbours
//! swap their edge rows. The built-in all-to-all would send every other rank an empty message too.

use hccl::schedule::Buffer::{Input, Output};
use hccl::schedule::{Operator, Round, Schedule, Seat};
use hccl::{Blocks, Communicator};

const COLUMNS: usize = 1024;
/// Each rank's own. A copy of a neighbour's row lies above them, and another below.
const ROWS: usize = 8;
const STEPS: usize = 50;

fn neighbours(me: Seat) -> Vec<usize> {
    (0..me.ranks).filter(|peer| peer.abs_diff(me.rank) == 1).collect()
}

fn swap_edges(me: Seat) -> Schedule {
    let swap =
        |round: Round, peer| round.send(peer, Input.block(peer)).recv(peer, Output.block(peer));
    Schedule::new(me.ranks, [neighbours(me).into_iter().fold(Round::new(), swap)])
}

fn main() -> hccl::Result<()> {
    let halo = Operator::among_neighbours("halo", neighbours, swap_edges);
    let world = Communicator::from_env()?.with_operator(&halo)?;
    let (rank, ranks) = (world.rank(), world.size());

    let (mut counts, mut edges, mut ghosts) = (vec![0; ranks], vec![0; ranks], vec![0; ranks]);
    for peer in neighbours(Seat { rank, ranks }) {
        let (edge, ghost) = if peer < rank { (1, 0) } else { (ROWS, ROWS + 1) };
        (counts[peer], edges[peer], ghosts[peer]) = (COLUMNS, edge * COLUMNS, ghost * COLUMNS);
    }
    let (edges, ghosts) = (Blocks::displaced(&counts, &edges), Blocks::displaced(&counts, &ghosts));

    // The whole plate is here only to check the band against.
    let mut plate: Vec<_> = (0..(ranks * ROWS + 2) * COLUMNS).map(|at| (at % 97) as f32).collect();
    let first = rank * ROWS * COLUMNS;
    let mut band = plate[first..][..(ROWS + 2) * COLUMNS].to_vec();
    for _ in 0..STEPS {
        world.all_to_all_v(&mut band, edges, ghosts)?;
        (band, plate) = (diffuse(&band), diffuse(&plate));
    }
    let own = COLUMNS..(ROWS + 1) * COLUMNS;
    assert!(band[own.clone()] == plate[first..][own]);
    println!("rank {rank} agrees with the whole plate after {STEPS} steps");
    Ok(())
}

/// Each cell but those on the border becomes the mean of the four beside it.
fn diffuse(cells: &[f32]) -> Vec<f32> {
    let mut next = cells.to_vec();
    for row in 1..cells.len() / COLUMNS - 1 {
        for at in row * COLUMNS + 1..(row + 1) * COLUMNS - 1 {
            let beside = [at - COLUMNS, at - 1, at + 1, at + COLUMNS];
            next[at] = beside.iter().map(|&cell| cells[cell]).sum::<f32>() / 4.0;
        }
    }
    next
}
