//! Loads the committed eBPF object and shares its parts out.

use aya::{
    Ebpf, EbpfError, EbpfLoader, VerifierLogLevel,
    maps::{Map, MapData, MapError, RingBuf},
    programs::{ProgramError, SchedClassifier, Xdp},
};
use aya_log::EbpfLogger;

use super::{Capacity, Controls, Counters, Table, hooks::Permissions};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the kernel refuses the datapath's maps: {}. Check that no seccomp or LSM profile blocks bpf(2), and that the agent is not in a user namespace",
        crate::with_causes(.0)
    )]
    Object(#[from] EbpfError),
    #[error("cannot use a map: {}. Check the agent's memory limit", crate::with_causes(.0))]
    Map(#[from] MapError),
    #[error("the kernel refuses the program {}: {}. Please report this with the kernel's version", .0, crate::with_causes(.1))]
    Program(&'static str, Box<ProgramError>),
    #[error("cannot read the datapath's log: {0}. Run `cargo xtask build-ebpf` and build again")]
    Log(#[from] aya_log::Error),
    #[error("the eBPF object lacks {0}. Run `cargo xtask build-ebpf` and build again")]
    Missing(&'static str),
}

pub struct Datapath {
    pub programs: Programs,
    pub controls: Controls,
    pub table: Table,
    pub permissions: Permissions,
    pub counters: Counters,
    pub punts: RingBuf<MapData>,
    pub traces: RingBuf<MapData>,
    pub log: EbpfLogger<&'static dyn log::Log>,
}

impl Datapath {
    /// Nothing is attached yet, and with no lease a program would pass everything.
    pub fn load(seed: u64, capacity: Capacity) -> Result<Self, Error> {
        let mut loader = EbpfLoader::new();
        for (map, entries) in capacity.by_map() {
            loader.map_max_entries(map, entries as u32);
        }
        // A refusal then says why, without listing every instruction.
        let mut object = loader.verifier_log_level(VerifierLogLevel::STATS).load(
            aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/bpf/reflex.o")),
        )?;
        let log = EbpfLogger::init(&mut object)?;
        let mut programs = Programs(object);
        Ok(Self {
            controls: Controls::new(&mut programs, seed)?,
            table: Table::new(&mut programs, seed, capacity)?,
            permissions: Permissions::new(&mut programs)?,
            counters: Counters::new(&mut programs)?,
            punts: programs.map("reflex_punts")?,
            traces: programs.map("reflex_traces")?,
            log,
            programs,
        })
    }
}

/// Each is verified when it is first needed: a node without XDP does not wait for that one. Until
/// then it refers to its maps by descriptor, so the rest of the `Datapath` must still be there.
pub struct Programs(Ebpf);

impl Programs {
    pub(super) fn map<T: TryFrom<Map, Error = MapError>>(
        &mut self,
        name: &'static str,
    ) -> Result<T, Error> {
        Ok(self.0.take_map(name).ok_or(Error::Missing(name))?.try_into()?)
    }

    /// Verifies the programs that every node needs, so that a refusal comes at the start.
    pub fn verify(&mut self) -> Result<(), Error> {
        self.tc("reflex_pod")?;
        self.tc("reflex_pod_out").map(drop)
    }

    pub fn tc(&mut self, name: &'static str) -> Result<&mut SchedClassifier, Error> {
        let refused = |error| Error::Program(name, Box::new(error));
        let program = self.0.program_mut(name).ok_or(Error::Missing(name))?;
        let program: &mut SchedClassifier = program.try_into().map_err(refused)?;
        if program.fd().is_err() {
            program.load().map_err(refused)?;
        }
        Ok(program)
    }

    pub fn xdp(&mut self) -> Result<&mut Xdp, Error> {
        const NAME: &str = "reflex_nic";
        let refused = |error| Error::Program(NAME, Box::new(error));
        let program = self.0.program_mut(NAME).ok_or(Error::Missing(NAME))?;
        let program: &mut Xdp = program.try_into().map_err(refused)?;
        if program.fd().is_err() {
            program.load().map_err(refused)?;
        }
        Ok(program)
    }
}
