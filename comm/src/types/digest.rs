//! Short stand-ins for lists that the ranks must agree on. They catch mistakes, not attackers.

/// The same in every build, unlike the standard library's hashes.
#[inline]
pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0x9e37_79b9_7f4a_7c15, |so_far, word| scramble(so_far ^ word))
}

/// A bijection in which each bit of the input reaches every bit of the output.
#[inline]
fn scramble(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (word ^ word >> 31).wrapping_add(1)
}

pub(crate) fn digest_of_text(text: &str) -> u64 {
    digest(text.bytes().map(u64::from))
}
