//! Keeps a second agent off the node.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot write in {}: {}. Name a writable folder with --state-dir", .0.display(), .1)]
    Unwritable(PathBuf, io::Error),
    #[error("another agent ({}) holds {}. Stop that one first: a node has one agent", .1, .0.display())]
    Held(PathBuf, String),
}

/// The lock lasts as long as the file is open, so it cannot outlive the process.
pub fn acquire(folder: &Path) -> Result<File, Error> {
    let path = folder.join("lock");
    let unwritable = |error| Error::Unwritable(folder.to_owned(), error);
    fs::create_dir_all(folder).map_err(unwritable)?;
    let mut file = File::options().append(true).create(true).open(&path).map_err(unwritable)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(error)) => return Err(unwritable(error)),
        Err(TryLockError::WouldBlock) => {
            let holder =
                fs::read_to_string(&path).unwrap_or_default().trim().escape_debug().to_string();
            return Err(Error::Held(path, holder));
        }
    }
    // A full disk must not keep DNS from starting, and this line is only for the message above.
    let _ = file.set_len(0).and_then(|()| writeln!(file, "process {}", std::process::id()));
    Ok(file)
}
