//! Spaces out the requests that a busy API server has refused.

use std::time::Instant;

use tokio::{sync::Mutex, time::sleep_until};

use crate::client::Error;

/// Those who share one retry in turn, and each refusal makes all of them wait. Otherwise a dozen
/// watches that each honoured `Retry-After` would together send far more than they usually do.
#[derive(Default)]
pub struct Throttle {
    refused_until: Mutex<Option<Instant>>,
}

impl Throttle {
    pub async fn retry<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let mut refused_until = self.refused_until.lock().await;
        if let Some(until) = *refused_until {
            sleep_until(until.into()).await;
        }
        let result = request.await;
        let wait = result.as_ref().err().and_then(Error::retry_after);
        *refused_until = wait.map(|wait| Instant::now() + wait);
        result
    }
}
