//! The handshake in which both sides prove that they have the job's secret.
//!
//! 1. The listener sends a *challenge*: the greeting, a tag for the job, and a nonce. It speaks
//!    first, so that nothing is ever sent to some other program's port.
//! 2. The dialer sends a *hello*: the greeting, a [`Hello`], a nonce, and an HMAC of all so far.
//! 3. The listener sends a *reply*, with an HMAC of all so far.
//!
//! The greeting is the same in every version, and ends in the version. Every message has a fixed
//! size. This file does no I/O.

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::types::PROTOCOL;

const MAGIC: &[u8; 8] = b"leancomm";
pub(super) const GREETING_BYTES: usize = 12;
pub(super) const CHALLENGE_BYTES: usize = GREETING_BYTES + 8 + 16;
pub(super) const HELLO_BYTES: usize = GREETING_BYTES + 16 + 16 + 32;
pub(super) const REPLY_BYTES: usize = 1 + 32;

/// Who dials whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub from: usize,
    pub to: usize,
    /// How often the two have been connected before.
    pub generation: u32,
    /// Which of their connections this is. The dialer of the first makes the others.
    pub index: usize,
}

impl Hello {
    /// In place of a rank: a dialer that has none, or has none yet.
    pub const NO_RANK: usize = u32::MAX as usize;

    pub fn first(from: usize, to: usize) -> Self {
        Self { from, to, generation: 0, index: 0 }
    }
}

/// Why the other side is not one of this job's ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HandshakeError {
    Junk,
    OtherVersion(u32),
    OtherJob,
    OtherSecret,
}

impl std::fmt::Display for HandshakeError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Junk => f.write_str("some other program"),
            Self::OtherVersion(theirs) => {
                write!(f, "another version of leancomm (protocol {theirs}, not {PROTOCOL})")
            }
            Self::OtherJob => f.write_str("another rank, or a job with another id (--rdzv-id, TORCHELASTIC_RUN_ID or the scheduler's)"),
            Self::OtherSecret => f.write_str("a rank with another LEANCOMM_SECRET"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HandshakeReply {
    Accepted = 1,
    /// The two are already connected, or the listener is dialing too and is about to connect.
    Duplicate,
    WrongRank,
}

fn authenticator(key: &[u8], parts: &[&[u8]]) -> Hmac<Sha256> {
    let mut mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes keys of any length");
    parts.iter().for_each(|part| mac.update(part));
    mac
}

/// HMAC-SHA-256.
pub(crate) fn sign(key: &[u8], parts: &[&[u8]]) -> [u8; 32] {
    authenticator(key, parts).finalize().into_bytes().into()
}

pub(super) fn greeting() -> Vec<u8> {
    [&MAGIC[..], &PROTOCOL.to_le_bytes()].concat()
}

fn number_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}

/// Checks as much of a greeting as has arrived.
pub(super) fn check_greeting(bytes: &[u8]) -> Result<(), HandshakeError> {
    if !bytes.iter().zip(MAGIC).all(|(got, expected)| got == expected) {
        return Err(HandshakeError::Junk);
    }
    match number_at(bytes, MAGIC.len()) {
        Some(theirs) if theirs != PROTOCOL => Err(HandshakeError::OtherVersion(theirs)),
        _ => Ok(()),
    }
}

/// The job key, which the ranks of one job have in common.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobKey {
    key: [u8; 32],
    /// Not secret. It tells another job from a wrong key.
    pub(super) tag: [u8; 8],
}

impl JobKey {
    pub fn new(secret: &[u8], job: &[u8]) -> Self {
        let tag = *sign(job, &[b"tag"]).first_chunk().expect("a digest is longer");
        Self { key: sign(secret, &[b"pass", job]), tag }
    }

    pub(super) fn challenge(&self, nonce: [u8; 16]) -> Vec<u8> {
        [&greeting()[..], &self.tag, &nonce].concat()
    }

    pub(super) fn hello(
        &self,
        challenge: &[u8],
        Hello { from, to, generation, index }: Hello,
        nonce: [u8; 16],
    ) -> Result<Vec<u8>, HandshakeError> {
        check_greeting(challenge)?;
        if challenge.get(GREETING_BYTES..).is_none_or(|rest| !rest.starts_with(&self.tag)) {
            return Err(HandshakeError::OtherJob);
        }
        let [from, to, index] = [from, to, index].map(|number| (number as u32).to_le_bytes());
        let hello =
            [&greeting()[..], &from, &to, &generation.to_le_bytes(), &index, &nonce].concat();
        let proof = sign(&self.key, &[b"hello", challenge, &hello]);
        Ok([&hello[..], &proof].concat())
    }

    pub(super) fn check_hello(
        &self,
        challenge: &[u8],
        hello: &[u8],
    ) -> Result<Hello, HandshakeError> {
        check_greeting(hello)?;
        let (signed, proof) =
            hello.split_at_checked(HELLO_BYTES - 32).ok_or(HandshakeError::Junk)?;
        // In constant time.
        let verified = authenticator(&self.key, &[b"hello", challenge, signed]).verify_slice(proof);
        verified.map_err(|_| HandshakeError::OtherSecret)?;
        let field = |offset| number_at(signed, GREETING_BYTES + offset).ok_or(HandshakeError::Junk);
        let [from, to, index] = [field(0)?, field(4)?, field(12)?].map(|number| number as usize);
        Ok(Hello { from, to, generation: field(8)?, index })
    }

    pub(super) fn reply(&self, hello: &[u8], reply: HandshakeReply) -> Vec<u8> {
        let code = reply as u8;
        [&[code][..], &sign(&self.key, &[b"reply", hello, &[code]])].concat()
    }

    pub(super) fn check_reply(
        &self,
        hello: &[u8],
        reply: &[u8],
    ) -> Result<HandshakeReply, HandshakeError> {
        let (&code, proof) = reply.split_first().ok_or(HandshakeError::Junk)?;
        let verified = authenticator(&self.key, &[b"reply", hello, &[code]]).verify_slice(proof);
        verified.map_err(|_| HandshakeError::OtherSecret)?;
        let all = [HandshakeReply::Accepted, HandshakeReply::Duplicate, HandshakeReply::WrongRank];
        all.into_iter().find(|&reply| reply as u8 == code).ok_or(HandshakeError::Junk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::fuzz;

    #[test]
    fn only_the_secret_passes_and_only_for_its_own_challenge() {
        let (job_key, other) = (JobKey::new(b"sesame", b"job"), JobKey::new(b"barley", b"job"));
        let challenge = job_key.challenge([1; 16]);
        let ends = Hello { from: 3, to: 5, generation: 2, index: 1 };
        let hello = job_key.hello(&challenge, ends, [2; 16]).unwrap();
        let reply = job_key.reply(&hello, HandshakeReply::Accepted);
        assert_eq!(
            [challenge.len(), hello.len(), reply.len()],
            [CHALLENGE_BYTES, HELLO_BYTES, REPLY_BYTES]
        );
        assert_eq!(job_key.check_hello(&challenge, &hello), Ok(ends));
        assert_eq!(job_key.check_reply(&hello, &reply), Ok(HandshakeReply::Accepted));

        assert_eq!(other.check_hello(&challenge, &hello), Err(HandshakeError::OtherSecret));
        assert_eq!(other.check_reply(&hello, &reply), Err(HandshakeError::OtherSecret));
        assert_eq!(
            job_key.check_hello(&job_key.challenge([9; 16]), &hello),
            Err(HandshakeError::OtherSecret)
        );
        let later_hello = job_key.hello(&challenge, ends, [9; 16]).unwrap();
        assert_eq!(job_key.check_reply(&later_hello, &reply), Err(HandshakeError::OtherSecret));
        assert_eq!(
            JobKey::new(b"sesame", b"next").hello(&challenge, ends, [0; 16]),
            Err(HandshakeError::OtherJob)
        );

        for (sample, is_hello) in [(&hello, true), (&reply, false)] {
            fuzz(std::slice::from_ref(sample), |bytes| {
                let passes = if is_hello {
                    job_key.check_hello(&challenge, bytes).is_ok()
                } else {
                    job_key.check_reply(&hello, bytes).is_ok()
                };
                assert_eq!(passes, bytes == &sample[..]);
                passes
            });
        }
        assert!(fuzz(&[challenge], |bytes| job_key.hello(bytes, ends, [0; 16]).is_ok()) > 5000);
    }

    #[test]
    fn a_greeting_is_judged_from_its_first_byte() {
        assert_eq!(check_greeting(b"G"), Err(HandshakeError::Junk));
        assert_eq!(check_greeting(b"leanc"), Ok(()));
        assert_eq!(check_greeting(b"leancomm\x63\0\0\0"), Err(HandshakeError::OtherVersion(99)));
    }
}
