//! `dns-agent flush`

use super::session::{Error, Session};
use crate::control::{FlushTarget, Flushed, Request};

pub fn run(target: FlushTarget, session: &Session) -> Result<(), Error> {
    session.print(&session.request(&Request::Flush(target))?, |Flushed { agent, kernel }| {
        format!(
            "Replies dropped: {agent} from the agent, {kernel} from the kernel. Cluster DNS keeps \
             its own copies until they expire."
        )
    })
}
