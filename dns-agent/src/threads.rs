//! Runs futures on threads that each have a runtime of their own.

use std::{io, thread};

use tokio::{runtime::Builder, sync::oneshot};

/// How many tasks may run between two turns of the main future. The engine starts up to 64 in a turn,
/// and each runs twice. With fewer, a backlog would build up among them, where nothing measures it.
const TASKS_PER_TURN: u32 = 256;

pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    let runtime =
        Builder::new_current_thread().event_interval(TASKS_PER_TURN).enable_all().build()?;
    let result = runtime.block_on(work);
    // Do not wait for blocking tasks: a lookup of the API server's name may be stuck in libc.
    runtime.shutdown_background();
    Ok(result)
}

/// Returns a future of the thread's result.
pub fn spawn<F: Future<Output = io::Result<()>>>(
    name: &'static str,
    make: impl FnOnce() -> F + Send + 'static,
) -> io::Result<impl Future<Output = io::Result<()>> + Unpin> {
    let (done, result) = oneshot::channel();
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(move || done.send(block_on(make()).flatten()))?;
    Ok(Box::pin(async move {
        result
            .await
            .unwrap_or_else(|_| Err(io::Error::other(format!("the {name} thread has died"))))
    }))
}
