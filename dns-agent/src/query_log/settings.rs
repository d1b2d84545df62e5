//! Where the query log goes.

use std::{fmt, net::SocketAddr, path::PathBuf, str::FromStr};

#[derive(Clone, Debug)]
pub struct QueryLogSettings {
    pub target: LogTarget,
    /// A file is rotated before it grows past this many bytes.
    pub max_file_bytes: u64,
    pub rotated_files: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum LogTarget {
    Stdout,
    File(PathBuf),
    DnstapUnix(PathBuf),
    DnstapTcp(SocketAddr),
}

impl FromStr for LogTarget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "write -, a file, dnstap+unix://PATH or dnstap+tcp://IP:PORT";
        match text.trim().split_once("://") {
            Some(("dnstap+unix", path)) => std::os::unix::net::SocketAddr::from_pathname(path)
                .ok()
                .filter(|_| !path.is_empty())
                .map(|_| Self::DnstapUnix(path.into()))
                .ok_or(
                    "write a socket's path of under 108 bytes, as in dnstap+unix:///run/tap.sock",
                ),
            // A name would have to be looked up, through the DNS that is being logged.
            Some(("dnstap+tcp", address)) => (address.parse().map(Self::DnstapTcp))
                .map_err(|_| "write an IP address and a port, as in dnstap+tcp://10.0.0.9:6000"),
            Some(_) => Err(FORMS),
            None => match text.trim() {
                "-" => Ok(Self::Stdout),
                path if path.is_empty() || path.starts_with("dnstap+") => Err(FORMS),
                path => Ok(Self::File(path.into())),
            },
        }
    }
}

impl fmt::Display for LogTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stdout => formatter.write_str("standard output"),
            Self::File(path) => path.display().fmt(formatter),
            Self::DnstapUnix(path) => write!(formatter, "dnstap+unix://{}", path.display()),
            Self::DnstapTcp(address) => write!(formatter, "dnstap+tcp://{address}"),
        }
    }
}
