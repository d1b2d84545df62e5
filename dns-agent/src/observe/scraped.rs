//! The metrics that are read at each scrape.

use std::{fmt, sync::Arc};

use dns_common::verdict::{Hook, Outcome, Tally};
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};
use tokio::sync::watch;

use super::{Vitals, metrics::Label};
use crate::kernel::{Counters, hooks::Hooked};

pub struct Scraped {
    pub counters: Counters,
    pub vitals: Arc<Vitals>,
    pub hooked: watch::Receiver<Hooked>,
}

impl fmt::Debug for Scraped {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Scraped")
    }
}

impl Collector for Scraped {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let help = "DNS queries that the kernel has seen.";
        let mut family = encoder.encode_descriptor("queries", help, None, MetricType::Counter)?;
        for hook in Hook::ALL {
            for &outcome in Outcome::ALL {
                let count = self.counters.get(hook, outcome).map_err(|_| fmt::Error)?;
                let labels = [
                    ("hook", hook.label()),
                    ("verdict", outcome.verdict().label()),
                    ("reason", outcome.reason()),
                ];
                family.encode_family(&labels)?.encode_counter::<Label, _, u64>(&count, None)?;
            }
        }

        let help = "The kernel's answers, by response code.";
        let mut family =
            encoder.encode_descriptor("kernel_rcodes", help, None, MetricType::Counter)?;
        for (rcode, tally) in [("NOERROR", Tally::Affirmed), ("NXDOMAIN", Tally::Denied)] {
            let count = self.counters.tally(tally);
            family
                .encode_family(&[("rcode", rcode)])?
                .encode_counter::<Label, _, u64>(&count, None)?;
        }

        let help = "Interfaces that are served, by hook.";
        let mut family =
            encoder.encode_descriptor("hooked_interfaces", help, None, MetricType::Gauge)?;
        for hook in Hook::ALL {
            let count =
                self.hooked.borrow().interfaces.values().filter(|it| it.hook == hook).count();
            family.encode_family(&[("hook", hook.label())])?.encode_gauge(&(count as i64))?;
        }

        let lag = self.vitals.zone_age().map(|age| age.as_secs_f64());
        for (name, help, value) in [
            ("ready", "Whether /readyz says 200.", Some(self.vitals.is_ready().into())),
            ("watch_lag_seconds", "Since an API server last showed that the zone is current.", lag),
        ] {
            if let Some(value) = value {
                encoder
                    .encode_descriptor(name, help, None, MetricType::Gauge)?
                    .encode_gauge(&value)?;
            }
        }
        Ok(())
    }
}
