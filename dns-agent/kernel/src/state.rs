//! The one entry of `reflex_state`. The lease, the controls and the records each own some fields.

use std::sync::{Arc, Mutex, PoisonError};

use dns_common::maps::State;

use crate::{
    error::Error,
    plain::{Array, Plain},
    programs::Programs,
};

/// A map entry can only be written whole, so its writers share one copy.
#[derive(Clone)]
pub struct SharedState(Arc<Mutex<(State, Array<State>)>>);

impl SharedState {
    pub fn new(programs: &mut Programs, seed: u64) -> Result<Self, Error> {
        let state = Self(Arc::new(Mutex::new((State::default(), programs.map("reflex_state")?))));
        state.edit(|state| state.seed = seed)?;
        Ok(state)
    }

    pub fn get(&self) -> State {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).0
    }

    /// An edit that changes nothing costs no system call.
    pub fn edit(&self, edit: impl FnOnce(&mut State)) -> Result<(), Error> {
        let (current, map) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut edited = *current;
        edit(&mut edited);
        if bytemuck::bytes_of(&edited) != bytemuck::bytes_of(current) {
            map.set(0, Plain(edited), 0)?;
            *current = edited;
        }
        Ok(())
    }
}
