//! A number of elements of one type.

use std::fmt;

use crate::types::{ElementType, Error, ErrorKind};

/// The contents of a buffer, or of one rank's block in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Data {
    pub element: ElementType,
    pub count: usize,
}

impl Data {
    /// A flag in a message's word: a reference to the sender's buffer follows, in place of the bytes.
    pub const BY_REFERENCE: u64 = 1 << 63;

    #[inline]
    pub fn bytes(self) -> usize {
        self.count * self.element.bytes()
    }

    /// The word that goes in front of a message.
    #[inline]
    pub fn encode(self) -> u64 {
        (self.count as u64) << 4 | self.element as u64
    }

    /// `None` for a word that `encode` does not give.
    #[inline]
    pub fn decode(word: u64) -> Option<Self> {
        let element = *ElementType::ALL.get(word as usize & 15)?;
        Some(Self { element, count: ((word & !Self::BY_REFERENCE) >> 4) as usize })
    }

    /// The error for a message, from the world rank, the word and the tag of its sender and its
    /// receiver.
    #[cold]
    pub fn mismatch(sender: (usize, u64, u32), receiver: (usize, u64, u32)) -> Error {
        let has_tags = sender.2 != 0 || receiver.2 != 0;
        let [sent, expected] =
            [(sender, "send"), (receiver, "recv")].map(|((rank, word, tag), name)| {
                let data = Self::decode(word)
                    .map_or("an unknown type".to_owned(), |data| data.to_string());
                let tag = if has_tags { format!(", tag {tag}") } else { String::new() };
                format!("rank {rank}: {name}({data}{tag})")
            });
        let message = format!("ranks disagree\n  {sent}\n  {expected}");
        Error::blaming(ErrorKind::Mismatch, vec![sender.0], message)
    }
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.count, self.element)
    }
}
