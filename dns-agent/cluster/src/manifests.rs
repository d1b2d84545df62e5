//! Manifests on disk, in place of an API server.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use reflex_core::model::{Object, StoreEvent, WatchKind};
use tokio::{sync::mpsc, task::spawn_blocking};
use tracing::{error, info, warn};

use crate::{
    files::{Fingerprint, TextFile},
    manifest_file,
    update::Update,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {}. Point --manifests at a YAML or JSON file, or a folder of them", .0.display(), .1)]
    Read(PathBuf, io::Error),
    #[error("{}:{line}: {}", path.display(), message.replace(char::is_control, " "))]
    Mistake { path: PathBuf, line: u64, message: String },
}

/// The file itself, or the manifests in and below a folder. Hidden files are skipped, since editors
/// and volume mounts leave those.
fn files_at(path: &Path) -> Result<Vec<PathBuf>, Error> {
    const MAX_DEPTH: usize = 8;
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut found = Vec::new();
    let mut folders = vec![(path.to_owned(), 0)];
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

pub(crate) fn fingerprint(path: &Path) -> Fingerprint {
    Fingerprint::of(files_at(path).unwrap_or_else(|_| vec![path.to_owned()]))
}

/// The objects in each file.
#[derive(Clone, Default)]
pub struct Contents(BTreeMap<PathBuf, Vec<Object>>);

impl Contents {
    /// A file that is blank keeps the objects that it had, because a shell empties the file in
    /// `kubectl get -o yaml > FILE` long before kubectl writes to it.
    pub fn reload(&self, path: &Path) -> Result<Self, Error> {
        let mut contents = BTreeMap::new();
        for path in files_at(path)? {
            let unreadable = |error| Error::Read(path.clone(), error);
            let mut file = TextFile::open(&path).map_err(unreadable)?;
            let last = self.0.get(&path).map_or(&[][..], Vec::as_slice);
            let objects = if !last.is_empty() && file.is_blank().map_err(unreadable)? {
                warn!(
                    "{} is empty, so the objects that it last held are kept. To remove them, \
                     write `[]` or a comment in it",
                    path.display()
                );
                last.to_vec()
            } else {
                manifest_file::read(&mut file, last).map_err(|error| match error {
                    manifest_file::Error::Read(error) => unreadable(error),
                    manifest_file::Error::Mistake { line, message } => {
                        Error::Mistake { path: path.clone(), line, message }
                    }
                })?
            };
            contents.insert(path, objects);
        }
        Ok(Self(contents))
    }

    pub fn objects(&self) -> Vec<Object> {
        self.0.values().flatten().cloned().collect()
    }
}

pub fn load(path: &Path) -> Result<Vec<Object>, Error> {
    Ok(Contents::default().reload(path)?.objects())
}

/// What an API server would list for these objects.
pub fn as_lists(objects: &[Object]) -> Vec<(WatchKind, StoreEvent)> {
    let belongs = |kind, object: &Object| match object {
        Object::Namespace(_) => kind == WatchKind::Namespaces,
        Object::Service(_) => kind == WatchKind::Services,
        Object::Slice(_) => matches!(kind, WatchKind::Slices | WatchKind::ServerSlices),
        Object::ConfigMap(_) => {
            matches!(
                kind,
                WatchKind::Corefile
                    | WatchKind::CorefileImports
                    | WatchKind::KubeDns
                    | WatchKind::ModeOverride
            )
        }
        Object::Pod(_)
        | Object::Policy(_)
        | Object::Node(_)
        | Object::Foreign(_)
        | Object::DomainSet(_)
        | Object::Irrelevant(_)
        | Object::Other(_)
        | Object::StandIn(_) => false,
    };
    let list = |kind| {
        StoreEvent::Listed(objects.iter().filter(|object| belongs(kind, object)).cloned().collect())
    };
    WatchKind::all().map(|kind| (kind, list(kind))).collect()
}

/// Sends the `contents` that were loaded when the files were as `seen`, and then the objects after
/// each edit that leaves the files readable.
pub(crate) async fn follow(
    path: PathBuf,
    mut seen: Fingerprint,
    mut contents: Contents,
    updates: mpsc::Sender<Update>,
) {
    let _ = updates.send(Update::Manifests(contents.objects())).await;
    loop {
        seen.wait_for_change(|| fingerprint(&path)).await;
        let (last, to_load) = (contents.clone(), path.clone());
        let Ok(result) = spawn_blocking(move || last.reload(&to_load)).await else { return };
        match result {
            _ if fingerprint(&path) != seen => {}
            Ok(reloaded) => {
                contents = reloaded;
                let objects = contents.objects();
                info!("reloaded {} objects from {}", objects.len(), path.display());
                let _ = updates.send(Update::Manifests(objects)).await;
            }
            Err(mistake) => error!("{mistake}; keeping the last good zone until that is fixed"),
        }
    }
}
