//! Runs the target that `FUZZ_TARGET` names under libFuzzer.
#![no_main]

use std::sync::LazyLock;

use reflex_fuzz::{FuzzTarget, TARGETS};

static TARGET: LazyLock<FuzzTarget> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.into_iter().find(|(name, _)| *name == wanted);
    found.expect("FUZZ_TARGET must name a folder of the corpus").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    TARGET(input);
});
