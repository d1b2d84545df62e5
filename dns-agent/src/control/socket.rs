//! Both ends of the socket in the state folder.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufRead, BufReader, ErrorKind, Write},
    os::{
        fd::AsRawFd,
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

use serde::de::DeserializeOwned;

use super::messages::Request;

pub const FILE: &str = "control.sock";
/// `explain` may wait for a silent server at each step.
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no agent is running with the state folder {}. Run this in the agent's pod, or name its \
         folder with --state-dir",
        .0.display()
    )]
    NoAgent(PathBuf),
    #[error("only root may talk to the agent in {}. Run this as root", .0.display())]
    Denied(PathBuf),
    #[error("the agent does not respond. Check that it is not frozen, and read its log")]
    Silent,
    #[error("the agent has stopped. Run this again once it is back")]
    Gone,
    #[error("cannot talk to the agent: {0}. Check --state-dir, and read its log")]
    Io(io::Error),
    #[error("cannot understand the agent: {0}. Use the dns-agent of its own version")]
    Garbled(#[from] serde_json::Error),
    #[error("{0}")]
    Refused(String),
}

impl Error {
    fn of(error: io::Error, folder: &Path) -> Self {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Self::NoAgent(folder.to_owned()),
            ErrorKind::PermissionDenied => Self::Denied(folder.to_owned()),
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Self::Silent,
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::Gone,
            _ => Self::Io(error),
        }
    }
}

/// Calls `open` with a short path to the socket. A socket's address holds about a hundred bytes, and
/// the folder's own path may be longer.
fn with_short_path<T>(folder: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder)?;
    open(Path::new(&format!("/proc/self/fd/{}/{FILE}", folder.as_raw_fd())))
}

/// Only for the holder of the folder's lock, since it replaces any socket that is there.
pub fn listen(folder: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(folder.join(FILE));
    let listener = with_short_path(folder, |path| UnixListener::bind(path))?;
    fs::set_permissions(folder.join(FILE), Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true).map(|()| listener)
}

/// The items of the response, as they come.
pub fn request_stream<T: DeserializeOwned>(
    folder: &Path,
    request: &Request,
) -> Result<impl Iterator<Item = Result<T, Error>> + use<T>, Error> {
    let line = serde_json::to_string(request)? + "\n";
    let open = || {
        let mut stream = with_short_path(folder, |path| UnixStream::connect(path))?;
        stream.set_read_timeout(Some(TIMEOUT).filter(|_| !matches!(request, Request::Trace(_))))?;
        stream.write_all(line.as_bytes()).map(|()| stream)
    };
    let stream = open().map_err(|error| Error::of(error, folder))?;
    let folder = folder.to_owned();
    Ok(BufReader::new(stream).lines().map(move |line| {
        let line = line.map_err(|error| Error::of(error, &folder))?;
        serde_json::from_str::<Result<T, String>>(&line)?.map_err(Error::Refused)
    }))
}

/// For a request whose response is one item.
pub fn request<T: DeserializeOwned>(folder: &Path, request: &Request) -> Result<T, Error> {
    request_stream(folder, request)?.next().ok_or(Error::Gone)?
}
