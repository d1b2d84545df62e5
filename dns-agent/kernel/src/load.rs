//! Loads the committed eBPF object, and splits it into parts for the agent's threads.

use std::io;

use aya::{EbpfLoader, VerifierLogLevel};
use aya_log::EbpfLogger;
use dns_common::limits::TRACE_RING_BYTES;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use reflex_core::records::{Capacity, RecordTable};

use crate::{
    controls::Controls,
    counters::Counters,
    error::Error,
    exchanges::Exchanges,
    flows::Flows,
    inject::Senders,
    lease::Lease,
    permissions::Permissions,
    permits::PermitMap,
    programs::Programs,
    record_maps::BpfRecordMaps,
    rings::{DatapathLog, Ring},
    search_map::SearchMap,
    state::SharedState,
    streams::StreamMap,
};

/// The datapath logs seldom, and no more than one line at a time for each CPU.
const LOG_RING_BYTES: u32 = 16 << 10;

pub struct Datapath {
    pub programs: Programs,
    pub permissions: Permissions,
    pub permits: PermitMap,
    pub exchanges: Exchanges,
    pub senders: Senders,
    pub streams: StreamMap,
    pub search: SearchMap,
    pub lease: Lease,
    pub controls: Controls,
    pub records: RecordTable<BpfRecordMaps>,
    pub counters: Counters,
    pub flows: Flows,
    pub punts: Ring,
    pub traces: Ring,
    pub log: DatapathLog,
}

pub struct Loader(EbpfLoader<'static>);

impl Loader {
    /// To be called before the process has a second thread.
    ///
    /// A new `EbpfLoader` parses the kernel's types if it can open their file. That takes 20 MiB, which
    /// would be the agent's peak, and the programs refer to none of them. aya has no switch for it, so
    /// the process may open no file for that moment.
    pub fn without_kernel_types() -> io::Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, 0, hard)?;
        let loader = EbpfLoader::new();
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        Ok(Self(loader))
    }
}

impl Datapath {
    /// Nothing is attached yet, and without a lease the programs would pass everything.
    pub fn load(seed: u64, capacity: Capacity) -> Result<Self, Error> {
        Self::load_with(Loader(EbpfLoader::new()), seed, capacity, TRACE_RING_BYTES)
    }

    /// `bytes` is the size of `reflex_traces`, a power of two.
    pub fn load_with(
        Loader(mut loader): Loader,
        seed: u64,
        capacity: Capacity,
        bytes: usize,
    ) -> Result<Self, Error> {
        loader.btf(None).map_max_entries("AYA_LOGS", LOG_RING_BYTES);
        loader.map_max_entries("reflex_traces", bytes as u32);
        for (map, entries) in capacity.by_map() {
            loader.map_max_entries(map, entries as u32);
        }
        // At this level the verifier says why it refuses a program, and lists no instructions.
        let mut object = loader.verifier_log_level(VerifierLogLevel::STATS).load(
            aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/bpf/reflex.o")),
        )?;
        let log = EbpfLogger::init(&mut object)?;
        let mut programs = Programs(object);
        let state = SharedState::new(&mut programs, seed)?;
        let maps = BpfRecordMaps::new(&mut programs, state.clone(), capacity)?;
        let permissions = Permissions::new(&mut programs)?;
        Ok(Self {
            permits: PermitMap::new(&mut programs, &permissions)?,
            permissions,
            exchanges: Exchanges::new(&mut programs)?,
            senders: Senders::new(&mut programs)?,
            streams: StreamMap::new(&mut programs)?,
            search: SearchMap::new(&mut programs, seed)?,
            lease: Lease::new(state.clone()),
            controls: Controls::new(&mut programs, state)?,
            records: RecordTable::new(maps, capacity, seed),
            counters: Counters::new(&mut programs)?,
            flows: Flows::new(&mut programs)?,
            punts: programs.map("reflex_punts")?,
            traces: programs.map("reflex_traces")?,
            log,
            programs,
        })
    }
}
