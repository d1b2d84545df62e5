//! What the commands show while something is wrong.
