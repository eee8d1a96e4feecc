//! Says which claim a request is about: that on a name, or that on a path.

use std::path::Path;

use presenced_api::id_of_path;
use realpath_ext::{RealpathFlags, realpath};

use crate::Error;

/// A name or a path that can be claimed.
#[derive(Clone, Debug)]
pub struct ClaimTarget {
    /// The claim's id. For a path, that is `path:` and the path.
    pub id: String,
    /// The absolute path, with its links resolved.
    pub path: Option<String>,
}

impl ClaimTarget {
    pub fn name(name: impl Into<String>) -> Self {
        Self { id: name.into(), path: None }
    }

    /// Names a file or a directory, which need not exist. Its claim also excludes those on the paths
    /// above and below it.
    ///
    /// The monitor compares paths only as text, and may be in another mount namespace. So the links are
    /// resolved here.
    pub fn path(given: impl AsRef<Path>) -> Result<Self, Error> {
        let given = given.as_ref();
        let bad_path = |cause: String| Error::BadPath(given.to_owned(), cause);
        let resolved = std::path::absolute(given)
            .and_then(|absolute| realpath(absolute, RealpathFlags::ALLOW_MISSING))
            .map_err(|error| bad_path(format!("cannot resolve it: {error}")))?;
        let Some(path) = resolved.to_str() else {
            return Err(bad_path(format!("{} is not UTF-8", resolved.display())));
        };
        let id = id_of_path(path).map_err(|cause| bad_path(cause.to_owned()))?;
        Ok(Self { id, path: Some(path.to_owned()) })
    }
}
