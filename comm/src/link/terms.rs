//! What ranks compare when they create a context.

use crate::types::{Listed, Place, Reader, Writer, digest};

/// What the members of a new context must agree on: who they are, and the kind of place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(in crate::link) digest: u64,
    pub(in crate::link) text: String,
}

impl Terms {
    pub fn new(place: Place, ranks: &[usize]) -> Self {
        let kind = place.kind();
        let words = ranks.iter().map(|&rank| rank as u64).chain(kind.bytes().map(u64::from));
        Self {
            digest: digest(words),
            text: format!("create({kind}) with the ranks {}", Listed(ranks)),
        }
    }

    pub(in crate::link) fn write(&self, writer: Writer) -> Writer {
        writer.word(self.digest).text(&self.text, 256)
    }

    pub(in crate::link) fn read(reader: &mut Reader<'_>) -> Option<Self> {
        Some(Self {
            digest: reader.word()?,
            text: reader.text().filter(|text| text.len() <= 1024)?,
        })
    }
}
