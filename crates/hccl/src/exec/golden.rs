//! The keys and fingerprints that calls get, against the record.

use hccl_plan::Collective;
use hcomm::Envelope;

use super::replays::{agreement_lane, in_graph};
use crate::base::Memory;
use crate::call::{Arguments, Blocks, Buffers, Form, Op, Pattern, Position};
use crate::{Communicator, Config, DataType, Reduction};

#[test]
fn envelopes_are_as_recorded() {
    // Set here, so that the environment cannot change the settings' digest.
    let config = Config::new().strict(false).variable("HCCL_BUFFSIZE", 1);
    let config = config.variable("HCCL_LINK", "shm").variable("HCCL_ALGO", "level0:NA;level1:ring");
    let world = Communicator::for_threads(1, &config).unwrap().remove(0);
    let subset = world.subset(&[0], &Config::new()).unwrap();
    let number = |on: &Communicator, lane, op, pattern, reduction| {
        let (position, mut data) = (Position { rank: 0, ranks: 1 }, [0_i32; 3]);
        let memory = Memory::of(&raw mut data[..]);
        let (data_type, form) = (DataType::I32, Form::InPlace);
        let buffers = Buffers { data_type, input: memory, output: memory, form };
        let call = Arguments { position, lane, op, pattern, reduction, buffers };
        let request =
            if op == Op::AllGatherV { call.uneven(Blocks::packed(&[3])) } else { call.even() };
        on.member.with_state(|state, group| Ok(state.reserve(group, &request?))).unwrap()
    };
    let [all_reduce, all_gather] =
        [Collective::AllReduce, Collective::AllGather].map(Pattern::Collective);
    let first = number(&world, 0, Op::AllReduce, all_reduce, Some(Reduction::Max));
    let send = |lane| number(&world, lane, Op::SendRecv, Pattern::Send { to: 0 }, None);
    let samples = [
        ("a first AllReduce", first),
        ("a second", number(&world, 0, Op::AllReduce, all_reduce, Some(Reduction::Max))),
        ("an AllGatherV of a subset", number(&subset, 0, Op::AllGatherV, all_gather, None)),
        ("a first Send on lane 7", send(7)),
        ("a second", send(7)),
        ("a step of a replay", in_graph(first, 1)),
        (
            "a pair's agreement on a graph",
            Envelope { key: hcomm::Key { lane: agreement_lane(7), ..first.key }, ..first },
        ),
    ];
    let bytes =
        |it: Envelope| [bytemuck::bytes_of(&it.key), bytemuck::bytes_of(&it.fingerprint)].concat();
    test_golden::bytes("envelope", samples.map(|(label, envelope)| (label, bytes(envelope))));
}
