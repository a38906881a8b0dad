//! What a seed stands for. The driver and the ranks each work it out.

use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;
use leancomm::{ErrorKind, Place};
use leancomm_tests::{WIDE_LAYOUTS, hosts_in};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    Kill,
    /// The second may strike while the survivors are shrinking.
    KillTwo,
    Exit,
    Panic,
    Mismatch,
    Abort,
    Stop,
    /// In the program's own code.
    Stuck,
    Partition,
    /// Of one TCP connection.
    Reset,
    /// The network drops all packets for a second.
    Outage,
    SlowLinks,
}

impl Fault {
    /// `None` if no call may fail.
    pub fn kind(self) -> Option<ErrorKind> {
        Some(match self {
            Self::Outage | Self::SlowLinks => return None,
            Self::Kill | Self::KillTwo | Self::Exit | Self::Panic | Self::Reset => {
                ErrorKind::PeerLost
            }
            Self::Mismatch => ErrorKind::Mismatch,
            Self::Abort => ErrorKind::Aborted,
            Self::Stop | Self::Stuck | Self::Partition => ErrorKind::Timeout,
        })
    }
}

/// Narrows the cases down.
#[derive(Clone, Debug, clap::Args)]
pub struct Choices {
    /// Only this fault
    #[arg(long)]
    pub fault: Option<Fault>,
    /// Only this layout: a letter for each rank's host, and " tcp" for TCP between all
    #[arg(long)]
    pub layout: Option<String>,
    /// Whether the buffers are on simulated GPUs
    #[arg(long)]
    pub gpu: Option<bool>,
    /// Puts the buffers on the XPUs of a stand-in SDK, whose shim is in LEANCOMM_XPU_SHIM
    #[arg(long, conflicts_with = "gpu")]
    pub xpu: bool,
}

impl Choices {
    /// Whether the buffers are on simulated devices, unless the seed is to decide.
    pub fn on_devices(&self) -> Option<bool> {
        self.gpu.or(self.xpu.then_some(true))
    }

    pub fn place(&self, is_on_devices: bool, rank: usize) -> Place {
        match (is_on_devices, self.xpu) {
            (false, _) => Place::Cpu,
            (true, false) => Place::Cuda(rank),
            (true, true) => Place::Xpu(rank),
        }
    }
}

#[derive(Debug)]
pub struct Case {
    pub seed: u64,
    pub fault: Fault,
    pub layout: String,
    pub is_on_gpus: bool,
    /// The variables that the seed chooses.
    pub settings: [(&'static str, &'static str); 2],
    /// Of a partition, those on the second host.
    pub victims: Vec<usize>,
}

impl Case {
    pub fn new(seed: u64, choices: &Choices) -> Self {
        let (rng, faults) = (&mut Rng::with_seed(seed), Fault::value_variants());
        let fault = choices.fault.unwrap_or(faults[seed as usize % faults.len()]);
        // Where there are two hosts, every connection crosses the partition.
        let layouts: &[&str] = match fault {
            Fault::Partition => &["aab", "aabb", "abab", "abbb", "ab"],
            Fault::Reset | Fault::Outage | Fault::SlowLinks => {
                &["ab", "aabb", "abcb", "aabbcc", "abc", "aaaa tcp"]
            }
            // Seldom, as they take many processes.
            _ if seed % 50 == 7 => &WIDE_LAYOUTS,
            _ => &["aaa", "aaaa", "aaaaaa", "aabb", "abcb", "abbcc", "abc", "aaaa tcp"],
        };
        let layout =
            choices.layout.clone().unwrap_or(layouts[rng.usize(..layouts.len())].to_owned());
        let (hosts, is_on_gpus) = (
            hosts_in(&layout),
            choices.on_devices().unwrap_or(rng.u8(..4) == 0 && layout.len() < 16),
        );
        let mut victims: Vec<_> = match fault {
            Fault::Partition => hosts.match_indices('b').map(|(rank, _)| rank).collect(),
            _ => rng.choose_multiple(0..hosts.len(), 1 + usize::from(fault == Fault::KillTwo)),
        };
        victims.sort_unstable();
        let settings = [
            ("LEANCOMM_STAGING_BYTES", ["4M", "4M", "64K", "0"][rng.usize(..4)]),
            ("LEANCOMM_CONNECTIONS", ["1", "1", "3"][rng.usize(..3)]),
        ];
        Self { seed, fault, layout, is_on_gpus, settings, victims }
    }

    pub fn size(&self) -> usize {
        hosts_in(&self.layout).len()
    }

    /// How long after the start the fault strikes this rank.
    pub fn delay(&self, rank: usize) -> Duration {
        let own = if self.fault == Fault::KillTwo { rank as u64 } else { 0 };
        let rng = &mut Rng::with_seed(!self.seed ^ own << 32);
        Duration::from_micros(rng.u64(..40_000) >> (2 * (self.seed / 12 % 3)))
    }

    /// Whether the fault is that of `rank`, as seen from `reporting_rank`.
    pub fn blames(&self, reporting_rank: usize, rank: usize) -> bool {
        self.victims.contains(&rank)
            != (self.fault == Fault::Partition && self.victims.contains(&reporting_rank))
    }

    /// Whether the survivors use `recover`, and not `shrink`.
    pub fn recovers(&self) -> bool {
        let has_majority =
            2 * self.survivors(0).len() > self.size() || self.fault == Fault::Partition;
        let is_a_loss = matches!(self.fault.kind(), Some(ErrorKind::PeerLost | ErrorKind::Timeout));
        is_a_loss && has_majority && Rng::with_seed(self.seed ^ 0x5eed).u8(..3) > 0
    }

    /// Those who go on together with `rank`.
    pub fn survivors(&self, rank: usize) -> Vec<usize> {
        let are_all_well = matches!(self.fault, Fault::Mismatch | Fault::Abort | Fault::Reset);
        (0..self.size()).filter(|&other| are_all_well || !self.blames(rank, other)).collect()
    }
}
