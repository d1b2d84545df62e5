//! Round-trip times, smoothed as in RFC 6298.

use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Rtt {
    pub smoothed: Duration,
    deviation: Duration,
}

impl Rtt {
    pub fn updated(old: Option<Self>, took: Duration) -> Self {
        old.map_or(Self { smoothed: took, deviation: took / 2 }, |old| Self {
            smoothed: (old.smoothed * 7 + took) / 8,
            deviation: (old.deviation * 3 + old.smoothed.abs_diff(took)) / 4,
        })
    }

    /// The longest that a reply usually takes.
    pub fn usual_max(self) -> Duration {
        self.smoothed + (4 * self.deviation).max(self.smoothed / 4)
    }
}
