//! The thread that watches a manager's GPU contexts while their callers are elsewhere.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::ledger::Ledger;
use crate::os::lock;
use crate::vocabulary::{Error, Result};

const TICK: Duration = Duration::from_millis(10);

/// Its thread runs for as long as the list is not empty, which may be longer than the manager.
#[derive(Default)]
pub(crate) struct Watchdog(Arc<Mutex<Vec<Weak<Ledger>>>>);

impl Watchdog {
    pub(super) fn watch(&self, ledger: &Arc<Ledger>) -> Result<()> {
        let mut watched = lock(&self.0);
        if watched.is_empty() {
            let watched = self.0.clone();
            std::thread::Builder::new()
                .name("leancomm-watch".to_owned())
                .spawn(move || patrol(&watched))
                .map_err(|cause| Error::io("start the watchdog's thread", cause))?;
        }
        watched.push(Arc::downgrade(ledger));
        Ok(())
    }
}

fn patrol(watched: &Mutex<Vec<Weak<Ledger>>>) {
    loop {
        std::thread::sleep(TICK);
        let mut watched = lock(watched);
        watched.retain(|ledger| ledger.upgrade().is_some_and(|ledger| ledger.inspect()));
        if watched.is_empty() {
            return;
        }
    }
}
