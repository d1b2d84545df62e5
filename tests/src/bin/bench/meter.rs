//! Measures contenders in interleaved rounds, and prints them beside the first.

use std::{
    fmt, fs,
    time::{Duration, Instant},
};

use reflex_lab::millis;

pub const BATCH: usize = 32;

/// A shared machine's speed drifts within a second, so contenders take short turns in each round.
pub const TURNS: usize = 5;
const BATCHES_FOR: Duration = Duration::from_millis(200);
const SINGLES_FOR: Duration = Duration::from_millis(30);

/// A client, with the server that it asks.
pub trait Contender {
    /// Asks every question twice, which is what it takes to make a name hot.
    fn warm_up(&mut self);
    /// Sends this many queries at once, and waits for their replies. A wrong one ends the run.
    fn exchange(&mut self, count: usize);
    /// How many queries it has sent so far, and how many of them got no reply.
    fn sent_and_lost(&self) -> (usize, usize);

    fn answered(&self) -> usize {
        let (sent, lost) = self.sent_and_lost();
        sent - lost
    }
}

/// The median, minimum and maximum of some figures.
#[derive(Clone, Copy)]
pub struct MedianRange {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl MedianRange {
    pub fn of(figures: impl IntoIterator<Item = f64>) -> Self {
        let mut all = Vec::from_iter(figures);
        all.sort_by(f64::total_cmp);
        Self { median: all[all.len() / 2], least: all[0], most: all[all.len() - 1] }
    }
}

impl fmt::Display for MedianRange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { median, least, most } = self;
        let digits = formatter.precision().unwrap_or(2);
        write!(formatter, "{median:.digits$} ({least:.digits$}–{most:.digits$})")
    }
}

/// The median, the 99th percentile and the worst.
pub fn percentiles(mut times: Vec<Duration>) -> [Duration; 3] {
    times.sort();
    [50, 99, 100].map(|share| times[(times.len() * share / 100).min(times.len() - 1)])
}

pub fn summarize_times(times: Vec<Duration>) -> String {
    let count = times.len();
    let [median, tail, worst] = percentiles(times);
    let tail = if count > 100 { format!("p99 {tail:.1?}, ") } else { String::new() };
    format!("median {median:.1?}, {tail}worst {worst:.1?} of {count}")
}

/// How long all CPUs together are busy while `work` runs.
///
/// The kernel samples busy time but measures idle time exactly, so this subtracts idle time from
/// elapsed time.
fn measure_cpu_time(work: impl FnOnce()) -> Duration {
    let unused = || {
        let stat = fs::read_to_string("/proc/stat").unwrap();
        let ticks = |field| stat.split_whitespace().nth(field).unwrap().parse::<u64>().unwrap();
        let cpus = stat.lines().filter(|line| line.starts_with("cpu")).count() as u32 - 1;
        // Idle, waiting for a disk, and taken by the hypervisor.
        (millis(10 * (ticks(4) + ticks(5) + ticks(8))), cpus)
    };
    let started = Instant::now();
    let (before, cpus) = unused();
    work();
    (started.elapsed() * cpus).saturating_sub(unused().0 - before)
}

/// Sends batches for a while, and returns how many queries were answered.
pub fn saturate(generator: &mut impl Contender) -> usize {
    let before = generator.answered();
    let started = Instant::now();
    while started.elapsed() < BATCHES_FOR {
        generator.exchange(BATCH);
    }
    generator.answered() - before
}

/// What one contender's turns in a round add up to.
#[derive(Default)]
struct RoundTotals {
    cpu: Duration,
    answers: usize,
    latencies: Vec<Duration>,
}

impl RoundTotals {
    fn run_turn(&mut self, generator: &mut impl Contender) {
        self.cpu += measure_cpu_time(|| self.answers += saturate(generator));
        let mut now = Instant::now();
        let ends_at = now + SINGLES_FOR;
        while now < ends_at {
            generator.exchange(1);
            let sent_at = std::mem::replace(&mut now, Instant::now());
            self.latencies.push(now - sent_at);
        }
    }

    /// Microseconds of CPU per answer, and the median and 99th percentile of latency.
    fn figures(self) -> [f64; 3] {
        let [median, tail, _] = percentiles(self.latencies).map(|latency| latency.as_secs_f64());
        [self.cpu.as_secs_f64() / self.answers as f64, median, tail].map(|seconds| seconds * 1e6)
    }
}

fn run_round(all: &mut [(&str, impl Contender)]) -> Vec<[f64; 3]> {
    all.iter_mut().for_each(|(_, generator)| generator.warm_up());
    let mut turns = Vec::from_iter(all.iter().map(|_| RoundTotals::default()));
    for at in (0..all.len()).cycle().take(TURNS * all.len()) {
        turns[at].run_turn(&mut all[at].1);
    }
    turns.into_iter().map(RoundTotals::figures).collect()
}

pub struct Row {
    pub title: String,
    pub cpu: MedianRange,
}

/// Prints a table. A ratio is the median of each round's ratio to the first contender.
pub fn compare<C: Contender>(title: &str, rounds: usize, mut all: Vec<(&str, C)>) -> Vec<Row> {
    let rounds = Vec::from_iter((0..rounds).map(|_| run_round(&mut all)));
    println!("\n{title}");
    let line = |[title, cells @ ..]: [&str; 7]| {
        let cells = cells.iter().zip([24, 8, 24, 8, 9, 16]);
        let cells = String::from_iter(cells.map(|(cell, width)| format!("{cell:>width$}")));
        println!("  {title:<40}{cells}");
    };
    line(["", "CPU µs per answer", "ratio", "median µs", "ratio", "p99 µs", "lost"]);
    let row = |(at, (title, generator)): (usize, &(&str, C))| {
        let (sent, lost) = generator.sent_and_lost();
        let spread = |figure: usize| MedianRange::of(rounds.iter().map(|round| round[at][figure]));
        let ratio = |figure: usize| {
            let ratios = rounds.iter().map(|round| round[at][figure] / round[0][figure]);
            format!("{:.2}", MedianRange::of(ratios).median)
        };
        line([
            title,
            &spread(0).to_string(),
            &ratio(0),
            &spread(1).to_string(),
            &ratio(1),
            &format!("{:.1}", spread(2).median),
            &format!("{lost} of {sent}"),
        ]);
        Row { title: title.to_string(), cpu: spread(0) }
    };
    all.iter().enumerate().map(row).collect()
}
