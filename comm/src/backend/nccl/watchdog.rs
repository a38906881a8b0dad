//! The thread that watches a manager's GPU contexts while their callers are elsewhere.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::ledger::Ledger;
use crate::os::lock;
use crate::vocabulary::{Error, Result};

const TICK: Duration = Duration::from_millis(10);

/// While ranks on other islands depend on what this one passes on.
const QUICK_TICK: Duration = Duration::from_millis(1);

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
    let mut is_pressed = false;
    loop {
        std::thread::sleep(if std::mem::take(&mut is_pressed) { QUICK_TICK } else { TICK });
        let mut watched = lock(watched);
        watched.retain(|ledger| {
            ledger
                .upgrade()
                .and_then(|ledger| ledger.inspect())
                .inspect(|presses| is_pressed |= presses)
                .is_some()
        });
        if watched.is_empty() {
            return;
        }
    }
}
