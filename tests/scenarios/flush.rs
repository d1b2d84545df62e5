//! `dns-agent flush`
