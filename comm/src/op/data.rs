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
    #[inline]
    pub fn bytes(self) -> usize {
        self.count * self.element.bytes()
    }

    /// The word that goes in front of a message.
    #[inline]
    pub fn encode(self) -> u64 {
        (self.count as u64) << 4 | self.element as u64
    }

    /// The error for a message, from the world rank and the word of its sender and its receiver.
    #[cold]
    pub fn mismatch((sender, sent): (usize, u64), (receiver, expected): (usize, u64)) -> Error {
        let [sent, expected] =
            [sent, expected].map(|word| match ElementType::ALL.get(word as usize & 15) {
                Some(&element) => Self { element, count: (word >> 4) as usize }.to_string(),
                None => "an unknown type".to_owned(),
            });
        let message = format!(
            "ranks disagree\n  rank {sender}: send({sent})\n  rank {receiver}: recv({expected})"
        );
        Error::blaming(ErrorKind::Mismatch, vec![sender], message)
    }
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.count, self.element)
    }
}
