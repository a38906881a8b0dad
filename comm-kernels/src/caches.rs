//! Chunk sizes, derived from the sizes of the processor's caches.

use std::sync::LazyLock;

use super::LINE;
use super::memory::{shortest_single_copy, smallest_piece};

/// The cache sizes, as Linux reports them for the first processor.
#[derive(Clone, Copy)]
pub struct Caches {
    /// The size of the largest cache that is private to a core.
    pub own_bytes: usize,
    /// The smallest size that is worth a separate copy between cores.
    pub smallest_piece: usize,
    last_bytes: usize,
    /// The number of hardware threads that share the last-level cache.
    sharers: usize,
}

impl Caches {
    /// The defaults, for when Linux does not report the caches.
    const USUAL: Self =
        Self { own_bytes: 512 << 10, smallest_piece: 0, last_bytes: 32 << 20, sharers: 16 };

    pub fn here() -> Self {
        static HERE: LazyLock<Caches> = LazyLock::new(|| {
            Caches::described(|index, name| {
                std::fs::read_to_string(format!(
                    "/sys/devices/system/cpu/cpu0/cache/index{index}/{name}"
                ))
                .ok()
            })
        });
        *HERE
    }

    fn described(read: impl Fn(usize, &str) -> Option<String>) -> Self {
        let level = |level: &str| {
            let index = (0..8)
                .find(|&index| read(index, "level").is_some_and(|found| found.trim() == level))?;
            let kibibytes: usize = read(index, "size")?.trim().strip_suffix('K')?.parse().ok()?;
            let sharers: u32 = read(index, "shared_cpu_map")?
                .chars()
                .filter_map(|digit| digit.to_digit(16))
                .map(u32::count_ones)
                .sum();
            Some((kibibytes.clamp(64, 1 << 20) << 10, sharers.max(1) as usize))
        };
        let (last_bytes, sharers) =
            level("3").unwrap_or((Self::USUAL.last_bytes, Self::USUAL.sharers));
        Self {
            own_bytes: level("2").map_or(Self::USUAL.own_bytes, |(bytes, _)| bytes),
            smallest_piece: smallest_piece(),
            last_bytes,
            sharers,
        }
    }
}

/// How the ranks of one node cut their messages into chunks.
#[derive(Clone, Copy)]
pub struct Chunks {
    /// Several chunks of this size, together with the user's bytes, fit in a core's private cache.
    pub largest: usize,
    smallest: usize,
    /// A ring of this size has left its reader's private cache before it is written again.
    pub ring_bytes: usize,
    /// A message of this size or more does not stay in the last-level cache anyway.
    pub huge_bytes: usize,
    /// A message of this size or more is best read straight from its sender's buffer.
    pub single_copy_bytes: usize,
}

impl Chunks {
    /// The `ranks` must agree on `own_bytes` and `smallest_piece`.
    pub fn new(
        Caches { own_bytes, smallest_piece, last_bytes, sharers }: Caches,
        ranks: usize,
    ) -> Self {
        let own_bytes = 1 << own_bytes.clamp(256 << 10, 1 << 20).ilog2();
        Self {
            largest: own_bytes / 16,
            smallest: smallest_piece,
            single_copy_bytes: shortest_single_copy(),
            ring_bytes: 2 * own_bytes,
            huge_bytes: last_bytes / 4 * 5 / ranks.min(sharers).max(2),
        }
    }

    /// The best piece size for pipelining `bytes` bytes from one core to another. A smaller piece
    /// costs more in signalling and in starting its copy than it gains in overlap.
    #[inline]
    pub fn piece_for(&self, bytes: usize) -> usize {
        (bytes / 8).next_multiple_of(LINE).max(self.smallest).min(self.largest)
    }
}

#[test]
fn chunks_follow_the_caches_within_bounds() {
    let chunks = |files: &[[&str; 3]], ranks| {
        let read = |index: usize, name: &str| {
            Some(
                files.get(index)?[["level", "size", "shared_cpu_map"]
                    .iter()
                    .position(|&known| known == name)?]
                .to_owned()
                    + "\n",
            )
        };
        let Chunks { largest, ring_bytes, huge_bytes, .. } =
            Chunks::new(Caches::described(read), ranks);
        [largest, ring_bytes, huge_bytes].map(|bytes| bytes >> 10)
    };
    let epyc = [
        ["1", "32K", "1"],
        ["1", "32K", "1"],
        ["2", "512K", "1"],
        ["3", "32768K", "000000ff,000000ff"],
    ];
    assert_eq!([chunks(&epyc, 2), chunks(&epyc, 128)], [[32, 1024, 20_480], [32, 1024, 2560]]);
    assert_eq!(chunks(&[["2", "1280K", "3"], ["3", "49152K", "ffff"]], 4), [64, 2048, 15_360]);
    assert_eq!(chunks(&[["2", "junk", ""]], 2), chunks(&[], 2));
}
