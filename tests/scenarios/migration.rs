//! The move from NodeLocal DNSCache, and back.
