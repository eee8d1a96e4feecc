//! Tests of one session at a time: what it announces, asks for and removes as its world changes.
//!
//! `scene.rs` explains how to read them, and `world.rs` has the pretend host that they run on.

mod closing;
mod first_sight;
mod handover;
mod in_use;
mod inherited;
mod locks;
mod owners;
mod reaps;
mod removal;
mod restarts;
mod scene;
mod shapes;
mod succession;
mod verdicts;
mod world;

use alloc::{borrow::ToOwned, boxed::Box, format, string::String, vec, vec::Vec};

use self::{scene::*, world::*};
use super::{SessionAction, SessionInput};
use crate::{test_support::*, *};
