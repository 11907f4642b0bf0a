//! The memory that an operation works on, in all the forms that callers have it.

use std::marker::PhantomData;
use std::sync::Arc;

use crate::buffer::{ReadGuard, WriteGuard};
use crate::error::{Error, Result};
use crate::storage::Storage;
use crate::{DataType, Element, Stream};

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

/// One buffer of a call.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'a> {
    pub start: *mut u8,
    /// In elements. Raw memory is as long as it needs to be.
    pub len: usize,
    /// What a queued call must keep alive and keep the host away from.
    pub storage: Option<&'a Arc<Storage>>,
}

impl Memory<'_> {
    pub const NONE: Self = Self { start: std::ptr::null_mut(), len: 0, storage: None };

    fn of<T>(elements: *const [T]) -> Self {
        Self { start: elements.cast_mut().cast(), len: elements.len(), storage: None }
    }
}

/// Checks raw memory against the end of its allocation, if this library made that.
#[inline(always)]
pub(crate) fn check_bounds(name: &str, start: *const u8, bytes: usize) -> Result<()> {
    hcomm::check_bounds(start, bytes).map_err(|room| overrun(name, start, bytes, room))
}

#[cold]
fn overrun(name: &str, start: *const u8, bytes: usize, room: usize) -> Error {
    Error::invalid(match room {
        0 => format!(
            "the {name} buffer, at {start:p}, was freed or unmapped, or lies past the end of its \
             allocation; check the address"
        ),
        _ => format!(
            "the {name} buffer needs {bytes} bytes at {start:p}, but its allocation ends after \
             {room}; check the count, and whether it is in elements or bytes"
        ),
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// Input and output are one buffer.
    InPlace,
    Separate,
    Raw {
        count: usize,
    },
}

/// [`Data`] from [`Stream::with`], [`Stream::with_pair`] or [`Operands::raw`].
#[must_use]
pub struct Operands<'a> {
    pub(crate) data_type: DataType,
    pub(crate) input: Memory<'a>,
    pub(crate) output: Memory<'a>,
    pub(crate) form: Form,
    pub(crate) stream: Option<&'a Stream>,
    borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> Operands<'a> {
    #[inline]
    pub(crate) fn new(
        data_type: DataType,
        (input, output): (Memory<'a>, Memory<'a>),
        form: Form,
        stream: Option<&'a Stream>,
    ) -> Self {
        Self { data_type, input, output, form, stream, borrows: PhantomData }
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
        let memory = |start| Memory { start, len: usize::MAX, storage: None };
        Self::new(
            data_type,
            (memory(input.cast_mut()), memory(output)),
            Form::Raw { count },
            stream,
        )
    }

    /// As [`raw`](Self::raw), for memory whose lengths are known. Each side is a start and a number
    /// of elements, and is checked as a slice would be. Without an `input` the call is in place.
    ///
    /// # Safety
    /// As for [`raw`](Self::raw).
    #[inline]
    #[doc(hidden)]
    pub unsafe fn raw_parts(
        input: Option<(*const u8, usize)>,
        output: (*mut u8, usize),
        data_type: DataType,
        stream: Option<&'a Stream>,
    ) -> Self {
        let memory = |(start, len)| Memory { start, len, storage: None };
        let (from, form) = match input {
            Some((start, len)) => ((start.cast_mut(), len), Form::Separate),
            None => (output, Form::InPlace),
        };
        Self::new(data_type, (memory(from), memory(output)), form, stream)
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
