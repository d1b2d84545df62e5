//! Counts traced queries over the last few seconds.

use std::collections::{HashMap, VecDeque};

use serde::Serialize;

use crate::control::TraceItem;

const SECONDS: usize = 10;
/// The most names, or senders, that are counted in one second. It bounds memory during a flood.
const MAX_KEYS: usize = 5000;
const SHOWN: usize = 50;

#[derive(Clone, Copy, Default)]
struct Counts {
    queries: u64,
    denied: u64,
    in_kernel: u64,
}

impl Counts {
    fn add(&mut self, other: Self) {
        self.queries += other.queries;
        self.denied += other.denied;
        self.in_kernel += other.in_kernel;
    }
}

#[derive(Default)]
struct Second {
    all: Counts,
    missed: u64,
    /// By sender, and by name.
    by: [HashMap<String, Counts>; 2],
}

#[derive(Default)]
pub struct Window {
    current: Second,
    past: VecDeque<Second>,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Rate {
    pub name: String,
    pub per_second: f64,
    pub nxdomain_share: f64,
    pub kernel_share: f64,
}

/// Where not every query could be traced, rates are scaled up from those that were.
#[derive(Default, Serialize)]
pub struct Traffic {
    pub all: Rate,
    pub sampled: bool,
    pub pods: Vec<Rate>,
    pub names: Vec<Rate>,
}

impl Window {
    pub fn count(&mut self, item: TraceItem) {
        let query = match item {
            TraceItem::Query(query) => query,
            TraceItem::Missed { missed } => return self.current.missed += missed,
        };
        let denied = (query.rcode.as_deref() == Some("NXDOMAIN")).into();
        let one = Counts { queries: 1, denied, in_kernel: (query.verdict == "answer").into() };
        self.current.all.add(one);
        for (counts, key) in self.current.by.iter_mut().zip([query.sender(), query.name]) {
            let has_room = counts.len() < MAX_KEYS || counts.contains_key(&key);
            counts.entry(if has_room { key } else { "(others)".to_owned() }).or_default().add(one);
        }
    }

    /// Returns the rates over the window that now ends.
    pub fn end_second(&mut self) -> Traffic {
        self.past.push_front(std::mem::take(&mut self.current));
        self.past.truncate(SECONDS);
        let mut all = Counts::default();
        let mut missed = 0;
        let mut by = [HashMap::new(), HashMap::new()];
        for second in &self.past {
            all.add(second.all);
            missed += second.missed;
            for (sums, counts) in by.iter_mut().zip(&second.by) {
                for (key, counts) in counts {
                    Counts::add(sums.entry(key).or_default(), *counts);
                }
            }
        }
        let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        let scale = share(all.queries + missed, all.queries) / self.past.len() as f64;
        let rate = |name: &str, counts: Counts| Rate {
            name: name.to_owned(),
            per_second: counts.queries as f64 * scale,
            nxdomain_share: share(counts.denied, counts.queries),
            kernel_share: share(counts.in_kernel, counts.queries),
        };
        let [pods, names] = by.map(|sums| {
            let mut sums = Vec::from_iter(sums);
            sums.sort_by_key(|&(key, counts): &(&String, Counts)| {
                (std::cmp::Reverse(counts.queries), key)
            });
            sums.into_iter().take(SHOWN).map(|(key, counts)| rate(key, counts)).collect()
        });
        Traffic { all: rate("all", all), sampled: missed > 0, pods, names }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn query(name: &str, rcode: &str) -> TraceItem {
        let query = json!({
            "time": "2026-01-01T00:00:00Z", "pod": "shop/web", "source": "10.0.0.1", "name": name,
            "type": "A", "hook": "tc", "verdict": "answer", "reason": "hot", "rcode": rcode, "seconds": 0,
        });
        serde_json::from_value(query).unwrap()
    }

    #[test]
    fn rates_make_up_for_missed_queries_and_fade() {
        let mut window = Window::default();
        (0..3).for_each(|_| window.count(query("a.", "NOERROR")));
        window.count(query("b.", "NXDOMAIN"));
        window.count(TraceItem::Missed { missed: 4 });
        let traffic = window.end_second();
        assert_eq!(
            Vec::from_iter(traffic.names.iter().map(|rate| (&*rate.name, rate.per_second))),
            [("a.", 6.0), ("b.", 2.0)]
        );
        assert_eq!((traffic.pods[0].nxdomain_share, traffic.sampled), (0.25, true));
        assert_eq!(window.end_second().all.per_second, 4.0);
        (0..SECONDS).for_each(|_| _ = window.end_second());
        assert_eq!(window.end_second().names, []);
    }

    #[test]
    fn a_flood_of_names_is_lumped_together() {
        let mut window = Window::default();
        (0..3 * MAX_KEYS).for_each(|number| window.count(query(&number.to_string(), "NXDOMAIN")));
        assert_eq!(window.current.by[1].len(), MAX_KEYS + 1);
        assert_eq!(window.end_second().names[0].name, "(others)");
    }
}
