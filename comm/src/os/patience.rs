//! Deadlines, and the warning that comes before them.

use std::io::Write;
use std::time::{Duration, Instant};

use crate::types::{Error, Result};

const WARN_AFTER: Duration = Duration::from_secs(60);

/// Waiters check much more often than this, so a longer gap means that this process was suspended.
/// That time does not count: a job that is stopped and resumed as a whole goes on.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// The grace period: longer than a rank on another host may take to answer.
const RESPITE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Wait,
    /// Given once: after a minute, or half of a shorter timeout.
    Warn,
    GiveUp,
}

/// The deadline of one wait.
pub(crate) struct Patience {
    timeout: Duration,
    waited: Duration,
    last_look: Instant,
    warned: bool,
    /// The ranks that the warning has named.
    suspects: Vec<usize>,
    /// The grace period. Once it is set, no other is granted.
    respite: Option<Duration>,
}

impl Patience {
    /// How long a waiter may sleep between checks. It bounds how late a death is noticed.
    pub const TICK: Duration = Duration::from_millis(20);

    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            waited: Duration::ZERO,
            last_look: Instant::now(),
            warned: false,
            suspects: Vec::new(),
            respite: None,
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Makes the next check the last.
    pub fn run_out(&mut self) {
        (self.waited, self.respite) = (self.timeout, Some(Duration::ZERO));
    }

    pub fn look(&mut self) -> Verdict {
        self.look_at(Instant::now())
    }

    fn look_at(&mut self, now: Instant) -> Verdict {
        self.waited = self.waited.saturating_add((now - self.last_look).min(LONGEST_GAP));
        self.last_look = now;
        if self.waited >= self.timeout.saturating_add(self.respite.unwrap_or_default()) {
            Verdict::GiveUp
        } else if !self.warned && self.waited >= WARN_AFTER.min(self.timeout / 2) {
            self.warned = true;
            Verdict::Warn
        } else {
            Verdict::Wait
        }
    }

    /// Whether to wait a little longer and check again, before giving up on `ranks`.
    ///
    /// Deadlines run out together, and ranks that then move on or fail can seem idle or deadlocked
    /// for a moment. So blame that has shifted since the warning must outlast a grace period.
    fn doubts(&mut self, ranks: &[usize]) -> bool {
        let doubts = self.respite.is_none() && ranks != self.suspects;
        if doubts {
            (self.waited, self.last_look) = (self.timeout, Instant::now());
            (self.respite, self.warned) = (Some(RESPITE.min(self.timeout / 2)), true);
        }
        doubts
    }

    /// As `conclude`, for blame from the wait-for graph, which may be transient.
    pub fn conclude_inquiry(
        &mut self,
        verdict: Verdict,
        scope: &str,
        found: (Vec<usize>, String),
    ) -> Result<()> {
        if verdict == Verdict::GiveUp && self.doubts(&found.0) {
            return Ok(());
        }
        self.conclude(verdict, scope, found)
    }

    /// Acts on a status other than `Wait`, about the `ranks` that `whom` describes. A warning
    /// starts with `scope`.
    pub fn conclude(
        &mut self,
        verdict: Verdict,
        scope: &str,
        (ranks, whom): (Vec<usize>, String),
    ) -> Result<()> {
        if verdict == Verdict::GiveUp {
            return Err(Error::timeout(ranks, self.timeout, &whom));
        }
        warn(&format!(
            "{scope}: still waiting after {:.1?} (of {:?}) for {whom}",
            self.waited, self.timeout
        ));
        self.suspects = ranks;
        Ok(())
    }
}

/// Warns through `tracing`, or on stderr in a program that has no subscriber.
pub(crate) fn warn(message: &str) {
    if tracing::dispatcher::get_default(|current| current.is::<tracing::subscriber::NoSubscriber>())
    {
        let _ = std::io::stderr().write_all(format!("leancomm: warning: {message}\n").as_bytes());
    } else {
        // A subscriber's panic must not unwind through an exchange that peers are part of.
        let _ = std::panic::catch_unwind(|| tracing::warn!(target: "leancomm", "{message}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_minutes_warn_once_after_one() {
        let mut patience = Patience::new(Duration::from_secs(600));
        let start = patience.last_look;
        let verdicts = (1..=600).map(|s| (s, patience.look_at(start + Duration::from_secs(s))));
        let events: Vec<_> = verdicts.filter(|(_, verdict)| *verdict != Verdict::Wait).collect();
        assert_eq!(events, [(60, Verdict::Warn), (600, Verdict::GiveUp)]);
    }

    #[test]
    fn blame_that_has_shifted_gets_one_respite() {
        let second = Duration::from_secs(1);
        let mut patience = Patience { suspects: vec![3], ..Patience::new(2 * second) };
        assert!(!patience.doubts(&[3]) && patience.doubts(&[1]));
        assert_eq!(patience.look_at(patience.last_look + second / 2), Verdict::Wait);
        assert_eq!(patience.look_at(patience.last_look + second / 2), Verdict::GiveUp);
        assert!(!patience.doubts(&[2]));
    }

    #[test]
    fn time_spent_suspended_does_not_count() {
        let mut patience = Patience::new(Duration::from_secs(30));
        let an_hour_later = patience.last_look + Duration::from_secs(3600);
        assert_eq!(patience.look_at(an_hour_later), Verdict::Wait);
    }
}
