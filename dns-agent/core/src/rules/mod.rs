//! What cluster DNS is configured to do, as far as that limits what Reflex may answer.
//!
//! Asking cluster DNS for more names than needed is only slower, so whatever is uncertain is asked.

mod dns_rules;
mod from_corefile;
mod from_kube_dns;

pub use self::dns_rules::{Deferral, DnsRules};
