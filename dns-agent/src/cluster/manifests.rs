//! Manifests on disk, in place of an API server.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use tokio::sync::mpsc;
use tracing::{error, info};

use super::{
    document,
    objects::Object,
    store::{Event, Feed},
};
use crate::files::{self, Fingerprint};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {}. Point --manifests at a YAML or JSON file, or a folder of them", .0.display(), .1)]
    Read(PathBuf, io::Error),
    #[error("{}:{line}: {}", path.display(), message.replace(char::is_control, " "))]
    Mistake { path: PathBuf, line: u64, message: String },
}

/// The file itself, or the manifests in and below a folder. Hidden ones are editors' and mounts'.
fn files_at(path: &Path) -> Result<Vec<PathBuf>, Error> {
    const MAX_DEPTH: usize = 8;
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let (mut found, mut folders) = (Vec::new(), vec![(path.to_owned(), 0)]);
    while let Some((folder, depth)) = folders.pop() {
        let unreadable = |error| Error::Read(folder.clone(), error);
        for entry in fs::read_dir(&folder).map_err(unreadable)? {
            let path = entry.map_err(unreadable)?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            if name.starts_with('.') {
                continue;
            } else if path.is_dir() && depth < MAX_DEPTH {
                folders.push((path, depth + 1));
            } else if [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending)) {
                found.push(path);
            }
        }
    }
    found.sort();
    Ok(found)
}

pub fn fingerprint(path: &Path) -> Fingerprint {
    Fingerprint::of(files_at(path).unwrap_or_else(|_| vec![path.to_owned()]))
}

pub fn load(path: &Path) -> Result<Vec<Object>, Error> {
    let mut objects = Vec::new();
    for path in files_at(path)? {
        let text = files::read_text(&path).map_err(|error| Error::Read(path.clone(), error))?;
        let parsed = document::parse(&text);
        objects.extend(parsed.map_err(|it| Error::Mistake {
            path,
            line: it.line,
            message: it.message,
        })?);
    }
    Ok(objects)
}

/// What an API server would list for these objects.
pub fn as_lists(objects: &[Object]) -> Vec<(Feed, Event)> {
    let belongs = |feed, object: &Object| match object {
        Object::Namespace(_) => feed == Feed::Namespaces,
        Object::Service(_) => feed == Feed::Services,
        Object::Slice(_) => matches!(feed, Feed::Slices | Feed::ServerSlices),
        Object::ConfigMap(_) => {
            matches!(feed, Feed::Corefile | Feed::CustomRules | Feed::KubeDns | Feed::Switch)
        }
        Object::Pod(_) | Object::Policy(_) | Object::Other(_) => false,
    };
    let list =
        |feed| Event::Listed(objects.iter().filter(|it| belongs(feed, it)).cloned().collect());
    Feed::all().map(|feed| (feed, list(feed))).collect()
}

/// Sends the objects after each edit that leaves them readable. `seen` dates from the last load.
pub async fn follow(path: PathBuf, mut seen: Fingerprint, loaded: mpsc::Sender<Vec<Object>>) {
    loop {
        seen.next(|| fingerprint(&path)).await;
        let to_load = path.clone();
        let Ok(result) = tokio::task::spawn_blocking(move || load(&to_load)).await else { return };
        match result {
            _ if fingerprint(&path) != seen => {}
            Ok(objects) => {
                info!("reloaded {} objects from {}", objects.len(), path.display());
                if loaded.send(objects).await.is_err() {
                    return;
                }
            }
            Err(mistake) => error!("{mistake}; keeping the last good zone until that is fixed"),
        }
    }
}
