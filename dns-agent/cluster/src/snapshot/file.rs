//! Saves the snapshot's file, and restores a store from it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, Cursor},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use reflex_core::{
    model::{Key, Object, Store, StoreEvent, WatchKind},
    zone::WatchedEndpoints,
};
use serde::Serialize;

use super::{
    events::{Summary, replay},
    pairs::{DecodeError, checksum, write_pair},
};

const FILE: &str = "snapshot.jsonl";
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Snapshot {
    /// When the zone was last live, in seconds since 1970.
    pub live_at: u64,
    /// Which slices it holds.
    pub endpoints: WatchedEndpoints,
    #[serde(rename = "feeds")]
    pub objects: BTreeMap<WatchKind, Vec<Object>>,
}

#[derive(Serialize)]
pub struct Amendment {
    pub live_at: u64,
    /// What each key of a kind now holds, if anything.
    pub changes: Vec<(WatchKind, Option<Object>, Key)>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the snapshot {}: {}", .0.display(), .1)]
    Read(PathBuf, io::Error),
    #[error("set the snapshot aside as {}: {}", .0.display(), .1)]
    SetAside(PathBuf, DecodeError),
    #[error("the snapshot is more than a day old")]
    TooOld,
}

pub fn unix_time(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl Amendment {
    /// Returns by how much the file has grown.
    pub fn append(&self, folder: &Path) -> io::Result<u64> {
        let file = File::options().append(true).open(folder.join(FILE))?;
        let before = file.metadata()?.len();
        write_pair(self, &file)?;
        file.sync_data()?;
        Ok(file.metadata()?.len().saturating_sub(before))
    }
}

impl Snapshot {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        write_pair(self, &mut bytes).map(|()| bytes)
    }

    /// The objects stay in the order in which they were written, with each amended one last.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut objects = BTreeMap::<_, Vec<Object>>::new();
        let Summary { live_at, endpoints } = replay(Cursor::new(bytes), &mut |kind, event| {
            let list = objects.entry(kind).or_default();
            if let StoreEvent::Put(amended) | StoreEvent::Deleted(amended) = &event {
                list.retain(|object| object.key() != amended.key());
            }
            if let StoreEvent::Put(object) | StoreEvent::ListItem(object) = event {
                list.push(object);
            }
        })?;
        Ok(Self { live_at, endpoints, objects })
    }

    /// Returns the file's length. A crash at any point leaves either the old file or the new.
    pub fn save(&self, folder: &Path) -> io::Result<u64> {
        let unfinished = folder.join(format!("{FILE}.new"));
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&unfinished)?;
        write_pair(self, &file)?;
        file.sync_all()?;
        fs::rename(unfinished, folder.join(FILE))?;
        File::open(folder)?.sync_all()?;
        Ok(file.metadata()?.len())
    }
}

/// Fills an empty store from the snapshot, if there is one. The store's limits apply as it fills.
///
/// A file that cannot be understood is renamed, so that the next save does not destroy it.
pub fn restore(
    folder: &Path,
    now: SystemTime,
    mut store: Store,
) -> Result<Option<(Store, Summary)>, Error> {
    let path = folder.join(FILE);
    let unreadable = |error| Error::Read(path.clone(), error);
    let file = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened.map_err(unreadable)?,
    };
    match replay(BufReader::new(file), &mut |kind, event| drop(store.apply(kind, event))) {
        Ok(summary) if unix_time(now).abs_diff(summary.live_at) > MAX_AGE.as_secs() => {
            Err(Error::TooOld)
        }
        Ok(summary) => Ok(Some((store, summary))),
        Err(DecodeError::Read(error)) => Err(unreadable(error)),
        Err(cause) => {
            let sum = File::open(&path).and_then(checksum).map_err(unreadable)?;
            let aside = folder.join(format!("{FILE}.{sum:08x}.aside"));
            fs::rename(&path, &aside).map_err(unreadable)?;
            Err(Error::SetAside(aside, cause))
        }
    }
}
