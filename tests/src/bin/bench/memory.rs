//! The memory that a process uses, including its BPF maps.

use std::fmt;

use reflex_lab::process::Process;

/// In MiB.
pub struct Memory {
    now: f64,
    peak: f64,
    maps: f64,
}

impl Memory {
    pub fn of(process: &Process) -> Self {
        let [now, peak] = ["VmRSS", "VmHWM"].map(|field| process.memory(field) as f64 / 1024.0);
        Self { now, peak, maps: process.maps().values().sum::<u64>() as f64 / f64::from(1 << 20) }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { now, peak, maps } = self;
        write!(formatter, "{:.1} MiB, {maps:.1} of it maps; peak {:.1}", now + maps, peak + maps)
    }
}
