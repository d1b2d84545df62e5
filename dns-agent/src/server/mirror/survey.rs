//! Reads the cluster as a starting agent would, and touches nothing.

use std::{sync::Arc, time::Duration};

use tokio::sync::{mpsc, watch};

use super::{Mirror, Outputs, Source, Standing};
use crate::{
    cli::Run,
    cluster::{dns_service::DnsService, rules::Rules},
    kernel::hooks::Wanted,
    server::{Error, engine::Command},
};

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Survey {
    pub is_synced: bool,
    pub dns: DnsService,
    pub rules: Rules,
    pub wanted: Wanted,
    pub standing: Standing,
}

pub async fn survey(run: &Run) -> Result<Survey, Error> {
    let run = Run { list_jitter: Duration::ZERO, ..run.clone() };
    let mut source = Source::open(&run).await?.without_snapshot();
    let ((engine, mut commands), (standing, mut stands)) =
        (mpsc::channel(1), watch::channel(Standing::default()));
    let (wanted, hooked) = (watch::Sender::default(), watch::Sender::default().subscribe());
    let (vitals, metrics) = (Arc::default(), Default::default());
    let outputs = Outputs { engine, wanted: wanted.clone(), standing, hooked, vitals, metrics };
    let (mut mirror, mut rules) = (Mirror::new(&run, outputs), Rules::default());
    let synced = async {
        while let Some(command) = commands.recv().await {
            match command {
                Command::Rules { rules: new, .. } => rules = *new,
                Command::Settle(_) => break,
                _ => {}
            }
        }
    };
    let hopeless = async {
        let _ = stands.wait_for(|it| it.forbidden.iter().any(|feed| !feed.is_optional())).await;
        // Long enough for the other refusals to come in.
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    let is_synced = tokio::select! {
        () = source.feed(&mut mirror) => false,
        () = synced => true,
        _ = tokio::time::timeout(PATIENCE, hopeless) => false,
    };
    let dns = DnsService::find(&mirror.store, &run.dns_services(), &run.node());
    let (wanted, standing) = (wanted.borrow().clone(), stands.borrow().clone());
    Ok(Survey { is_synced, dns, rules, wanted, standing })
}
