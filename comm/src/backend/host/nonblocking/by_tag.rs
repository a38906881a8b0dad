//! A queue for each tag.

use std::collections::BTreeMap;

/// Each entry has a number, and those of one tag come out in the order of their numbers.
pub(super) struct ByTag<T> {
    /// An entry that came when there was no other. Mostly it stays alone, and the tree unused.
    oldest: Option<(u32, T)>,
    others: BTreeMap<(u32, u64), T>,
}

impl<T> Default for ByTag<T> {
    fn default() -> Self {
        Self { oldest: None, others: BTreeMap::new() }
    }
}

impl<T> ByTag<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.oldest.is_none() && self.others.is_empty()
    }

    pub fn len(&self) -> usize {
        usize::from(self.oldest.is_some()) + self.others.len()
    }

    /// `number` is higher than all before it.
    #[inline]
    pub fn push(&mut self, tag: u32, number: u64, entry: T) {
        if self.is_empty() {
            self.oldest = Some((tag, entry));
        } else {
            self.others.insert((tag, number), entry);
        }
    }

    pub fn of(&self, tag: u32) -> impl Iterator<Item = &T> {
        let oldest =
            self.oldest.iter().filter(move |oldest| oldest.0 == tag).map(|oldest| &oldest.1);
        oldest.chain(self.others.range((tag, 0)..=(tag, u64::MAX)).map(|(_, entry)| entry))
    }

    #[inline]
    pub fn first(&mut self, tag: u32) -> Option<&mut T> {
        match &mut self.oldest {
            Some((its_tag, entry)) if *its_tag == tag => Some(entry),
            _ if self.others.is_empty() => None,
            _ => self.others.range_mut((tag, 0)..=(tag, u64::MAX)).next().map(|(_, entry)| entry),
        }
    }

    #[inline]
    pub fn pop(&mut self, tag: u32) -> Option<T> {
        if let Some((_, entry)) = self.oldest.take_if(|oldest| oldest.0 == tag) {
            return Some(entry);
        }
        let (&key, _) = self.others.range((tag, 0)..=(tag, u64::MAX)).next()?;
        self.others.remove(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        let oldest = self.oldest.iter().map(|(tag, entry)| (*tag, entry));
        oldest.chain(self.others.iter().map(|(key, entry)| (key.0, entry)))
    }

    pub fn into_entries(self) -> impl Iterator<Item = T> {
        self.oldest.map(|oldest| oldest.1).into_iter().chain(self.others.into_values())
    }
}
