//! The collectives of the library, on Python's arrays.

use hccl::Blocks;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use super::output::Output;
use super::{Answer, Communicator, Object};
use crate::array::{Arrays, Sides, Template};
use crate::request::Request;

/// Enough for a type and 64 extents whose product an address can count.
const TEMPLATE_BYTES: usize = 256;

/// Without a `root`, every rank gets the result. `out` may be `data`.
#[inline(always)]
pub(super) fn reduce<'py>(
    this: &Communicator,
    (data, out): (Object<'_, 'py>, Option<Object<'_, 'py>>),
    (op, root): (&str, Option<usize>),
    wait: bool,
) -> Answer<'py> {
    let gets_result = root.is_none_or(|root| root == this.rank());
    let out = match gets_result {
        true => Output::or_new(out, || Template::of(data))?,
        false => Output::or_none(out, data.py()),
    };
    let sides = match gets_result {
        true if data.is(out.array()) => Sides::Updates(data),
        true => Sides::Both(data, out.array()),
        false => Sides::OnlyInput(data),
    };
    let arrays = sides.borrow()?;
    let reduction = arrays.element.reduction(op)?;
    let request = this.collective(data.py(), arrays, wait, |world, data| match root {
        Some(root) => world.reduce(data, reduction, root),
        None => world.all_reduce(data, reduction),
    });
    out.answer(request?, wait)
}

pub(super) fn broadcast(
    this: &Communicator,
    data: Object,
    root: usize,
    wait: bool,
) -> PyResult<Request> {
    let sides = if this.rank() == root { Sides::Reads(data) } else { Sides::Fills(data) };
    this.collective(data.py(), sides.borrow()?, wait, |world, data| world.broadcast(data, root))
}

pub(super) fn all_gather<'py>(
    this: &Communicator,
    (data, out): (Object<'_, 'py>, Option<Object<'_, 'py>>),
    counts: Option<Vec<usize>>,
    wait: bool,
) -> Answer<'py> {
    let out = Output::or_new(out, || match &counts {
        Some(counts) => Template::of(data)?.holding(counts),
        None => Ok(Template::of(data)?.joined(this.size())),
    })?;
    let arrays = both(data, &out, counts.is_some())?;
    let counts = counts.map(|counts| arrays.element.scale(counts));
    let request = this.collective(data.py(), arrays, wait, |world, data| match &counts {
        Some(counts) => world.all_gather_v(data, Blocks::packed(counts)),
        None => world.all_gather(data),
    });
    out.answer(request?, wait)
}

pub(super) fn reduce_scatter<'py>(
    this: &Communicator,
    (data, out): (Object<'_, 'py>, Option<Object<'_, 'py>>),
    (op, counts): (&str, Option<Vec<usize>>),
    wait: bool,
) -> Answer<'py> {
    let out = Output::or_new(out, || match &counts {
        Some(counts) => {
            let own = counts.get(this.rank()).copied().unwrap_or(0);
            Template::of(data)?.cut_at(counts)?.holding(&[own])
        }
        None => Template::of(data)?.divided(this.size()),
    })?;
    let arrays = Sides::Both(data, out.array()).borrow()?;
    let reduction = arrays.element.reduction(op)?;
    let counts = counts.map(|counts| arrays.element.scale(counts));
    let request = this.collective(data.py(), arrays, wait, |world, data| match &counts {
        Some(counts) => world.reduce_scatter_v(data, Blocks::packed(counts), reduction),
        None => world.reduce_scatter(data, reduction),
    });
    out.answer(request?, wait)
}

pub(super) fn gather<'py>(
    this: &Communicator,
    (data, out): (Object<'_, 'py>, Option<Object<'_, 'py>>),
    root: usize,
    wait: bool,
) -> Answer<'py> {
    let is_root = this.rank() == root;
    let out = match is_root {
        true => Output::or_new(out, || Ok(Template::of(data)?.joined(this.size())))?,
        false => Output::or_none(out, data.py()),
    };
    let sides = if is_root { Sides::Both(data, out.array()) } else { Sides::OnlyInput(data) };
    let request =
        this.collective(data.py(), sides.borrow()?, wait, |world, data| world.gather(data, root));
    out.answer(request?, wait)
}

pub(super) fn scatter<'py>(
    this: &Communicator,
    (data, out): (Object<'_, 'py>, Option<Object<'_, 'py>>),
    root: usize,
    wait: bool,
) -> Answer<'py> {
    let out = Output::or_new(out, || share_of_root(this, data, root, wait))?;
    let is_root = this.rank() == root;
    let sides =
        if is_root { Sides::Both(data, out.array()) } else { Sides::OnlyOutput(out.array()) };
    let request =
        this.collective(data.py(), sides.borrow()?, wait, |world, data| world.scatter(data, root));
    out.answer(request?, wait)
}

/// Has `root` tell the others what they get of its `data`.
fn share_of_root<'py>(
    this: &Communicator,
    data: Object<'_, 'py>,
    root: usize,
    wait: bool,
) -> PyResult<Template<'py>> {
    this.refuse_in_capture("a scatter that must learn its shape; give out")?;
    if !wait {
        return Err(PyValueError::new_err("a scatter must wait to learn its shape; give out"));
    }
    let mut text = String::new();
    if this.rank() == root {
        text = Template::of(data)?.divided(this.size())?.to_text()?;
        if text.len() > TEMPLATE_BYTES {
            return Err(PyValueError::new_err("data has too many dimensions; give out"));
        }
    }
    let message = PyByteArray::new(data.py(), format!("{text:TEMPLATE_BYTES$}").as_bytes());
    broadcast(this, &message, root, true)?;
    let template = Template::from_text(data.py(), &String::from_utf8_lossy(&message.to_vec()))?;
    template.ok_or_else(|| {
        PyValueError::new_err(format!("rank {root} has sent no shape; make the same call there"))
    })
}

/// `counts` are those that it sends and those that it receives.
pub(super) fn all_to_all<'py>(
    this: &Communicator,
    (data, out): (Object<'_, 'py>, Option<Object<'_, 'py>>),
    counts: (Option<Vec<usize>>, Option<Vec<usize>>),
    wait: bool,
) -> Answer<'py> {
    if counts.0.is_some() != counts.1.is_some() {
        return Err(PyValueError::new_err("give both send_counts and recv_counts, or neither"));
    }
    let counts = counts.0.zip(counts.1);
    let out = Output::or_new(out, || match &counts {
        Some((sent, received)) => Template::of(data)?.cut_at(sent)?.holding(received),
        None => Ok(Template::of(data)?.divided(this.size())?.joined(this.size())),
    })?;
    let arrays = both(data, &out, counts.is_some())?;
    let scale = |counts| arrays.element.scale(counts);
    let counts = counts.map(|(sent, received)| (scale(sent), scale(received)));
    let request = this.collective(data.py(), arrays, wait, |world, data| match &counts {
        Some((sent, received)) => {
            world.all_to_all_v(data, Blocks::packed(sent), Blocks::packed(received))
        }
        None => world.all_to_all(data),
    });
    out.answer(request?, wait)
}

/// The blocks of a call that `has_counts` may end before its output does.
#[inline(always)]
fn both<'py>(data: Object<'_, 'py>, out: &Output<'_, 'py>, has_counts: bool) -> PyResult<Arrays> {
    let mut arrays = Sides::Both(data, out.array()).borrow()?;
    if has_counts {
        arrays.keep_unwritten();
    }
    Ok(arrays)
}
