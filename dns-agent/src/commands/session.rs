//! What the commands share: the agent to talk to, the form of the output, and their errors.

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process, thread,
};

use serde::{Serialize, de::DeserializeOwned};

use crate::control::{Request, socket};

pub struct Session {
    /// The running agent's state folder.
    pub state_dir: PathBuf,
    pub prints_json: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Control(#[from] socket::Error),
    #[error("cannot write the output: {0}. Check where it is redirected to")]
    Output(#[from] io::Error),
    #[error("doctor has found problems")]
    ProblemsFound,
}

pub fn print_text(text: &str) -> Result<(), Error> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// Without a terminal, `kubectl exec` passes no signal on. A command that prints nothing would outlive
/// its caller, and keep the hooks tracing.
pub fn exit_at_end_of_input() {
    // A terminal passes Ctrl-C on, and `top` needs its keys.
    if io::stdin().is_terminal() {
        return;
    }
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0);
    });
}

impl Session {
    pub(super) fn request<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<T, socket::Error> {
        socket::request(&self.state_dir, request)
    }

    /// JSON takes one line, so that a stream of items can be read a line at a time.
    pub(super) fn print<T: Serialize>(
        &self,
        item: &T,
        to_text: impl FnOnce(&T) -> String,
    ) -> Result<(), Error> {
        if self.prints_json {
            print_text(&serde_json::to_string(item).map_err(io::Error::from)?)
        } else {
            print_text(&to_text(item))
        }
    }
}
