//! When the agent counts as behind, and when as starved.

use std::time::{Duration, Instant};

use reflex_core::promptness::Promptness;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Runs a busy agent for `length` ms, during those in which it `runs`, given the time and whether it
/// takes queries. Returns the times at which it stopped or began taking them.
fn changes(length: u64, runs: impl Fn(u64, bool) -> bool) -> Vec<u64> {
    let start = Instant::now();
    let mut promptness = Promptness::default();
    let mut tick_at = start;
    let mut changes = Vec::new();
    for time in 0..length {
        let now = start + ms(time);
        let was_starved = promptness.is_starved();
        if !runs(time, !was_starved) {
            continue;
        }
        if !was_starved {
            promptness.note_punts(100, true, now);
        }
        if now >= tick_at {
            promptness.note_tick(tick_at, now);
            tick_at = now + promptness.tick_interval(now);
        }
        changes.extend((promptness.is_starved() != was_starved).then_some(time));
    }
    changes
}

#[test]
fn an_agent_that_seldom_runs_gives_up_its_lease_until_that_is_over() {
    for period in [100, 101, 250, 500] {
        let changes = changes(20_000, |time, _| time % period < 10 || time >= 10_000);
        let [starved_at, recovered_at] = changes[..] else { panic!("{period}: {changes:?}") };
        assert!(
            starved_at <= 5 * period && (10_000..11_000).contains(&recovered_at),
            "{changes:?}"
        );
    }
}

#[test]
fn pauses_and_short_waits_for_the_cpu_are_no_starvation() {
    assert_eq!(changes(60_000, |time, _| time % 10_000 > 3000), [0; 0]);
    assert_eq!(changes(60_000, |time, _| time % 1000 > 100), [0; 0]);
    assert_eq!(changes(60_000, |time, _| time % 20 < 5), [0; 0]);
}

#[test]
fn an_agent_that_is_throttled_only_while_it_works_tries_ever_less_often() {
    let changes = changes(300_000, |time, is_working| !is_working || time % 100 < 10);
    let working: u64 = changes[1..].as_chunks().0.iter().map(|[from, to]| to - from).sum();
    assert!(working < 300_000 / 30 && changes.len() > 20, "{changes:?}");
}

#[test]
fn a_ring_that_stays_full_means_behind_and_if_it_moves_slowly_starved() {
    for (bytes_per_ms, is_starved) in [(10_000, false), (500, true)] {
        let start = Instant::now();
        let mut promptness = Promptness::default();
        for time in 0..2000 {
            let now = start + ms(time);
            promptness.note_punts(bytes_per_ms, false, now);
            if time % 25 == 0 {
                promptness.note_tick(now, now);
            }
            assert_eq!(promptness.is_behind(now), time > 50);
        }
        assert_eq!(promptness.is_starved(), is_starved);
    }
}

#[test]
fn while_an_overload_lasts_the_agent_is_behind_after_a_short_backlog() {
    let (mut promptness, mut now) = (Promptness::default(), Instant::now());
    let mut backlog_until_behind = |pause| {
        promptness.note_punts(100, true, now);
        now += Duration::from_millis(pause);
        (0..).find(|_| {
            now += Duration::from_millis(1);
            promptness.note_punts(100, false, now);
            promptness.is_behind(now)
        })
    };
    assert_eq!([0, 10, 10, 300].map(&mut backlog_until_behind), [51, 2, 2, 51].map(Some));
}
