//! The number that comes back with each of the kernel's reports, as `data` does with an epoll event.
//! It says which of a worker's engines the report is for, and which of that engine's sessions or waiters.

use presenced_core::{Place, SessionKey};

use crate::sources::Key;

/// A worker numbers its engines, one for each user. It has only one, unless there are more users than workers.
pub type EngineId = u32;

/// From the top, a token has 20 bits of engine id, the waiter bit, the exit-wait bit, and 42 bits of
/// session key or of place.
const NUMBER_BITS: u32 = 42;
const EXIT_WAIT: Key = 1 << NUMBER_BITS;
const WAITER: Key = EXIT_WAIT << 1;
const ENGINE_SHIFT: u32 = NUMBER_BITS + 2;
pub const ENGINE_LIMIT: EngineId = 1 << (Key::BITS - ENGINE_SHIFT);

/// The two tokens of one session. The wait for an ended session's owner to exit has its own watch,
/// because it goes on after the session's watches have been dropped.
#[derive(Clone, Copy)]
pub struct Tokens {
    pub session: Key,
    pub exit_wait: Key,
}

impl Tokens {
    pub fn new(engine_id: EngineId, key: SessionKey) -> Self {
        let session = Key::from(engine_id) << ENGINE_SHIFT | key;
        Self { session, exit_wait: session | EXIT_WAIT }
    }
}

/// Returns the token of a process that waits for a claim.
pub fn of_waiter(engine_id: EngineId, place: Place) -> Key {
    Key::from(engine_id) << ENGINE_SHIFT | WAITER | (place % EXIT_WAIT)
}

#[derive(Debug, PartialEq)]
pub enum Watched {
    Session(SessionKey),
    Waiter(Place),
}

/// Returns the engine, and what the token stands for there.
pub fn split(token: Key) -> (EngineId, Watched) {
    let number = token % EXIT_WAIT;
    let watched =
        if token & WAITER == 0 { Watched::Session(number) } else { Watched::Waiter(number) };
    ((token >> ENGINE_SHIFT) as EngineId, watched)
}

#[test]
fn each_token_leads_back_to_what_it_stands_for() {
    for (engine_id, number) in [(0, 1), (ENGINE_LIMIT - 1, EXIT_WAIT - 1)] {
        let tokens = Tokens::new(engine_id, number);
        assert_ne!(tokens.session, tokens.exit_wait);
        assert_eq!(split(tokens.session), (engine_id, Watched::Session(number)));
        assert_eq!(split(tokens.exit_wait), (engine_id, Watched::Session(number)));
        assert_eq!(split(of_waiter(engine_id, number)), (engine_id, Watched::Waiter(number)));
    }
}
