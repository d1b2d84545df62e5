//! The alerts, the dashboard and their docs, against real agents and a real Prometheus.

mod faults;
mod fleets;
mod incidents;
mod runbooks;
