//! Children that a rank forks, without `exec`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::job::DEADLINE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spawn {
    Fork,
    /// The bare system call, which runs no handlers. The child must not allocate.
    Clone,
}

pub struct Child(pub libc::pid_t);

impl Child {
    /// A child that runs `body` and exits, or else is ended at the deadline.
    pub fn start(how: Spawn, body: impl FnOnce()) -> Self {
        // SAFETY: the child has a copy of this stack, and never returns from here.
        unsafe {
            let id = match how {
                Spawn::Fork => libc::fork(),
                Spawn::Clone => libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as _,
            };
            if id == 0 {
                libc::alarm(DEADLINE.as_secs() as u32 + 10);
                libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
            }
            assert!(id > 0);
            Self(id)
        }
    }

    /// Its status, as `waitpid` gives it.
    pub fn wait(self) -> i32 {
        let mut status = -1;
        // SAFETY: `status` is a live local.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        status
    }

    #[track_caller]
    pub fn succeeds(self) {
        assert_eq!(self.wait(), 0, "the child's status");
    }
}
