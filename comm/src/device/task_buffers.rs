//! The buffers of a task that has several.

use std::marker::PhantomData;

use super::host::{Batch, CpuStream, Memory, View, ViewMut, Writing, run_task};
use super::{HostBuffer, HostSlice, HostSliceMut};
use crate::types::{Element, Result};

/// What [`Stream::launch_on`](crate::Stream::launch_on) takes: a reference to a [`HostBuffer`] or
/// to a slice of one, or a `Vec` or a tuple of up to six of these. The trait is sealed.
///
/// The task gets the same shape, with `&[T]` for each shared reference and `&mut [T]` for each
/// mutable one.
pub trait TaskBuffers: Listable {}

impl<B: Listable> TaskBuffers for B {}

pub trait Listable {
    #[doc(hidden)]
    type Shape: BufferShape;

    #[doc(hidden)]
    fn list<'a>(self, views: &mut Vec<AnyView<'a>>) -> Result<Self::Shape>
    where
        Self: 'a;
}

pub enum AnyView<'a> {
    Shared(View<'a>),
    Exclusive(ViewMut<'a>),
}

/// What is left of the buffers' types without their borrows, so that a queued task can hold it.
pub trait BufferShape: Send + 'static {
    type Elements<'m>;

    /// Takes the bytes of the buffers, in the order in which they were listed.
    fn lend<'m>(self, memories: &mut std::vec::IntoIter<Memory<'m>>) -> Self::Elements<'m>;
}

pub struct Read<T>(PhantomData<T>);
pub struct Written<T>(PhantomData<T>);

impl<T: Element> BufferShape for Read<T> {
    type Elements<'m> = &'m [T];

    fn lend<'m>(self, memories: &mut std::vec::IntoIter<Memory<'m>>) -> &'m [T] {
        bytemuck::cast_slice(memories.next().and_then(|memory| memory.0).expect("it was listed"))
    }
}

impl<T: Element> BufferShape for Written<T> {
    type Elements<'m> = &'m mut [T];

    fn lend<'m>(self, memories: &mut std::vec::IntoIter<Memory<'m>>) -> &'m mut [T] {
        bytemuck::cast_slice_mut(memories.next().expect("it was listed").1)
    }
}

macro_rules! references {
    ($($ty:ty: $shape:ident, $view:ident as $kind:ident;)*) => {$(
        impl<T: Element> Listable for $ty {
            type Shape = $shape<T>;

            fn list<'a>(self, views: &mut Vec<AnyView<'a>>) -> Result<Self::Shape> where Self: 'a {
                views.push(AnyView::$kind(self.$view()?));
                Ok($shape(PhantomData))
            }
        }
    )*};
}
references! {
    &HostBuffer<T>: Read, view as Shared;
    &HostSlice<'_, T>: Read, view as Shared;
    &HostSliceMut<'_, T>: Read, view as Shared;
    &mut HostBuffer<T>: Written, view_mut as Exclusive;
    &mut HostSliceMut<'_, T>: Written, view_mut as Exclusive;
}

impl<B: Listable> Listable for Vec<B> {
    type Shape = Vec<B::Shape>;

    fn list<'a>(self, views: &mut Vec<AnyView<'a>>) -> Result<Self::Shape>
    where
        Self: 'a,
    {
        self.into_iter().map(|buffers| buffers.list(views)).collect()
    }
}

impl<S: BufferShape> BufferShape for Vec<S> {
    type Elements<'m> = Vec<S::Elements<'m>>;

    fn lend<'m>(self, memories: &mut std::vec::IntoIter<Memory<'m>>) -> Self::Elements<'m> {
        self.into_iter().map(|shape| shape.lend(memories)).collect()
    }
}

macro_rules! tuples {
    ($(($($ty:ident $index:tt),*))*) => {$(
        impl<$($ty: Listable),*> Listable for ($($ty,)*) {
            type Shape = ($($ty::Shape,)*);

            fn list<'a>(self, views: &mut Vec<AnyView<'a>>) -> Result<Self::Shape> where Self: 'a {
                Ok(($(self.$index.list(views)?,)*))
            }
        }

        impl<$($ty: BufferShape),*> BufferShape for ($($ty,)*) {
            type Elements<'m> = ($($ty::Elements<'m>,)*);

            fn lend<'m>(self, memories: &mut std::vec::IntoIter<Memory<'m>>) -> Self::Elements<'m> {
                ($(self.$index.lend(memories),)*)
            }
        }
    )*};
}
tuples! {
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}

pub(super) fn launch<S: BufferShape>(
    stream: &CpuStream,
    views: Vec<AnyView<'_>>,
    shape: S,
    task: impl FnOnce(S::Elements<'_>) + Send + 'static,
) -> Result<()> {
    let (mut batch, count) = (Batch::default(), views.len());
    for (index, view) in views.into_iter().enumerate() {
        match view {
            AnyView::Shared(view) => batch.add_source(index, view),
            AnyView::Exclusive(view) => batch.add_target(index, view, Writing::Update),
        }
    }
    batch.enqueue(stream, None, move |access| {
        let mut memories: Vec<_> = std::iter::repeat_with(Memory::default).take(count).collect();
        access.lend(&mut memories, |memory| memory)?;
        run_task(|| task(shape.lend(&mut memories.into_iter())))
    })
}
