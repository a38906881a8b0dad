//! The name that a caller gives its collectives.
//!
//! Only a digest fits into a call's signature, so the process keeps the texts in a table.

use std::fmt;
use std::sync::OnceLock;

use crate::types::digest_of_text;

/// A digest of 24 bits, or 0 for no label.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label(u32);

const MAX_CHARACTERS: usize = 200;
const MAX_TEXTS: usize = 4096;
const MAX_PROBES: usize = 32;

/// Open addressing, without a lock. A label that finds no room is shown as its digest.
static TEXTS: [OnceLock<(Label, Box<str>)>; MAX_TEXTS] = [const { OnceLock::new() }; MAX_TEXTS];

/// The bit of a signature's first word which says that its top 24 bits are a label.
const FLAG: u64 = 1 << 15;

impl Label {
    pub const NONE: Self = Self(0);

    pub fn new(text: &str) -> Self {
        if text.is_empty() {
            return Self::NONE;
        }
        let label = Self((digest_of_text(text) as u32 >> 8).max(1));
        for slot in label.slots() {
            if slot.get_or_init(|| (label, one_line(text))).0 == label {
                break;
            }
        }
        label
    }

    /// `None` if this process has not used the label.
    pub fn text(self) -> Option<&'static str> {
        let mut entries = self.slots().map_while(OnceLock::get);
        entries.find(|(label, _)| *label == self).map(|(_, text)| &**text)
    }

    fn slots(self) -> impl Iterator<Item = &'static OnceLock<(Self, Box<str>)>> {
        (0..MAX_PROBES).map(move |probe| &TEXTS[(self.0 as usize + probe) % MAX_TEXTS])
    }

    /// A collective's first word with this label. A root stays, and a list's digest is folded.
    #[inline(always)]
    pub fn add_to(self, word: u64) -> u64 {
        if self == Self::NONE {
            return word;
        }
        let argument = (word >> 16 ^ word >> 40) & 0xff_ffff;
        word & 0xffff | FLAG | argument << 16 | u64::from(self.0) << 40
    }

    /// The label in a first word, and the word without it.
    pub fn take_from(word: u64) -> (Self, u64) {
        if word & FLAG == 0 {
            return (Self::NONE, word);
        }
        (Self((word >> 40) as u32), word & 0xff_ffff_ffff & !FLAG)
    }
}

fn one_line(text: &str) -> Box<str> {
    let characters = text.chars().take(MAX_CHARACTERS);
    characters.map(|character| if character.is_control() { ' ' } else { character }).collect()
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.text() {
            Some(text) => f.write_str(text),
            None => write!(f, "the label #{:06x}", self.0),
        }
    }
}
