//! A value for each offset in a buffer.

use std::collections::BTreeMap;
use std::ops::Bound::Excluded;
use std::ops::Range;

/// It allocates nothing while all offsets have one value. An empty range has no values.
#[derive(Default)]
pub(crate) struct RangeMap<V> {
    /// The value from offset 0 on.
    first: V,
    /// The values from later offsets on.
    rest: BTreeMap<usize, V>,
}

/// All offsets, which needs no boundary.
pub(crate) const EVERYWHERE: Range<usize> = 0..usize::MAX;

impl<V: Clone> RangeMap<V> {
    pub fn boundaries(&self) -> usize {
        self.rest.len()
    }

    /// The value, if all offsets share one.
    #[inline]
    pub fn only_value(&mut self) -> Option<&mut V> {
        self.rest.is_empty().then_some(&mut self.first)
    }

    fn at(&self, offset: usize) -> &V {
        self.rest.range(..=offset).next_back().map_or(&self.first, |(_, value)| value)
    }

    #[inline]
    pub fn visit<'a>(&'a self, range: Range<usize>, mut visit: impl FnMut(&'a V)) {
        if range.is_empty() {
        } else if self.rest.is_empty() {
            visit(&self.first);
        } else {
            visit(self.at(range.start));
            let inside = self.rest.range((Excluded(range.start), Excluded(range.end)));
            inside.for_each(|(_, value)| visit(value));
        }
    }

    fn split(&mut self, offset: usize) {
        if offset != 0 && offset != usize::MAX && !self.rest.contains_key(&offset) {
            self.rest.insert(offset, self.at(offset).clone());
        }
    }

    #[inline]
    pub fn update(&mut self, range: Range<usize>, mut update: impl FnMut(&mut V)) {
        if range == EVERYWHERE && self.rest.is_empty() {
            update(&mut self.first);
        } else if !range.is_empty() {
            self.split(range.start);
            self.split(range.end);
            if range.start == 0 {
                update(&mut self.first);
            }
            self.rest.range_mut(range).for_each(|(_, value)| update(value));
        }
    }

    #[inline]
    pub fn set(&mut self, range: Range<usize>, value: V) {
        if range == EVERYWHERE {
            self.first = value;
            if !self.rest.is_empty() {
                self.rest.clear();
            }
        } else if !range.is_empty() {
            self.split(range.end);
            while let Some((&inside, _)) = self.rest.range(range.clone()).next() {
                self.rest.remove(&inside);
            }
            match range.start {
                0 => self.first = value,
                start => _ = self.rest.insert(start, value),
            }
        }
    }

    /// Removes the boundaries between values that are both blank.
    pub fn merge(&mut self, is_blank: impl Fn(&V) -> bool) {
        let mut follows_blank = is_blank(&self.first);
        self.rest.retain(|_, value| {
            !(std::mem::replace(&mut follows_blank, is_blank(value)) && is_blank(value))
        });
    }
}

#[test]
fn it_matches_an_array() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut map, mut array) = (RangeMap::<u8>::default(), [0u8; 24]);
    for _ in 0..20_000 {
        let (start, value) = (rng.usize(..24), rng.u8(..3));
        let range = if rng.u8(..30) == 0 { EVERYWHERE } else { start..rng.usize(start..24) };
        let part = &mut array[range.start..range.end.min(24)];
        match rng.u8(..4) {
            0 => (map.set(range, value), part.fill(value)).0,
            1 => {
                map.update(range, |old| *old ^= value);
                part.iter_mut().for_each(|old| *old ^= value);
            }
            2 => map.merge(|&value| value == 0),
            _ => {
                let (mut seen, mut expected) = (Vec::new(), part.to_vec());
                map.visit(range, |&value| seen.push(value));
                seen.dedup();
                expected.dedup();
                assert_eq!(seen, expected);
            }
        }
    }
}
