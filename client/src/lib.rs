//! A typed client for the socket API of `presenced` and `presenced-fleet`. It needs a tokio runtime.
//!
//! [`Client`] has one method for each route. Two more do what takes several requests:
//! [`Client::claim`] holds a claim, and [`Client::follow`] follows the events. Both go on across
//! restarts of the monitor.
//!
//! ```no_run
//! use presenced_client::{ClaimOptions, ClaimTarget, Client, Error, Wait};
//!
//! # async fn build(_slot: Option<u16>) {}
//! # async fn example() -> Result<(), Error> {
//! let client = Client::new();
//! for session in client.list(None, None).await?.value.sessions {
//!     println!("{}/{}", session.view.registry, session.view.id);
//! }
//!
//! let options = ClaimOptions { slots: Some(2), wait: Wait::Forever, ..ClaimOptions::default() };
//! let claim = client.claim(ClaimTarget::name("build"), options).await?;
//! tokio::select! {
//!     () = build(claim.slot()) => {}
//!     () = claim.lost() => eprintln!("someone has released the claim"),
//! }
//! claim.release().await
//! # }
//! ```
//!
//! The crate's `examples` folder has whole programs. The types of requests and replies are in [`api`].

#![forbid(unsafe_code)]

mod claim;
mod claim_target;
mod client;
mod error;
mod events;
mod follow;
pub mod paths;
mod route;
mod routes;
mod transport;
mod waits;

pub use presenced_api as api;

pub use self::{
    claim::{Claim, ClaimOptions, Wait},
    claim_target::ClaimTarget,
    client::{Client, Reply, Server},
    error::{Error, Refusal, Unreachable},
    events::EventStream,
    follow::{Cursor, Follower},
    routes::SessionKey,
    waits::RETRY_INTERVAL,
};
