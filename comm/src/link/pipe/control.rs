//! The messages between two ranks that belong to no pipe. They only ever cross the network.

use std::time::Duration;

use crate::link::terms::Terms;
use crate::link::inquiry::{LONGEST_ANSWER, Testimony};
use crate::link::Link;
use crate::os::lock;
use crate::types::{ErrorKind, MAX_KEY_BYTES, Reader, Report, Writer};

pub(super) const MAX_CONTROL_BYTES: usize = 64 << 10;

/// The most that are kept, from all ranks together.
const MAX_INVITATIONS: usize = 16_384;

/// From a context's lowest rank to the leaders of its other islands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Invitation {
    pub key: String,
    pub terms: Terms,
    pub context: u64,
    /// Why the sender has given up since.
    pub withdrawn: Option<Report>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Control {
    Invite(Invitation),
    /// The sender has failed in the context or, without a report, left it.
    Notice {
        context: u64,
        report: Option<Report>,
    },
    Ask {
        question: u64,
        /// The receiver, or one of its neighbours.
        about: usize,
        key: String,
        freshness: Duration,
    },
    Answer {
        question: u64,
        testimonies: Vec<Testimony>,
    },
    /// A neighbour of the sender has exited or died.
    Death {
        rank: usize,
    },
}

impl Control {
    pub(super) fn encode(&self) -> Vec<u8> {
        let writer = Writer::default();
        let writer = match self {
            Self::Invite(Invitation { key, terms, context, .. }) => {
                terms.write(writer.byte(0).word(*context).text(key, MAX_KEY_BYTES))
            }
            Self::Notice { context, report: None } => writer.byte(1).word(*context),
            Self::Notice { context, report: Some(report) } => {
                report.write(writer.byte(2).word(*context))
            }
            Self::Death { rank } => writer.byte(5).word(*rank as u64),
            Self::Ask { question, about, key, freshness } => writer
                .byte(3)
                .word(*question)
                .small(*about)
                .text(key, MAX_KEY_BYTES)
                .small(freshness.as_millis() as usize),
            Self::Answer { question, testimonies } => {
                writer.byte(4).word(*question).list(testimonies.iter(), |writer, testimony| {
                    let Testimony { rank, here, elsewhere, doing, has_gpu_order_wait } = testimony;
                    writer
                        .small(*rank)
                        .ranks(here, 96)
                        .ranks(elsewhere, 96)
                        .text(doing, 1000)
                        .byte((*has_gpu_order_wait).into())
                })
            }
        };
        writer.0
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let reader = &mut Reader(bytes);
        let (kind, number) = (reader.byte()?, reader.word()?);
        Some(match kind {
            0 => Self::Invite(Invitation {
                key: reader.text().filter(|key| key.len() <= MAX_KEY_BYTES)?,
                terms: Terms::read(reader)?,
                context: number,
                withdrawn: None,
            }),
            1 => Self::Notice { context: number, report: None },
            2 => Self::Notice { context: number, report: Some(Report::read(reader)?) },
            3 => Self::Ask {
                question: number,
                about: reader.small()?,
                key: reader.text()?,
                freshness: Duration::from_millis(reader.small()? as u64),
            },
            4 => {
                let mut count = 0;
                let testimonies = reader.list(|reader| {
                    count += 1;
                    let rank = reader.small().filter(|_| count <= LONGEST_ANSWER)?;
                    Some(Testimony {
                        rank,
                        here: reader.ranks()?,
                        elsewhere: reader.ranks()?,
                        doing: reader.text()?,
                        has_gpu_order_wait: reader.byte()? != 0,
                    })
                });
                Self::Answer { question: number, testimonies: testimonies? }
            }
            5 => Self::Death { rank: usize::from(u16::try_from(number).ok()?) },
            _ => return None,
        })
    }
}

impl Link {
    pub(super) fn has_invitation(&self, context: u64) -> bool {
        lock(&self.pipes.invitations).iter().any(|(_, filed)| filed.context == context)
    }

    pub(super) fn file_invitation(&self, sender: usize, invitation: Invitation) {
        let mut invitations = lock(&self.pipes.invitations);
        invitations.retain(|(other, filed)| (*other, &filed.key) != (sender, &invitation.key));
        if invitations.len() == MAX_INVITATIONS {
            invitations.remove(0);
        }
        invitations.push((sender, invitation));
    }

    /// A rank that comes late still learns of a mismatch or a loss. After a timeout the sender may
    /// try again, so then the invitation is simply gone.
    pub(super) fn withdraw_invitation(&self, sender: usize, context: u64, report: &Option<Report>) {
        lock(&self.pipes.invitations).retain_mut(|(other, filed)| {
            if (*other, filed.context) != (sender, context) {
                return true;
            }
            filed.withdrawn = report.clone().or(filed.withdrawn.take());
            filed.withdrawn.as_ref().is_some_and(|report| report.kind != ErrorKind::Timeout)
        });
    }
}

#[test]
fn control_messages_survive_the_trip_and_any_damage() {
    let error = crate::Error::blaming(ErrorKind::Timeout, vec![3, 4, 65_535], "waited for them");
    let terms = Terms::new(crate::Place::Cpu, &[0, 5]);
    let testimony = Testimony {
        rank: 9,
        here: vec![1, 2],
        elsewhere: vec![7],
        doing: "ü".into(),
        has_gpu_order_wait: true,
    };
    let messages = [
        Control::Invite(Invitation { key: "k".into(), terms, context: 7, withdrawn: None }),
        Control::Notice { context: 1, report: None },
        Control::Notice { context: 2, report: Some(Report::of(&error, 1, 8)) },
        Control::Death { rank: 65_535 },
        Control::Ask { question: 3, about: 9, key: "dp".into(), freshness: Duration::from_secs(2) },
        Control::Answer { question: 3, testimonies: vec![testimony; 3] },
    ];
    let samples = messages.each_ref().map(Control::encode);
    assert_eq!(samples.each_ref().map(|bytes| Control::decode(bytes).unwrap()), messages);
    assert!(crate::types::fuzz(&samples, |bytes| Control::decode(bytes).is_some()) > 5000);
}
