//! Finds the files that a registry covers, and reads what each one says.
//!
//! `plan` expands the globs, and `tree` follows the directories that they lead through. `record`
//! reads a file, and `content` parses it. Nothing here decides who is alive, or removes a file.
//!
//! A *registry* is one configured set of globs. They match sockets, and *records*: the pidfiles and
//! the like in which programs announce themselves.

pub mod content;
pub mod hidden;
pub mod inventory;
pub mod plan;
pub mod provenance;
pub mod record;
pub mod start_time;
pub mod tree;
