//! The one error type: a kind to branch on, and a message for whoever reads the log.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

/// A result whose error is ours unless told otherwise.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as code needs to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Kind {
    /// The request or the stored data makes no sense.
    Invalid,
    /// No such pool, image, object or device.
    NotFound,
    /// The name is taken.
    Exists,
    /// Somebody else is using it.
    Busy,
    /// The user lacks the right.
    Denied,
    /// Writing is not allowed, now or ever.
    ReadOnly,
    /// Past the end, or the store is full.
    NoSpace,
    /// Valid, but not something we can do safely.
    Unsupported,
    /// A deadline passed. A write that timed out may still be applied.
    TimedOut,
    /// The image is no longer ours. This is permanent.
    Fenced,
    /// A process of ours has ended without reporting why.
    #[doc(hidden)]
    Died,
    /// Anything else.
    Io,
}

/// An error. It is cheap to clone, since one failure may answer many requests.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    kind: Kind,
    message: Arc<str>,
    #[serde(skip)]
    errno: Option<Errno>,
}

impl Error {
    /// An error that says `message`.
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: message.to_string().into(), errno: None }
    }

    /// Appends advice for the user, unless a layer below has added the same.
    pub(crate) fn advise(self, step: impl Display) -> Self {
        let step = format!("; {step}");
        if self.message.ends_with(&step) { self } else { self.reworded(format_args!("{self}{step}")) }
    }

    /// Puts what was being done in front of the cause.
    pub(crate) fn within(self, doing: impl Display) -> Self {
        self.reworded(format_args!("{doing}: {self}"))
    }

    fn reworded(&self, message: impl Display) -> Self {
        Self { message: message.to_string().into(), ..self.clone() }
    }

    /// Whether the system or the cluster has returned EIO, which is permanent, unlike other errors of kind `Io`.
    pub(crate) fn is_eio(&self) -> bool {
        self.errno == Some(Errno::EIO)
    }

    /// The number that it came from, or else the nearest to its kind.
    pub(crate) fn errno(&self) -> Errno {
        self.errno.unwrap_or(match self.kind {
            Kind::Invalid => Errno::EINVAL,
            Kind::NotFound => Errno::ENOENT,
            Kind::Exists => Errno::EEXIST,
            Kind::Busy => Errno::EBUSY,
            Kind::Denied => Errno::EPERM,
            Kind::ReadOnly => Errno::EROFS,
            Kind::NoSpace => Errno::ENOSPC,
            Kind::Unsupported => Errno::EOPNOTSUPP,
            Kind::TimedOut => Errno::ETIMEDOUT,
            Kind::Fenced | Kind::Died | Kind::Io => Errno::EIO,
        })
    }

    /// What went wrong.
    pub fn kind(&self) -> Kind {
        self.kind
    }
}

/// Returns early with an [`Error`] of the given [`Kind`] and a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::support::error::Error::new($crate::support::error::Kind::$kind, format_args!($($message)+)))
    };
}
pub(crate) use bail;

#[doc(hidden)]
impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        let kind = match errno {
            Errno::EINVAL | Errno::ERANGE => Kind::Invalid,
            Errno::ENOENT => Kind::NotFound,
            Errno::EEXIST => Kind::Exists,
            Errno::EBUSY | Errno::EADDRINUSE => Kind::Busy,
            Errno::EPERM | Errno::EACCES => Kind::Denied,
            Errno::EROFS => Kind::ReadOnly,
            Errno::ENOSPC | Errno::EDQUOT | Errno::EFBIG => Kind::NoSpace,
            Errno::EOPNOTSUPP => Kind::Unsupported,
            Errno::ETIMEDOUT => Kind::TimedOut,
            _ => Kind::Io,
        };
        Self { errno: Some(errno), ..Self::new(kind, errno.desc()) }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(code) => Errno::from_raw(code).into(),
            None => Self::new(Kind::Io, error),
        }
    }
}

#[doc(hidden)]
impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(Kind::Invalid, error)
    }
}

#[doc(hidden)]
impl From<bytes::TryGetError> for Error {
    fn from(_: bytes::TryGetError) -> Self {
        Self::new(Kind::Invalid, "the data ends too early")
    }
}

/// Adapters for results on their way up.
pub trait Context<T> {
    /// Puts what was being done in front of the cause, and keeps the kind.
    fn context<M: Display>(self, doing: impl FnOnce() -> M) -> Result<T>;

    /// Turns an error of this kind into `None`.
    fn unless(self, kind: Kind) -> Result<Option<T>>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<M: Display>(self, doing: impl FnOnce() -> M) -> Result<T> {
        self.map_err(|cause| cause.into().within(doing()))
    }

    fn unless(self, kind: Kind) -> Result<Option<T>> {
        match self.map_err(Into::into) {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind == kind => Ok(None),
            Err(error) => Err(error),
        }
    }
}
