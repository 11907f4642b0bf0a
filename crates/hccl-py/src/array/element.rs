//! The elements that arrays have, in terms of those that calls take.

use std::fmt;

use hccl::{DataType, Reduction};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

const REDUCTIONS: [(&str, Reduction); 8] = [
    ("sum", Reduction::Sum),
    ("prod", Reduction::Product),
    ("min", Reduction::Min),
    ("max", Reduction::Max),
    ("avg", Reduction::Average),
    ("band", Reduction::And),
    ("bor", Reduction::Or),
    ("bxor", Reduction::Xor),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Signed,
    Unsigned,
    Float,
    Brain,
    Complex,
    Bool,
    /// Floats of 8 bits or fewer, by their type code in DLPack.
    Minifloat(u8),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Element {
    kind: Kind,
    pub scalar: DataType,
}

impl Element {
    pub(super) const BYTE: Self = Self { kind: Kind::Unsigned, scalar: DataType::U8 };

    pub(super) fn of(kind: Kind, bytes: usize) -> Option<Self> {
        use Kind::*;
        let scalar = match (kind, bytes) {
            (Signed, 1) => DataType::I8,
            (Signed, 2) => DataType::I16,
            (Signed, 4) => DataType::I32,
            (Signed, 8) => DataType::I64,
            (Minifloat(10), 1) => DataType::F8E4M3,
            (Minifloat(11), 1) => DataType::F8E4M3Fnuz,
            (Minifloat(12), 1) => DataType::F8E5M2,
            (Minifloat(13), 1) => DataType::F8E5M2Fnuz,
            (Minifloat(14), 1) => DataType::F8E8M0,
            (Unsigned | Bool | Minifloat(_), 1) => DataType::U8,
            (Unsigned, 2) => DataType::U16,
            (Unsigned, 4) => DataType::U32,
            (Unsigned, 8) => DataType::U64,
            (Brain, 2) => DataType::Bf16,
            (Float, 2) | (Complex, 4) => DataType::F16,
            (Float, 4) | (Complex, 8) => DataType::F32,
            (Float, 8) | (Complex, 16) => DataType::F64,
            _ => return None,
        };
        Some(Self { kind, scalar })
    }

    pub(super) fn is_complex(self) -> bool {
        self.kind == Kind::Complex
    }

    /// How many scalars one element is.
    pub(super) fn scalars(self) -> usize {
        if self.is_complex() { 2 } else { 1 }
    }

    pub(super) fn size(self) -> usize {
        self.scalar.size() * self.scalars()
    }

    /// Counts of elements, as counts of scalars.
    pub fn scale(self, mut counts: Vec<usize>) -> Vec<usize> {
        counts.iter_mut().for_each(|count| *count = count.saturating_mul(self.scalars()));
        counts
    }

    /// What the reduction with this `name` does to the scalars.
    pub fn reduction(self, name: &str) -> PyResult<Reduction> {
        use Reduction::*;
        let Some(&(_, asked)) = REDUCTIONS.iter().find(|(known, _)| *known == name) else {
            let names = REDUCTIONS.map(|(name, _)| name).join(", ");
            return Err(PyValueError::new_err(format!("op is {name:?}; use one of {names}")));
        };
        match (self.kind, asked) {
            (Kind::Bool, Sum | Max | Or) => Ok(Max),
            (Kind::Bool, Product | Min | And) => Ok(Min),
            (Kind::Bool, Xor) | (Kind::Complex, Sum | Average) => Ok(asked),
            (Kind::Signed | Kind::Unsigned | Kind::Float | Kind::Brain, _)
                if asked.applies_to(self.scalar) =>
            {
                Ok(asked)
            }
            (Kind::Minifloat(_), _)
                if self.scalar != DataType::U8 && asked.applies_to(self.scalar) =>
            {
                Ok(asked)
            }
            _ => Err(PyTypeError::new_err(format!(
                "the reduction {name} does not apply to {self}; convert the data first"
            ))),
        }
    }

    /// Eight bytes of the scalar that a [`reduction`](Self::reduction) of no values gives.
    pub fn identity(self, reduction: Reduction) -> u64 {
        use Reduction::*;
        let all_bits = u64::MAX >> 64_usize.saturating_sub(8 * self.scalar.size());
        let sign = all_bits - (all_bits >> 1);
        let float = |one, infinity| (one, infinity | sign, infinity);
        let (one, least, greatest) = match (self.kind, self.scalar) {
            // It has no infinity, so its largest number stands in.
            (_, DataType::F8E4M3) => float(0x38, 0x7e),
            (_, DataType::F8E5M2) => float(0x3c, 0x7c),
            (_, DataType::F16) => float(0x3c00, 0x7c00),
            (_, DataType::Bf16) => float(0x3f80, 0x7f80),
            (_, DataType::F32) => float(1_f32.to_bits().into(), f32::INFINITY.to_bits().into()),
            (_, DataType::F64) => float(1_f64.to_bits(), f64::INFINITY.to_bits()),
            (Kind::Signed, _) => (1, sign, sign - 1),
            (Kind::Bool, _) => (1, 0, 1),
            _ => (1, 0, all_bits),
        };
        let scalar = match reduction {
            Product => one,
            Min => greatest,
            Max => least,
            And => all_bits,
            _ => 0,
        };
        scalar * (u64::MAX / all_bits)
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = match self.kind {
            Kind::Signed => "int",
            Kind::Unsigned => "uint",
            Kind::Float => "float",
            Kind::Brain => "bfloat",
            Kind::Complex => "complex",
            Kind::Bool => return f.write_str("bool"),
            Kind::Minifloat(code) if self.scalar == DataType::U8 => {
                return write!(f, "floats of the DLPack type {code}");
            }
            Kind::Minifloat(_) => return self.scalar.fmt(f),
        };
        write!(f, "{family}{}", 8 * self.size())
    }
}
