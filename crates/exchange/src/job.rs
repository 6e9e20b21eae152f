//! Work that goes on beside the database's: encoding the last blob, or decoding the next.

use std::thread::JoinHandle;

/// A thread costs more than changes of this weight do.
const WORTH_A_THREAD: usize = 200_000;

pub enum Job<T> {
    Done(T),
    Running(JoinHandle<T>),
}

impl<T: Send + 'static> Job<T> {
    pub fn start(weight: usize, work: impl FnOnce() -> T + Send + 'static) -> Self {
        if weight < WORTH_A_THREAD { Self::Done(work()) } else { Self::Running(std::thread::spawn(work)) }
    }

    pub fn finish(self) -> T {
        match self {
            Self::Done(result) => result,
            Self::Running(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        }
    }
}
