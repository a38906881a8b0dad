//! Deadlines, and the warning that comes before them.

use std::io::Write;
use std::time::{Duration, Instant};

use crate::types::{Error, Result};

const WARN_AFTER: Duration = Duration::from_secs(60);

/// Waiters check much more often than this, so a longer gap means that this process was suspended.
/// That time does not count: a job that is stopped and resumed as a whole goes on.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// The grace period: longer than a rank on another host may take to answer.
const GRACE_PERIOD: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeadlineStatus {
    Wait,
    /// Given once: after a minute, or half of a shorter timeout.
    Warn,
    GiveUp,
}

/// The deadline of one wait. With `Duration::MAX` it never warns, and never runs out by itself.
pub(crate) struct Deadline {
    timeout: Duration,
    waited: Duration,
    last_poll: Instant,
    warned: bool,
    /// The ranks that the warning has named.
    suspects: Vec<usize>,
    /// The grace period. Once it is set, no other is granted.
    grace_period: Option<Duration>,
}

impl Deadline {
    /// How long a waiter may sleep between checks. It bounds how late a death is noticed.
    pub const TICK: Duration = Duration::from_millis(20);

    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            waited: Duration::ZERO,
            last_poll: Instant::now(),
            warned: timeout == Duration::MAX,
            suspects: Vec::new(),
            grace_period: None,
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Starts again, as after progress.
    pub fn restart(&mut self) {
        *self = Self::new(self.timeout);
    }

    /// Makes the next check the last.
    pub fn expire(&mut self) {
        (self.waited, self.grace_period) = (self.timeout, Some(Duration::ZERO));
    }

    pub fn poll(&mut self) -> DeadlineStatus {
        self.poll_at(Instant::now())
    }

    /// Counts the time up to `now` as waited.
    pub fn advance_to(&mut self, now: Instant) {
        self.waited = self.waited.saturating_add((now - self.last_poll).min(LONGEST_GAP));
        self.last_poll = now;
    }

    fn poll_at(&mut self, now: Instant) -> DeadlineStatus {
        self.advance_to(now);
        if self.waited >= self.timeout.saturating_add(self.grace_period.unwrap_or_default()) {
            DeadlineStatus::GiveUp
        } else if !self.warned && self.waited >= WARN_AFTER.min(self.timeout / 2) {
            self.warned = true;
            DeadlineStatus::Warn
        } else {
            DeadlineStatus::Wait
        }
    }

    /// Whether to wait a little longer and check again, before giving up on `ranks`.
    ///
    /// Deadlines run out together, and ranks that then move on or fail can seem idle or deadlocked
    /// for a moment. So blame that has shifted since the warning must outlast a grace period.
    fn needs_recheck(&mut self, ranks: &[usize]) -> bool {
        let needs_recheck = self.grace_period.is_none() && ranks != self.suspects;
        if needs_recheck {
            (self.waited, self.last_poll) = (self.timeout, Instant::now());
            (self.grace_period, self.warned) = (Some(GRACE_PERIOD.min(self.timeout / 2)), true);
        }
        needs_recheck
    }

    /// As `conclude`, for blame from the wait-for graph, which may be transient.
    pub fn conclude_diagnosis(
        &mut self,
        status: DeadlineStatus,
        scope: &str,
        found: (Vec<usize>, String),
    ) -> Result<()> {
        if status == DeadlineStatus::GiveUp && self.needs_recheck(&found.0) {
            return Ok(());
        }
        self.conclude(status, scope, found)
    }

    /// Acts on a status other than `Wait`, about the `ranks` that `whom` describes. A warning
    /// starts with `scope`.
    pub fn conclude(
        &mut self,
        status: DeadlineStatus,
        scope: &str,
        (ranks, whom): (Vec<usize>, String),
    ) -> Result<()> {
        if status == DeadlineStatus::GiveUp {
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
        let mut deadline = Deadline::new(Duration::from_secs(600));
        let start = deadline.last_poll;
        let statuses = (1..=600).map(|s| (s, deadline.poll_at(start + Duration::from_secs(s))));
        let events: Vec<_> =
            statuses.filter(|(_, status)| *status != DeadlineStatus::Wait).collect();
        assert_eq!(events, [(60, DeadlineStatus::Warn), (600, DeadlineStatus::GiveUp)]);
    }

    #[test]
    fn no_deadline_never_warns() {
        let mut deadline = Deadline::new(Duration::MAX);
        let start = deadline.last_poll;
        let mut statuses = (1..100_000).map(|s| deadline.poll_at(start + Duration::from_secs(s)));
        assert!(statuses.all(|status| status == DeadlineStatus::Wait));
    }

    #[test]
    fn blame_that_has_shifted_gets_one_grace_period() {
        let second = Duration::from_secs(1);
        let mut deadline = Deadline { suspects: vec![3], ..Deadline::new(2 * second) };
        assert!(!deadline.needs_recheck(&[3]) && deadline.needs_recheck(&[1]));
        assert_eq!(deadline.poll_at(deadline.last_poll + second / 2), DeadlineStatus::Wait);
        assert_eq!(deadline.poll_at(deadline.last_poll + second / 2), DeadlineStatus::GiveUp);
        assert!(!deadline.needs_recheck(&[2]));
    }

    #[test]
    fn time_spent_suspended_does_not_count() {
        let mut deadline = Deadline::new(Duration::from_secs(30));
        let an_hour_later = deadline.last_poll + Duration::from_secs(3600);
        assert_eq!(deadline.poll_at(an_hour_later), DeadlineStatus::Wait);
    }
}
