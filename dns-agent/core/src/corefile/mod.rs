//! CoreDNS's configuration, as types: its server blocks, and what each plugin in them can match.
//!
//! This module only describes the file. `rules` works out what follows from it for the agent.

mod blocks;
mod cache;
mod clients;
mod kubernetes;
mod matcher;
mod mounts;
mod plugins;
mod syntax;
mod values;

pub use self::{
    blocks::{Corefile, ServerBlock},
    cache::{CacheConfig, TtlLimits},
    kubernetes::KubernetesConfig,
    matcher::{Clients, Matcher, NamePattern, Names},
    mounts::Mounts,
    plugins::{Plugin, PluginConfig},
    syntax::{Location, SyntaxError},
    values::{SourceLine, Unsupported, ZoneKey},
};
