//! Writes and reads one header with its body.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};

use serde::{Deserialize, Serialize, de::DeserializeSeed};

/// Format 7 has the Node's mode, and each pod's resolver.
const VERSION: u32 = 8;
const MAX_HEADER: u64 = 4096;

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    /// CRC-32 of the body's line, without its ending.
    #[serde(default)]
    checksum: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error("a newer Reflex wrote it, in format {0}")]
    Newer(u32),
    #[error(transparent)]
    Read(#[from] io::Error),
}

impl From<serde_json::Error> for DecodeError {
    fn from(error: serde_json::Error) -> Self {
        if error.is_io() { Self::Read(error.into()) } else { Self::Damaged(error.to_string()) }
    }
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
pub fn write_pair(body: &impl Serialize, to: impl Write) -> io::Result<()> {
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

/// Reads the next header, and checks its body. Returns the body's length, with `from` at its start.
pub fn check_pair(from: &mut (impl BufRead + Seek)) -> Result<u64, DecodeError> {
    let mut header = Vec::new();
    from.by_ref().take(MAX_HEADER).read_until(b'\n', &mut header)?;
    let header: Header = serde_json::from_slice(&header)?;
    if header.version > VERSION {
        return Err(DecodeError::Newer(header.version));
    }
    let start = from.stream_position()?;
    let len = from.skip_until(b'\n')? as u64;
    from.seek(SeekFrom::Start(start))?;
    // Only the line's ending can hold these bytes, since JSON escapes them in a string.
    let mut sum = crc32fast::Hasher::new();
    let mut line = from.by_ref().take(len);
    while let part @ [_, ..] = line.fill_buf()? {
        part.split(|byte| b"\r\n".contains(byte)).for_each(|text| sum.update(text));
        let read = part.len();
        line.consume(read);
    }
    from.seek(SeekFrom::Start(start))?;
    if sum.finalize() != header.checksum {
        return Err(DecodeError::Damaged("its checksum does not match".to_owned()));
    }
    Ok(len)
}

/// Parses a body that `check_pair` has passed.
pub fn read_body<S: DeserializeSeed<'static>>(
    from: &mut impl Read,
    len: u64,
    seed: S,
) -> Result<S::Value, DecodeError> {
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(from.take(len)));
    let value = seed.deserialize(&mut json)?;
    json.end()?;
    Ok(value)
}

/// Of all that `from` holds.
pub fn checksum(mut from: impl Read) -> io::Result<u32> {
    let mut sum = Checksum(Default::default());
    io::copy(&mut from, &mut sum).map(|_| sum.0.finalize())
}
