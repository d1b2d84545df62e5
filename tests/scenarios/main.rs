//! The real agent on the real kernel, in a cluster of namespaces.

mod api_server;
mod differential;
mod hooks;
mod listener;
mod main_job;
mod misses;
mod outages;
mod own_resolver;
mod process;
mod steering;
