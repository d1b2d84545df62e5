//! Reports what observe mode has found.

use super::inspector::Inspector;
use crate::control::Trial;

/// `None` unless the mode is `observe`.
pub async fn trial(_inspector: &Inspector) -> Result<Option<Trial>, String> {
    Ok(None)
}
