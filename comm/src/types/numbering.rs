//! The ways to number ranks, as types that cannot be mixed up.
//!
//! A plain `usize` that names a rank is a *world rank*, as in errors and in the manager. The
//! exception is an operation's root or peer, which stays as the caller gave it up to the back end.

use std::marker::PhantomData;
use std::ops::{Deref, Index};
use std::sync::Arc;

macro_rules! numberings {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(pub usize);

        impl<T> Index<$name> for Table<$name, T> {
            type Output = T;

            #[inline]
            fn index(&self, number: $name) -> &T {
                &self.0[number.0]
            }
        }
    )*};
}

numberings! {
    /// A member of a context: what `CommContext::rank` returns.
    ContextRank;
    /// A member among those of its context that are on one node. On a single node it equals the context rank.
    LocalRank;
    /// A rank among all of the job's that are on one node, whatever their contexts.
    SegmentIndex;
    /// A node among those of one context.
    NodeIndex;
}

/// A list that only the numbering `N` can index.
pub(crate) struct Table<N, T>(Arc<[T]>, PhantomData<N>);

impl<N, T> Table<N, T> {
    pub fn new(entries: impl Into<Arc<[T]>>) -> Self {
        Self(entries.into(), PhantomData)
    }
}

impl<N, T> Deref for Table<N, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.0
    }
}
