//! What ranks compare when they create a context.

use serde::{Deserialize, Serialize};

use crate::types::{Listed, Place, digest, short_text};

/// The init signature, which a new context's members must agree on: who they are, and the kind of
/// place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct InitSignature {
    pub digest: u64,
    #[serde(deserialize_with = "short_text")]
    pub text: String,
}

impl InitSignature {
    pub fn new(place: Place, ranks: &[usize]) -> Self {
        let kind = place.kind();
        let words = ranks.iter().map(|&rank| rank as u64).chain(kind.bytes().map(u64::from));
        Self {
            digest: digest(words),
            text: format!("create({kind}) with the ranks {}", Listed(ranks)),
        }
    }
}
