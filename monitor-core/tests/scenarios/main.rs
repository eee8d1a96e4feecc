//! One session at a time, step by step: what the machine says and asks, and when it looks again.

mod closing;
mod epilogues;
mod heirs;
mod holds;
mod locks;
mod owners;
mod reaps;
mod removal;
mod restarts;
mod scene;
mod shapes;
mod succession;
mod verdicts;
mod vigils;
