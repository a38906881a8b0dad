//! Deadlines, and the warning that comes before them.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::lock;
use crate::types::{Error, Result};

const WARN_AFTER: Duration = Duration::from_secs(60);

/// Waiters check much more often than this, so a longer gap means that this process was suspended.
/// That time does not count: a job that is stopped and resumed as a whole goes on. For a short
/// deadline the longest gap is a quarter of it.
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

/// How long a wait may last, and what has set that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timeout {
    pub duration: Duration,
    /// It completes "... sets this deadline".
    pub setting: &'static str,
}

/// A limit of leancomm's own.
impl From<Duration> for Timeout {
    fn from(duration: Duration) -> Self {
        Self { duration, setting: "leancomm" }
    }
}

/// A context's timeout, which the program may change. A wait reads it only once it stops spinning.
#[derive(Clone)]
pub(crate) struct SharedTimeout(Arc<Mutex<Timeout>>);

impl SharedTimeout {
    pub fn get(&self) -> Timeout {
        *lock(&self.0)
    }

    pub fn set(&self, timeout: Timeout) {
        *lock(&self.0) = timeout;
    }
}

impl From<Timeout> for SharedTimeout {
    fn from(timeout: Timeout) -> Self {
        Self(Arc::new(Mutex::new(timeout)))
    }
}

impl From<&SharedTimeout> for Timeout {
    fn from(shared: &SharedTimeout) -> Self {
        shared.get()
    }
}

/// The deadline of one wait. With `Duration::MAX` it never warns, and never runs out by itself.
pub(crate) struct Deadline {
    timeout: Duration,
    setting: &'static str,
    waited: Duration,
    /// What `rewind_to` has taken off `waited`.
    extension: Duration,
    last_poll: Instant,
    warn_after: Duration,
    warned: bool,
    /// The ranks that the warning has named.
    suspects: Vec<usize>,
    /// The grace period. Once it is set, no other is granted.
    grace_period: Option<Duration>,
}

impl Deadline {
    /// How long a waiter may sleep between checks. It bounds how late a death is noticed.
    pub const TICK: Duration = Duration::from_millis(20);

    pub fn new(timeout: impl Into<Timeout>) -> Self {
        let Timeout { duration: timeout, setting } = timeout.into();
        Self {
            timeout,
            setting,
            extension: Duration::ZERO,
            waited: Duration::ZERO,
            last_poll: Instant::now(),
            warn_after: WARN_AFTER,
            warned: timeout == Duration::MAX,
            suspects: Vec::new(),
            grace_period: None,
        }
    }

    pub fn warning_after(self, warn_after: Duration) -> Self {
        Self { warn_after, ..self }
    }

    /// Lets the warning come at the next check, unless it has come already.
    pub fn warn_now(&mut self) {
        self.warn_after = Duration::ZERO;
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    pub fn has_warned(&self) -> bool {
        self.warned
    }

    /// Starts again, as after progress.
    pub fn restart(&mut self) {
        *self = Self::new(Timeout { duration: self.timeout, setting: self.setting });
    }

    /// Counts only the time since another rank's progress, which was `idle` ago. Returns whether it
    /// does, which it does not once the deadline has been expired.
    pub fn rewind_to(&mut self, idle: Duration) -> bool {
        if self.grace_period == Some(Duration::ZERO) {
            return false;
        }
        let extension = self.extension + self.waited.saturating_sub(idle);
        self.restart();
        (self.waited, self.extension) = (idle, extension);
        true
    }

    /// How long ago the deadline would have run out, had it never been rewound.
    pub fn overtime(&self) -> Duration {
        (self.waited + self.extension).saturating_sub(self.timeout)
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
        let longest_gap = (self.timeout / 4).clamp(2 * Self::TICK, LONGEST_GAP);
        self.waited = self.waited.saturating_add((now - self.last_poll).min(longest_gap));
        self.last_poll = now;
    }

    fn poll_at(&mut self, now: Instant) -> DeadlineStatus {
        self.advance_to(now);
        if self.waited >= self.timeout.saturating_add(self.grace_period.unwrap_or_default()) {
            DeadlineStatus::GiveUp
        } else if !self.warned && self.waited >= self.warn_after.min(self.timeout / 2) {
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
            return Err(Error::timeout(ranks, self.timeout, &whom, self.setting));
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
        for millis in [200, 1000, 30_000] {
            let mut deadline = Deadline::new(Duration::from_millis(millis));
            let an_hour_later = deadline.last_poll + Duration::from_secs(3600);
            assert_eq!(deadline.poll_at(an_hour_later), DeadlineStatus::Wait);
        }
    }
}
