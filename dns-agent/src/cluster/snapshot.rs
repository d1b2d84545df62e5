//! The last known objects, on disk, for an agent that restarts while the API server is down.
//!
//! The file is two lines of JSON: a header with the format's version and a checksum, and the body.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{objects::Object, store::Feed, zone::Endpoints};

const FILE: &str = "snapshot.jsonl";
const VERSION: u32 = 2;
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
    pub endpoints: Endpoints,
    pub feeds: BTreeMap<Feed, Vec<Object>>,
}

#[derive(Debug, thiserror::Error)]
pub enum Flaw {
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
    SetAside(PathBuf, Flaw),
    #[error("the snapshot is more than a day old")]
    TooOld,
}

pub fn unix_time(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl Snapshot {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let body = serde_json::to_vec(self)?;
        let header =
            serde_json::to_vec(&Header { version: VERSION, checksum: crc32fast::hash(&body) })?;
        Ok([&header[..], b"\n", &body, b"\n"].concat())
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Flaw> {
        let damaged = |error: serde_json::Error| Flaw::Damaged(error.to_string());
        let (header, body) =
            bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').unwrap_or(bytes.len()));
        let (header, body): (Header, _) =
            (serde_json::from_slice(header).map_err(damaged)?, body.trim_ascii());
        if header.version > VERSION {
            return Err(Flaw::Newer(header.version));
        }
        if crc32fast::hash(body) != header.checksum {
            return Err(Flaw::Damaged("its checksum does not match".to_owned()));
        }
        serde_json::from_slice(body).map_err(damaged)
    }

    /// A crash at any point leaves either the old file or the new.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        let unfinished = folder.join(format!("{FILE}.new"));
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&unfinished)?;
        file.write_all(&self.encode()?)?;
        file.sync_all()?;
        fs::rename(unfinished, folder.join(FILE))?;
        File::open(folder)?.sync_all()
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
            Err(flaw) => {
                let aside = folder.join(format!("{FILE}.{:08x}.aside", crc32fast::hash(&bytes)));
                fs::rename(&path, &aside).map_err(unreadable)?;
                Err(Error::SetAside(aside, flaw))
            }
        }
    }
}
