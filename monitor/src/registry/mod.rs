//! A registry's files: which ones it covers, and what each one says.

pub mod hidden;
pub mod meta;
pub mod plan;
pub mod record;
pub mod tree;
