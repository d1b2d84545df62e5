//! Runs every input of the corpus through its target, with no fuzzer.

use std::{fs, path::Path};

use reflex_fuzz::TARGETS;

#[test]
fn every_input_of_the_corpus_keeps_the_properties_of_its_target() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus");
    assert_eq!(fs::read_dir(&corpus).unwrap().count(), TARGETS.len());
    for (name, target) in TARGETS {
        let mut accepted = Vec::new();
        for entry in fs::read_dir(corpus.join(name)).unwrap() {
            let path = entry.unwrap().path();
            println!("{}", path.display());
            accepted.push(target(&fs::read(path).unwrap()));
        }
        assert!(accepted.contains(&true) && accepted.contains(&false), "{name}: {accepted:?}");
    }
}
