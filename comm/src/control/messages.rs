//! The messages between two ranks that belong to no stream. Only ballots also go to local peers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ballot::Ballot;
use super::init_signature::InitSignature;
use super::wait_state::{LONGEST_ANSWER, WaitState};
use crate::types::{MAX_RANKS, RemoteError, decode, short_text};

/// From a context's lowest rank to the leaders of its other nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Invitation {
    #[serde(deserialize_with = "short_text")]
    pub key: String,
    pub signature: InitSignature,
    pub context: u64,
    /// Why the sender has given up since.
    #[serde(skip)]
    pub withdrawn: Option<RemoteError>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Control {
    Invite(Invitation),
    /// The sender has failed in the context or, without an error, left it.
    Notice {
        context: u64,
        report: Option<RemoteError>,
    },
    Ask {
        question: u64,
        /// The receiver, or one of its local peers.
        about: usize,
        key: String,
        freshness: Duration,
    },
    Answer {
        question: u64,
        /// An array, since each entry can stand for many ranks and so their number needs a bound.
        states: Box<[Option<WaitState>; LONGEST_ANSWER]>,
    },
    /// A local peer of the sender has exited or died.
    Death {
        rank: usize,
    },
    Ballot(Box<Ballot>),
}

impl Control {
    /// `None` for bytes that are no message, or go beyond its limits.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        decode(bytes).filter(|message| match message {
            Self::Death { rank } => *rank < MAX_RANKS,
            Self::Ask { freshness, .. } => freshness.as_secs() <= u32::MAX.into(),
            Self::Invite(_) | Self::Notice { .. } | Self::Answer { .. } | Self::Ballot(_) => true,
        })
    }
}

#[test]
fn control_messages_survive_the_trip_and_any_damage() {
    let error =
        crate::Error::blaming(crate::ErrorKind::Timeout, vec![3, 4, 65_535], "waited for them");
    let signature = InitSignature::new(crate::Place::Cpu, &[0, 5]);
    let state = WaitState {
        rank: 9,
        here: vec![1, 2],
        elsewhere: vec![7],
        doing: "ü".into(),
        has_gpu_order_wait: true,
        movement: None,
    };
    let messages = [
        Control::Invite(Invitation { key: "k".into(), signature, context: 7, withdrawn: None }),
        Control::Notice { context: 1, report: None },
        Control::Notice { context: 2, report: Some(RemoteError::of(&error, 1, 8)) },
        Control::Death { rank: 65_535 },
        Control::Ballot(Box::new(Ballot::sample())),
        Control::Ask { question: 3, about: 9, key: "dp".into(), freshness: Duration::from_secs(2) },
        Control::Answer {
            question: 3,
            states: Box::new(std::array::from_fn(|index| (index < 3).then(|| state.clone()))),
        },
    ];
    let samples = messages.each_ref().map(crate::types::encode);
    assert_eq!(samples.each_ref().map(|bytes| Control::decode(bytes).unwrap()), messages);
    assert!(crate::types::fuzz(&samples, |bytes| Control::decode(bytes).is_some()) > 5000);
}
