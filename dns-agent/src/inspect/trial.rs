//! Reports what observe mode has found.

use super::inspector::Inspector;
use crate::{control::Trial, engine::Command};

/// `None` unless the mode is `observe`.
pub async fn trial(inspector: &Inspector) -> Result<Option<Trial>, String> {
    inspector.ask_engine(Command::ReportTrial).await
}
