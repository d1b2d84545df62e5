//! The programs of the loaded object.

use aya::{
    Ebpf,
    maps::{Map, MapError},
    programs::{SchedClassifier, Xdp},
};

use crate::error::Error;

/// Each program is verified when it is first needed, so a node without XDP never waits for that
/// one. Until then it refers to its maps by descriptor, so the `Datapath`'s maps must stay open.
pub struct Programs(pub(crate) Ebpf);

impl Programs {
    pub(crate) fn map<T: TryFrom<Map, Error = MapError>>(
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

    /// `None` until the program has been verified.
    pub(crate) fn id(&self, name: &str) -> Option<u32> {
        self.0.program(name)?.info().ok().map(|info| info.id())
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
