//! The last known objects, on disk, for an agent that restarts while the API server is down.
//!
//! The file is pairs of lines of JSON: a header with the format's version and a checksum, and a
//! body. The first body holds every object, and each later one an amendment.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io::{self, BufWriter, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use reflex_core::{
    model::{Key, Object, WatchKind},
    zone::WatchedEndpoints,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const FILE: &str = "snapshot.jsonl";
const VERSION: u32 = 3;
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    /// CRC-32 of the body's line, without its ending.
    #[serde(default)]
    checksum: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// When the zone was last live, in seconds since 1970.
    pub live_at: u64,
    /// Which slices it holds.
    pub endpoints: WatchedEndpoints,
    #[serde(rename = "feeds")]
    pub objects: BTreeMap<WatchKind, Vec<Object>>,
}

#[derive(Serialize, Deserialize)]
pub struct Amendment {
    pub live_at: u64,
    /// What each key of a kind now holds, if anything.
    pub changes: Vec<(WatchKind, Option<Object>, Key)>,
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error("a newer Reflex wrote it, in format {0}")]
    Newer(u32),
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

struct Checksum(crc32fast::Hasher);

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// It serialises the body twice, so that a large one is never in memory.
fn write_pair(body: &impl Serialize, to: impl Write) -> io::Result<()> {
    let mut sum = BufWriter::new(Checksum(Default::default()));
    let mut to = BufWriter::new(to);
    serde_json::to_writer(&mut sum, body)?;
    let checksum = sum.into_inner().map_err(io::Error::from)?.0.finalize();
    serde_json::to_writer(&mut to, &Header { version: VERSION, checksum })?;
    to.write_all(b"\n")?;
    serde_json::to_writer(&mut to, body)?;
    to.write_all(b"\n")?;
    to.flush()
}

fn read_pair<'a, T: DeserializeOwned>(
    lines: &mut impl Iterator<Item = &'a [u8]>,
) -> Result<T, DecodeError> {
    let damaged = |error: serde_json::Error| DecodeError::Damaged(error.to_string());
    let [header, body] = [(); 2].map(|()| lines.next().unwrap_or_default().trim_ascii());
    let header: Header = serde_json::from_slice(header).map_err(damaged)?;
    if header.version > VERSION {
        return Err(DecodeError::Newer(header.version));
    }
    if crc32fast::hash(body) != header.checksum {
        return Err(DecodeError::Damaged("its checksum does not match".to_owned()));
    }
    serde_json::from_slice(body).map_err(damaged)
}

impl Amendment {
    /// Returns by how much the file has grown.
    pub fn append(&self, folder: &Path) -> io::Result<u64> {
        let mut pair = Vec::new();
        write_pair(self, &mut pair)?;
        let mut file = File::options().append(true).open(folder.join(FILE))?;
        file.write_all(&pair)?;
        file.sync_data().map(|()| pair.len() as u64)
    }
}

impl Snapshot {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        write_pair(self, &mut bytes).map(|()| bytes)
    }

    /// A crash may cut an amendment short. That one counts as never written, as do any later ones.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut lines = bytes.split(|&byte| byte == b'\n');
        let mut snapshot = read_pair::<Self>(&mut lines)?;
        let mut latest = HashMap::new();
        while let Ok(Amendment { live_at, changes }) = read_pair(&mut lines) {
            snapshot.live_at = live_at;
            for (kind, object, key) in changes {
                latest.entry(kind).or_insert_with(BTreeMap::new).insert(key, object);
            }
        }
        for (kind, changes) in latest {
            let objects = snapshot.objects.entry(kind).or_default();
            objects.retain(|object| !changes.contains_key(object.key()));
            objects.extend(changes.into_values().flatten());
        }
        Ok(snapshot)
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

    /// A file that cannot be understood is renamed, so that the next save does not destroy it.
    pub fn load(folder: &Path, now: SystemTime) -> Result<Option<Self>, Error> {
        let path = folder.join(FILE);
        let unreadable = |error| Error::Read(path.clone(), error);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(unreadable)?,
        };
        match Self::decode(&bytes) {
            Ok(snapshot) if unix_time(now).abs_diff(snapshot.live_at) > MAX_AGE.as_secs() => {
                Err(Error::TooOld)
            }
            Ok(snapshot) => Ok(Some(snapshot)),
            Err(cause) => {
                let aside = folder.join(format!("{FILE}.{:08x}.aside", crc32fast::hash(&bytes)));
                fs::rename(&path, &aside).map_err(unreadable)?;
                Err(Error::SetAside(aside, cause))
            }
        }
    }
}
