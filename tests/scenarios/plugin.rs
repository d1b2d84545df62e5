//! `kubectl reflex`
