//! `--query-log`
