//! The search shortcut: the first query of a search gets the addresses at which the search would end.
//!
//! The agent takes each step as the pod would, through the resolver. If anything is in doubt, the query
//! gets its true answer, NXDOMAIN, and the pod takes the long way.

mod history;
mod reply;
mod search;
mod step;
mod table;
mod verdict;

pub use self::table::{Asker, ShortcutCounts, Shortcuts};
