//! Assertions and parsers that several scenarios share.

use reflex_lab::{client::Client, scripted::address_of, text::contains_whole};
use serde_json::Value;

/// Asserts that an outside name resolves to the address that the scripted Internet gives it.
#[track_caller]
pub fn assert_resolves(client: &Client, name: &str) {
    assert_eq!(client.lookup(name), address_of(name).to_string(), "{name}");
}

/// Asserts that the text has each part. Any run of whitespace counts as one space, and a number
/// must match whole.
#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    parts.iter().for_each(|part| assert!(contains_whole(&words, part), "no {part:?} in\n{text}"));
}

pub fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
