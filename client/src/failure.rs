//! How a command ends.

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Yes = 0,
    No = 1,
    Usage = 2,
    CannotTell = 3,
    CannotExecute = 126,
    NoSuchCommand = 127,
}

pub struct Failure(pub Exit, pub anyhow::Error);

pub type Completion = Result<Exit, Failure>;

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(Exit::No, error.into())
    }
}

pub fn usage(error: anyhow::Error) -> Failure {
    Failure(Exit::Usage, error)
}
