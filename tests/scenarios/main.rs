//! The real agent on the real kernel, in a cluster of namespaces.

mod main_job;
