//! The structs that describe links and channels. Their unions are given as the member in use.

use std::ffi::c_int;

pub const RESERVED: c_int = -1;

/// `CommAbiHeader`
#[repr(C)]
pub struct Header([u32; 4]);

impl Header {
    fn of<T>() -> Self {
        Self([1, u32::from_le_bytes(*b"hccl"), size_of::<T>() as u32, 0])
    }
}

/// `EndpointDesc`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Endpoint {
    protocol: c_int,
    address_type: c_int,
    address: [u32; 9],
    location_type: c_int,
    location: [u32; 15],
    spare: [u8; 52],
}

impl Endpoint {
    const UNSET: Self = Self {
        protocol: RESERVED,
        address_type: RESERVED,
        address: [0; 9],
        location_type: RESERVED,
        location: [0; 15],
        spare: [0; 52],
    };

    /// A rank, with its place on its server, that server, and its super pod.
    pub fn of(protocol: c_int, rank: usize, [place, server, pod]: [usize; 3]) -> Self {
        const ID: c_int = 2;
        const DEVICE: c_int = 0;
        let mut end = Self { protocol, address_type: ID, location_type: DEVICE, ..Self::UNSET };
        end.address[0] = rank as u32;
        end.location[..4].copy_from_slice(&[place, rank, server, pod].map(|it| it as u32));
        end
    }
}

/// `CommLink`
#[repr(C)]
pub struct CommLink {
    header: Header,
    ends: [Endpoint; 2],
    protocol: c_int,
    hops: u8,
    spare: [u8; 123],
}

impl CommLink {
    pub fn between(ends: [Endpoint; 2]) -> Self {
        let protocol = ends[0].protocol;
        Self { header: Header::of::<Self>(), ends, protocol, hops: 1, spare: [0; 123] }
    }
}

/// `HcclChannelDesc`
#[repr(C)]
pub struct ChannelDescription {
    header: Header,
    pub peer: u32,
    pub protocol: c_int,
    ends: [Endpoint; 2],
    pub notifies: u32,
    memory_handles: usize,
    pub memory_handle_count: u32,
    queues_and_retries: [u32; 3],
    traffic_class_and_level: [u8; 2],
    spare: [u8; 114],
}

impl Default for ChannelDescription {
    fn default() -> Self {
        Self {
            header: Header::of::<Self>(),
            peer: u32::MAX,
            protocol: RESERVED,
            ends: [Endpoint::UNSET; 2],
            notifies: 0,
            memory_handles: 0,
            memory_handle_count: 0,
            queues_and_retries: [1, 7, 20],
            traffic_class_and_level: [132, 4],
            spare: [0; 114],
        }
    }
}

const _: () = assert!(size_of::<CommLink>() == 464 && size_of::<ChannelDescription>() == 496);
