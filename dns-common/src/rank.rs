//! Chooses the backend for each attempt of a query.
//!
//! glibc and musl retry with the same port and ID, so any hash of the packet would send the retry
//! to the backend that just failed. Backends are ranked per query instead, and attempt `n` goes to
//! rank `n`.

use crate::{hash::mix, maps::Address};

/// A score carries its backend's index in its low bits, so no two are equal.
const INDEX_MASK: u64 = 0xffff;

/// The key by which backends are ranked: a hash of the query's ID and its question's `record_key`.
#[inline(always)]
pub const fn query_key(id: u16, question_key: u64) -> u64 {
    mix(question_key, id as u64)
}

/// The index of the backend for an attempt, by rendezvous hashing, wrapping round after the last.
///
/// Only the first `MAX` backends are considered, because the verifier needs a constant bound.
/// `count` is a function so that it is read again on each use. Otherwise the verifier would walk
/// the loops once for each possible count.
#[inline(always)]
pub fn backend_for<const MAX: usize>(
    query: u64,
    attempt: usize,
    count: impl Fn() -> usize,
    address_of: impl Fn(usize) -> Address,
) -> Option<usize> {
    backend_for_verifier::<MAX>(query, attempt, count, address_of, |score| score)
}

/// As `backend_for`. `hide` returns its argument, in a way that the verifier cannot follow. If it
/// knew a score's bounds, it would walk the loops once for each order of the scores.
#[inline(always)]
pub fn backend_for_verifier<const MAX: usize>(
    query: u64,
    attempt: usize,
    count: impl Fn() -> usize,
    address_of: impl Fn(usize) -> Address,
    mut hide: impl FnMut(u64) -> u64,
) -> Option<usize> {
    let rank = || attempt.checked_rem(count().min(MAX));
    rank()?;
    let mut ceiling = hide(u64::MAX);
    for _ in (0..MAX).take_while(|&round| Some(round) <= rank()) {
        let mut best = hide(0);
        for index in (0..MAX).take_while(|&index| index < count()) {
            let [high, low] = address_of(index).0;
            let score = (mix(mix(mix(query, high), low), query) & !INDEX_MASK) | index as u64;
            let score = hide(score);
            best = hide(if score < ceiling { best.max(score) } else { best });
        }
        ceiling = best;
    }
    Some((ceiling & INDEX_MASK) as usize)
}

#[cfg(test)]
mod tests {
    use core::net::{IpAddr, Ipv4Addr};

    use super::*;

    fn choose(id: u16, attempt: usize, hosts: &[u8]) -> u8 {
        let address = |index: usize| IpAddr::from(Ipv4Addr::new(10, 0, 0, hosts[index])).into();
        hosts[backend_for::<16>(query_key(id, 7), attempt, || hosts.len(), address).unwrap()]
    }

    #[test]
    fn attempts_visit_every_backend_before_repeating() {
        let hosts = [1, 2, 3, 4, 5];
        for id in 0..500 {
            let mut visited = [0, 1, 2, 3, 4].map(|attempt| choose(id, attempt, &hosts));
            assert_eq!(choose(id, 5, &hosts), visited[0]);
            visited.sort_unstable();
            assert_eq!(visited, hosts);
        }
    }

    #[test]
    fn first_attempts_spread_evenly() {
        let mut share = [0; 3];
        for id in 0..9000 {
            share[usize::from(choose(id, 0, &[0, 1, 2]))] += 1;
        }
        assert!(share.iter().all(|n| (2800..3200).contains(n)), "{share:?}");
    }

    #[test]
    fn losing_a_backend_moves_only_its_own_queries() {
        for id in 0..500 {
            let before = choose(id, 0, &[1, 2, 3]);
            let expected = choose(id, usize::from(before == 2), &[1, 2, 3]);
            assert_eq!(choose(id, 0, &[3, 1]), expected);
        }
    }

    #[test]
    fn there_is_no_choice_among_none() {
        assert_eq!(backend_for::<16>(1, 0, || 0, |_| Address::default()), None);
    }
}
