//! A file that is rotated by its size, or a pipe.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

pub struct LogFile {
    path: PathBuf,
    max_bytes: u64,
    rotated_files: u32,
    /// A pipe stays open, or its reader would see the end. A regular file is opened anew for each
    /// batch, so that another program may move, empty or delete it.
    open: Option<File>,
}

impl LogFile {
    /// Fails only if the path can never work. A full disk must not keep the agent from starting.
    pub fn create(path: &Path, max_bytes: u64, rotated_files: u32) -> io::Result<Self> {
        let mut file = Self { path: path.to_owned(), max_bytes, rotated_files, open: None };
        if !fs::metadata(path).is_ok_and(|it| it.file_type().is_fifo()) {
            match file.open() {
                Err(error) if error.kind() != ErrorKind::StorageFull => return Err(error),
                _ => file.open = None,
            }
        }
        // Rotation must move the file, and not a link to it. A link to a pipe has no other name.
        Ok(Self { path: fs::canonicalize(path).unwrap_or(file.path), ..file })
    }

    /// Fails at once for a pipe that has no reader.
    fn open(&mut self) -> io::Result<&mut File> {
        let file = match self.open.take() {
            Some(file) => file,
            None => {
                // The log says what each pod looks up, so it is not for every user to read.
                let mut options = File::options();
                options.append(true).create(true).mode(0o640).custom_flags(libc::O_NONBLOCK);
                let file = options.open(&self.path)?;
                fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND)).map(|_| file)?
            }
        };
        Ok(self.open.insert(file))
    }

    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        let metadata = self.open()?.metadata()?;
        if !metadata.is_file() {
            let written = self.open()?.write_all(lines);
            return written.inspect_err(|_| self.open = None);
        }
        let written = self.append_to_file(metadata.len(), lines);
        self.open = None;
        written
    }

    fn append_to_file(&mut self, mut len: u64, lines: &[u8]) -> io::Result<()> {
        if len > 0 && len + lines.len() as u64 > self.max_bytes {
            self.rotate()?;
            (self.open, len) = (None, 0);
        }
        let file = self.open()?;
        // A full disk must not leave half a line for the next to be joined to.
        file.write_all(lines).inspect_err(|_| _ = file.set_len(len))
    }

    fn rotate(&self) -> io::Result<()> {
        let numbered = |number| match number {
            0 => self.path.clone(),
            _ => self.path.with_added_extension(format!("{number}")),
        };
        // Files move only up to the first gap, so a rotation that keeps failing overwrites no more.
        let gap = (1..self.rotated_files).find(|&number| !numbered(number).exists());
        for number in (0..gap.unwrap_or(self.rotated_files)).rev() {
            match fs::rename(numbered(number), numbered(number + 1)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}
