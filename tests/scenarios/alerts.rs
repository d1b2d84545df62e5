//! Each alert, caused for real under Prometheus.
