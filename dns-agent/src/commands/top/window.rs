//! Counts traced queries over the last few seconds.

use std::collections::{HashMap, VecDeque};

use serde::Serialize;
use strum::{EnumString, IntoStaticStr, VariantNames};

use crate::control::{TraceItem, TracedQuery};

const SECONDS: usize = 10;
/// The most names, domains or senders that are counted in one second. It bounds memory during a
/// flood.
const MAX_KEYS: usize = 5000;
const SHOWN: usize = 50;

/// Which rows come first: those with the most queries, the most failures or the longest mean time.
#[derive(Clone, Copy, Debug, Default, PartialEq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Order {
    #[default]
    Queries,
    Failures,
    Latency,
}

impl Order {
    pub fn next(self) -> Self {
        match self {
            Self::Queries => Self::Failures,
            Self::Failures => Self::Latency,
            Self::Latency => Self::Queries,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Counts {
    queries: u64,
    denied: u64,
    in_kernel: u64,
    /// Those of which it is known how they ended. The rest are about these alone.
    finished: u64,
    failed: u64,
    seconds: f64,
    max_seconds: f64,
}

impl Counts {
    fn of(query: &TracedQuery) -> Self {
        let rcode = query.rcode.as_deref();
        let is_finished = rcode.is_some() || query.unanswered;
        let seconds = if is_finished { query.seconds } else { 0.0 };
        Self {
            queries: 1,
            denied: (rcode == Some("NXDOMAIN")).into(),
            in_kernel: (query.verdict == "answer").into(),
            finished: is_finished.into(),
            failed: (query.unanswered || matches!(rcode, Some("SERVFAIL" | "REFUSED"))).into(),
            seconds,
            max_seconds: seconds,
        }
    }

    fn add(&mut self, other: Self) {
        self.queries += other.queries;
        self.denied += other.denied;
        self.in_kernel += other.in_kernel;
        self.finished += other.finished;
        self.failed += other.failed;
        self.seconds += other.seconds;
        self.max_seconds = self.max_seconds.max(other.max_seconds);
    }

    fn mean_seconds(&self) -> f64 {
        self.seconds / self.finished.max(1) as f64
    }

    fn rank(&self, order: Order) -> (u64, u64) {
        let first = match order {
            Order::Queries => self.queries,
            Order::Failures => self.failed,
            Order::Latency => (self.mean_seconds() * 1e9) as u64,
        };
        (first, self.queries)
    }
}

#[derive(Default)]
struct Second {
    all: Counts,
    missed: u64,
    /// By sender, by name, and by domain.
    by: [HashMap<String, Counts>; 3],
}

#[derive(Default)]
pub struct Window {
    cluster_domain: String,
    current: Second,
    past: VecDeque<Second>,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Rate {
    pub name: String,
    pub per_second: f64,
    pub nxdomain_share: f64,
    pub kernel_share: f64,
    /// SERVFAIL, REFUSED and no reply. This and the times are absent if no query's end was seen.
    pub failure_share: Option<f64>,
    pub mean_seconds: Option<f64>,
    pub max_seconds: Option<f64>,
}

/// Where not every query could be traced, rates are scaled up from those that were.
#[derive(Default, Serialize)]
pub struct Traffic {
    pub all: Rate,
    pub sampled: bool,
    pub pods: Vec<Rate>,
    pub names: Vec<Rate>,
    pub domains: Vec<Rate>,
}

impl Window {
    pub fn new(cluster_domain: &str) -> Self {
        Self { cluster_domain: cluster_domain.to_owned(), ..Self::default() }
    }

    /// The cluster's domain, or else the registered one, such as `example.co.uk.`
    fn domain_of<'a>(&self, name: &'a str) -> &'a str {
        match name.strip_suffix(&self.cluster_domain) {
            Some(front) if front.is_empty() || front.ends_with('.') => &name[front.len()..],
            _ => {
                // The library leaves the final dot out of some domains, and not of others.
                let bare = name.trim_end_matches('.');
                psl::domain_str(bare).map_or(name, |domain| &name[bare.len() - domain.len()..])
            }
        }
    }

    pub fn count(&mut self, item: TraceItem) {
        let query = match item {
            TraceItem::Query(query) => query,
            TraceItem::Missed { missed } => return self.current.missed += missed,
            TraceItem::Note { .. } => return,
        };
        let one = Counts::of(&query);
        self.current.all.add(one);
        let (sender, domain) = (query.sender(), self.domain_of(&query.name).to_owned());
        for (counts, key) in self.current.by.iter_mut().zip([sender, query.name, domain]) {
            let has_room = counts.len() < MAX_KEYS || counts.contains_key(&key);
            counts.entry(if has_room { key } else { "(others)".to_owned() }).or_default().add(one);
        }
    }

    pub fn end_second(&mut self) {
        self.past.push_front(std::mem::take(&mut self.current));
        self.past.truncate(SECONDS);
    }

    /// The rates over the seconds that have ended.
    pub fn traffic(&self, order: Order) -> Traffic {
        let mut all = Counts::default();
        let mut missed = 0;
        let mut by: [HashMap<&String, Counts>; 3] = Default::default();
        for second in &self.past {
            all.add(second.all);
            missed += second.missed;
            for (sums, counts) in by.iter_mut().zip(&second.by) {
                for (key, counts) in counts {
                    sums.entry(key).or_default().add(*counts);
                }
            }
        }
        let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        let scale = share(all.queries + missed, all.queries) / self.past.len().max(1) as f64;
        let rate = |name: &str, counts: Counts| {
            let if_known = |value| (counts.finished > 0).then_some(value);
            Rate {
                name: name.to_owned(),
                per_second: counts.queries as f64 * scale,
                nxdomain_share: share(counts.denied, counts.queries),
                kernel_share: share(counts.in_kernel, counts.queries),
                failure_share: if_known(share(counts.failed, counts.finished)),
                mean_seconds: if_known(counts.mean_seconds()),
                max_seconds: if_known(counts.max_seconds),
            }
        };
        let [pods, names, domains] = by.map(|sums| {
            let mut sums = Vec::from_iter(sums);
            sums.sort_by_key(|&(key, counts)| (std::cmp::Reverse(counts.rank(order)), key));
            sums.into_iter().take(SHOWN).map(|(key, counts)| rate(key, counts)).collect()
        });
        Traffic { all: rate("all", all), sampled: missed > 0, pods, names, domains }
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

    fn next_second(window: &mut Window) -> Traffic {
        window.end_second();
        window.traffic(Order::Queries)
    }

    #[test]
    fn names_are_grouped_by_their_registered_domain_or_the_clusters() {
        let window = Window::new("k8s.corp.example.");
        for (name, domain) in [
            ("a.b.example.co.uk.", "example.co.uk."),
            ("web.shop.svc.k8s.corp.example.", "k8s.corp.example."),
            ("notk8s.corp.example.", "corp.example."),
            ("4.3.2.10.in-addr.arpa.", "10.in-addr.arpa."),
            ("web.", "web."),
            (".", "."),
        ] {
            assert_eq!(window.domain_of(name), domain);
        }
    }

    #[test]
    fn a_query_whose_end_was_not_seen_is_neither_a_failure_nor_a_time() {
        let mut window = Window::new("cluster.local.");
        for (rcode, unanswered, seconds) in
            [(Some("NOERROR"), false, 1.0), (None, true, 7.0), (None, false, 0.5)]
        {
            let TraceItem::Query(query) = query("a.", "") else { panic!() };
            let rcode = rcode.map(str::to_owned);
            window.count(TraceItem::Query(TracedQuery { rcode, unanswered, seconds, ..query }));
        }
        let Rate { failure_share, mean_seconds, max_seconds, .. } = next_second(&mut window).all;
        assert_eq!([failure_share, mean_seconds, max_seconds], [0.5, 4.0, 7.0].map(Some));
    }

    #[test]
    fn rates_make_up_for_missed_queries_and_fade() {
        let mut window = Window::new("k8s.corp.example.");
        (0..3).for_each(|_| window.count(query("a.", "NOERROR")));
        window.count(query("b.", "NXDOMAIN"));
        window.count(TraceItem::Missed { missed: 4 });
        let traffic = next_second(&mut window);
        assert_eq!(
            Vec::from_iter(traffic.names.iter().map(|rate| (&*rate.name, rate.per_second))),
            [("a.", 6.0), ("b.", 2.0)]
        );
        assert_eq!((traffic.pods[0].nxdomain_share, traffic.sampled), (0.25, true));
        assert_eq!(next_second(&mut window).all.per_second, 4.0);
        (0..SECONDS).for_each(|_| _ = next_second(&mut window));
        assert_eq!(next_second(&mut window).names, []);
    }

    #[test]
    fn a_flood_of_names_is_lumped_together() {
        let mut window = Window::new("k8s.corp.example.");
        (0..3 * MAX_KEYS).for_each(|number| window.count(query(&number.to_string(), "NXDOMAIN")));
        assert_eq!(window.current.by[1].len(), MAX_KEYS + 1);
        assert_eq!(next_second(&mut window).names[0].name, "(others)");
    }
}
