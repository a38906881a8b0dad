//! Where memory lives and work runs.

use std::fmt;
use std::str::FromStr;

use super::Error;

/// Where a buffer lives and a stream runs. Written `cpu` or `cuda:1`.
///
/// ```
/// use leancomm::Place;
///
/// assert_eq!(" CUDA:1 ".parse::<Place>()?, Place::Cuda(1));
/// assert_eq!(Place::Cpu.to_string(), "cpu");
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// Host memory.
    Cpu,
    /// The GPU with this CUDA ordinal.
    Cuda(usize),
}

impl Place {
    /// Its name without an ordinal.
    pub(crate) fn kind(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda(_) => "cuda",
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

impl FromStr for Place {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.trim().to_ascii_lowercase();
        let place = match lower.split_once(':') {
            None if lower == "cpu" => Some(Self::Cpu),
            Some((device, ordinal)) if device.trim() == "cuda" => {
                ordinal.trim().parse().ok().map(Self::Cuda)
            }
            _ => None,
        };
        place.ok_or_else(|| {
            Error::invalid(format!("{text:?} is not a place; write cpu or cuda:N, as in cuda:0"))
        })
    }
}
