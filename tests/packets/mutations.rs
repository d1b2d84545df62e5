//! Seeded mutations of good frames: whatever the kernel answers, the agent answers alike.

use dns_common::verdict::{Hook, Outcome, Verdict};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use reflex_core::wire::{Query, frame::Datagram};
use reflex_lab::{cases, client::with_edns};

use crate::harness::{Family, Harness, assert_is_agents_reply};

fn mutate(bytes: &mut Vec<u8>, random: &mut StdRng) {
    for _ in 0..random.random_range(1..=3) {
        let at = random.random_range(0..bytes.len());
        match random.random_range(0..8) {
            0 => bytes.truncate(at + 1),
            1 => bytes.insert(at, random.random()),
            2 => bytes[at] = *[0, 1, b'.', b'\\', 0x3f, 0x40, 0xc0, 0xff].choose(random).unwrap(),
            3 => bytes[at] = random.random(),
            4 => bytes[at] ^= 0x20,
            _ => bytes[at] ^= 1 << random.random_range(0..8),
        }
    }
}

#[test]
fn a_mutated_frame_gets_the_right_answer_or_none() {
    let mut harness = Harness::new();
    let mut random = StdRng::seed_from_u64(2);
    let cases = cases::all();
    let mut verdicts = std::collections::HashMap::<Verdict, u32>::new();
    for _ in 0..60_000 {
        let mut query = cases.choose(&mut random).unwrap().query();
        query.metadata.id = random.random();
        let mut message =
            if random.random() { with_edns(query, 1232) } else { query }.to_vec().unwrap();
        let hook = *Hook::ALL.choose(&mut random).unwrap();
        let family = *Family::BOTH.choose(&mut random).unwrap();
        let mut frame = family.frame(&message);
        if random.random() {
            mutate(&mut frame, &mut random);
        } else {
            mutate(&mut message, &mut random);
            frame = family.frame(&message);
        }

        let parsed =
            Datagram::parse(&frame).and_then(|datagram| Query::parse(&datagram.payload).ok());
        let own = parsed.and_then(|_| harness.resolve(&frame));
        let Some(output) = harness.try_run(hook, &frame) else { continue };
        let verdict = output.outcome.map_or(Verdict::Pass, Outcome::verdict);
        *verdicts.entry(verdict).or_default() += 1;
        if verdict == Verdict::Answer {
            let (query, answer) =
                own.unwrap_or_else(|| panic!("only the kernel can read {frame:02x?}"));
            assert_is_agents_reply(&output.frame, &frame, &query, &answer, None);
        }
    }
    assert!(
        [Verdict::Answer, Verdict::Punt, Verdict::Pass]
            .iter()
            .all(|verdict| verdicts[verdict] > 3000),
        "{verdicts:?}"
    );
}
