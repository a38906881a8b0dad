//! Where memory lives and work runs.

use std::fmt;
use std::str::FromStr;

use super::Error;

/// Where a buffer lives and a stream runs. Written `cpu`, `cuda:1` or `xpu:1`.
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
    /// The Kunlun XPU with this ordinal.
    Xpu(usize),
}

impl Place {
    /// Its name without an ordinal.
    pub(crate) fn kind(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda(_) => "cuda",
            Self::Xpu(_) => "xpu",
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) | Self::Xpu(ordinal) => {
                f.pad(&format!("{}:{ordinal}", self.kind()))
            }
        }
    }
}

impl FromStr for Place {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.trim().to_ascii_lowercase();
        let place = match lower.split_once(':') {
            None if lower == "cpu" => Some(Self::Cpu),
            Some((device, ordinal)) => match (device.trim(), ordinal.trim().parse()) {
                ("cuda", Ok(ordinal)) => Some(Self::Cuda(ordinal)),
                ("xpu", Ok(ordinal)) => Some(Self::Xpu(ordinal)),
                _ => None,
            },
            _ => None,
        };
        place.ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a place; write cpu, cuda:N or xpu:N, as in cuda:0"
            ))
        })
    }
}
