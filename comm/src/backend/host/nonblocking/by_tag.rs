//! A queue for each tag.

use std::collections::BTreeMap;

/// Each entry has a number, and those of one tag come out in the order of their numbers.
pub(super) struct ByTag<T>(BTreeMap<(u32, u64), T>);

impl<T> Default for ByTag<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> ByTag<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, tag: u32, number: u64, entry: T) {
        self.0.insert((tag, number), entry);
    }

    pub fn of(&self, tag: u32) -> impl Iterator<Item = &T> {
        self.0.range((tag, 0)..=(tag, u64::MAX)).map(|(_, entry)| entry)
    }

    pub fn first(&mut self, tag: u32) -> Option<&mut T> {
        self.0.range_mut((tag, 0)..=(tag, u64::MAX)).next().map(|(_, entry)| entry)
    }

    pub fn pop_if(&mut self, tag: u32, is_wanted: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let (&key, entry) = self.0.range_mut((tag, 0)..=(tag, u64::MAX)).next()?;
        is_wanted(entry).then(|| self.0.remove(&key))?
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.0.iter().map(|(key, entry)| (key.0, entry))
    }

    pub fn into_entries(self) -> impl Iterator<Item = T> {
        self.0.into_values()
    }
}
