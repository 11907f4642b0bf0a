//! The memory that an operation works on, in all the forms that callers have it.

use std::marker::PhantomData;
use std::sync::Arc;

use super::stream::Stream;
use crate::DataType;
use crate::base::{Element, Memory, ReadGuard, WriteGuard};
use crate::call::{Buffers, Form};
use crate::graph::StreamState;

/// A run of elements: a slice, an array, a vector, a boxed slice or a buffer's guard.
pub trait Elements: sealed::Elements {}
impl<S: sealed::Elements + ?Sized> Elements for S {}

/// The memory of one call.
///
/// - `&mut data` is in place. Where input and output differ in length, `data` is the longer one,
///   and this rank's block of it is the shorter.
/// - `(&input, &mut output)` is out of place. A side that this rank does not need may be empty.
/// - `&input` is for a rank that needs no output.
/// - [`Operands`] are buffers on a stream, or raw pointers.
pub trait Data<'a>: sealed::Data<'a> {}
impl<'a, D: sealed::Data<'a>> Data<'a> for D {}

/// [`Data`] that includes somewhere to write.
pub trait DataMut<'a>: Data<'a> {}
impl<'a, S: sealed::ElementsMut + ?Sized> DataMut<'a> for &'a mut S {}
impl<'a, I: ?Sized, O: ?Sized> DataMut<'a> for (&'a I, &'a mut O) where Self: Data<'a> {}
impl<'a> DataMut<'a> for Operands<'a> {}

/// [`Data`] from [`Stream::with`], [`Stream::with_pair`] or [`Operands::raw`].
#[must_use]
pub struct Operands<'a> {
    pub(super) buffers: Buffers<'a>,
    pub(super) target: Option<Target<'a>>,
    borrows: PhantomData<&'a mut [u8]>,
}

/// The stream that a call is queued on.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Host(&'a Arc<StreamState>),
    #[cfg(feature = "cuda")]
    Gpu(&'a crate::sched::gpu::GpuStream),
}

impl Target<'_> {
    pub(super) fn address(self) -> *const () {
        match self {
            Self::Host(stream) => Arc::as_ptr(stream).cast(),
            #[cfg(feature = "cuda")]
            Self::Gpu(stream) => std::ptr::from_ref(stream).cast(),
        }
    }
}

impl<'a> Operands<'a> {
    #[inline]
    pub(crate) fn new(
        data_type: DataType,
        (input, output): (Memory<'a>, Memory<'a>),
        form: Form,
        target: Option<Target<'a>>,
    ) -> Self {
        Self { buffers: Buffers { data_type, input, output, form }, target, borrows: PhantomData }
    }

    /// Memory that Rust does not own. The call is queued on `stream`, or blocks without one.
    ///
    /// `count` is as in HCCL's C interface: the elements of one rank's block where the operation
    /// has blocks, and else of the whole buffer. The uneven all-to-alls ignore it. The call is in
    /// place when the pointers say so. A pointer that this rank does not need may be null.
    /// Operations with one buffer take it as both `input` and `output`.
    ///
    /// # Safety
    /// Until the call has finished, all that it reads is valid and changed by nothing else, and
    /// all that it writes is valid and used by nothing else.
    #[inline]
    pub unsafe fn raw(
        input: *const u8,
        output: *mut u8,
        count: usize,
        data_type: DataType,
        stream: Option<&'a Stream>,
    ) -> Self {
        let memory = (Memory::raw(input.cast_mut()), Memory::raw(output));
        Self::new(data_type, memory, Form::Raw { count }, stream.map(Stream::target))
    }
}

pub(crate) mod sealed {
    use super::*;

    pub trait Elements {
        type Item: Element;
        fn elements(&self) -> &[Self::Item];
    }

    pub trait ElementsMut: Elements {
        fn elements_mut(&mut self) -> &mut [Self::Item];
    }

    macro_rules! elements {
        ($([$($generics:tt)*] $container:ty),*) => {$(
            impl<T: Element, $($generics)*> Elements for $container {
                type Item = T;
                fn elements(&self) -> &[T] {
                    &self[..]
                }
            }
            impl<T: Element, $($generics)*> ElementsMut for $container {
                fn elements_mut(&mut self) -> &mut [T] {
                    &mut self[..]
                }
            }
        )*};
    }
    elements!([] [T], [const N: usize] [T; N], [] Vec<T>, [] Box<[T]>, [] WriteGuard<'_, T>);

    impl<T: Element> Elements for ReadGuard<'_, T> {
        type Item = T;
        fn elements(&self) -> &[T] {
            self
        }
    }

    pub trait Data<'a> {
        fn operands(self) -> Operands<'a>;
    }

    impl<'a> Data<'a> for Operands<'a> {
        #[inline]
        fn operands(self) -> Operands<'a> {
            self
        }
    }

    impl<'a, S: Elements + ?Sized> Data<'a> for &'a S {
        fn operands(self) -> Operands<'a> {
            let memory = (Memory::of(self.elements()), Memory::NONE);
            Operands::new(S::Item::DATA_TYPE, memory, Form::Separate, None)
        }
    }

    impl<'a, S: ElementsMut + ?Sized> Data<'a> for &'a mut S {
        fn operands(self) -> Operands<'a> {
            let memory = Memory::of(&raw mut *self.elements_mut());
            Operands::new(S::Item::DATA_TYPE, (memory, memory), Form::InPlace, None)
        }
    }

    impl<'a, I, O> Data<'a> for (&'a I, &'a mut O)
    where
        I: Elements + ?Sized,
        O: ElementsMut<Item = I::Item> + ?Sized,
    {
        fn operands(self) -> Operands<'a> {
            let (input, output) = (self.0.elements(), &raw mut *self.1.elements_mut());
            let memory = (Memory::of(input), Memory::of(output));
            Operands::new(I::Item::DATA_TYPE, memory, Form::Separate, None)
        }
    }
}
