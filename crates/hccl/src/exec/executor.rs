//! The one executor. It decides the order of a call's work, and a [`Backend`] does that work.
//!
//! A call's stages run once for each chunk of its data. That keeps what one stage writes in the
//! cache for the next, and bounds the scratch and staging memory whatever the call's size.

use crate::base::Result;

/// First its tasks in order, and then its folds in any order.
#[derive(Debug)]
pub(super) struct Stage<T, F> {
    pub tasks: Vec<T>,
    /// Whether a fold overwrites something that an earlier stage lent.
    pub awaits_loans: bool,
    pub folds: Vec<F>,
}

pub(super) type StageOf<B> = Stage<<B as Backend>::Task, <B as Backend>::Fold>;

/// Where the work is done. No method blocks: one that answers `false` is called again later.
pub(super) trait Backend {
    /// A send, or a step of a custom operator.
    type Task;
    type Fold;
    type Error;

    fn run(&mut self, task: &Self::Task, chunk: usize) -> Result<bool, Self::Error>;

    /// Whether the folds may begin. It is asked before each attempt at them.
    fn before_folds(&mut self, _: &StageOf<Self>, _chunk: usize) -> Result<bool, Self::Error> {
        Ok(true)
    }

    fn fold(&mut self, fold: &Self::Fold, chunk: usize) -> Result<bool, Self::Error>;

    fn after_folds(&mut self, _: &StageOf<Self>, _chunk: usize) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Whether the next chunk may begin or, after the last, the call end.
    fn end_chunk(&mut self, _chunk: usize) -> Result<bool, Self::Error> {
        Ok(true)
    }
}

/// How far a call has got: its chunk and stage, and how many tasks and folds of that it has passed.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub chunk: usize,
    stage: usize,
    pub tasks: usize,
    folds: usize,
}

impl Cursor {
    /// Does what can be done now, and tells whether the call is over.
    #[inline(always)]
    pub fn run<B: Backend>(
        &mut self,
        backend: &mut B,
        (stages, chunks): (&[StageOf<B>], usize),
        mut put_off: Option<&mut Vec<usize>>,
    ) -> Result<bool, B::Error> {
        while self.chunk < chunks {
            while let Some(stage) = stages.get(self.stage) {
                if !self.run_stage(backend, stage, put_off.as_deref_mut())? {
                    return Ok(false);
                }
                *self = Self { chunk: self.chunk, stage: self.stage + 1, ..Self::default() };
            }
            if !backend.end_chunk(self.chunk)? {
                return Ok(false);
            }
            *self = Self { chunk: self.chunk + 1, ..Self::default() };
        }
        Ok(true)
    }

    /// Tells whether the stage is over. A fold that is not ready holds up the rest, unless there is
    /// a list of those that have been `put_off`.
    #[inline(always)]
    pub fn run_stage<B: Backend>(
        &mut self,
        backend: &mut B,
        stage: &StageOf<B>,
        put_off: Option<&mut Vec<usize>>,
    ) -> Result<bool, B::Error> {
        while let Some(task) = stage.tasks.get(self.tasks) {
            if !backend.run(task, self.chunk)? {
                return Ok(false);
            }
            self.tasks += 1;
        }
        if !backend.before_folds(stage, self.chunk)? {
            return Ok(false);
        }
        match put_off.filter(|_| stage.folds.len() > 1) {
            Some(put_off) => {
                put_off.extend(self.folds..stage.folds.len());
                self.folds = stage.folds.len();
                let mut outcome = Ok(false);
                put_off.retain(|&index| {
                    if outcome.is_ok() {
                        outcome = backend.fold(&stage.folds[index], self.chunk);
                    }
                    !matches!(outcome, Ok(true))
                });
                if outcome.map(|_| !put_off.is_empty())? {
                    return Ok(false);
                }
            }
            None => {
                while let Some(fold) = stage.folds.get(self.folds) {
                    if !backend.fold(fold, self.chunk)? {
                        return Ok(false);
                    }
                    self.folds += 1;
                }
            }
        }
        backend.after_folds(stage, self.chunk).map(|()| true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Refuses each thing in `unready` once, and notes what it does.
    struct Recorder {
        unready: Vec<&'static str>,
        done: Vec<String>,
    }

    impl Backend for Recorder {
        type Task = &'static str;
        type Fold = &'static str;
        type Error = ();

        fn run(&mut self, task: &Self::Task, chunk: usize) -> Result<bool, ()> {
            let is_ready = self.unready.extract_if(.., |it| it == task).next().is_none();
            self.done.extend(is_ready.then(|| format!("{task}{chunk}")));
            Ok(is_ready)
        }

        fn fold(&mut self, fold: &Self::Fold, chunk: usize) -> Result<bool, ()> {
            self.run(fold, chunk)
        }
    }

    #[test]
    fn all_is_done_once_for_each_chunk_and_only_folds_overtake() {
        let stage = |tasks, folds| Stage { tasks, awaits_loans: false, folds };
        let stages = [stage(vec!["s", "t"], vec!["f", "g"]), stage(vec!["u"], vec![])];
        for (mut put_off, folds) in [(Some(Vec::new()), "g0 f0"), (None, "f0 g0")] {
            let mut backend = Recorder { unready: vec!["s", "f", "u"], done: Vec::new() };
            let mut cursor = Cursor::default();
            let run = |_| cursor.run(&mut backend, (&stages, 2), put_off.as_mut()).unwrap();
            assert_eq!([(); 4].map(run), [false, false, false, true]);
            assert_eq!(backend.done.join(" "), format!("s0 t0 {folds} u0 s1 t1 f1 g1 u1"));
        }
    }
}
