//! Observe mode as a trial of serving.
