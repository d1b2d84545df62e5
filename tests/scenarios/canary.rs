//! The mode of one node, from its label and after a restart.
