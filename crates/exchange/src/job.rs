//! Work that goes on beside the database's: encoding the last blob, or decoding the next.

use std::thread::JoinHandle;

/// A thread costs more than this many rows do.
const WORTH_A_THREAD: usize = 1000;

pub enum Job<T> {
    Done(T),
    Running(JoinHandle<T>),
}

impl<T: Send + 'static> Job<T> {
    pub fn start(rows: usize, work: impl FnOnce() -> T + Send + 'static) -> Self {
        if rows < WORTH_A_THREAD { Self::Done(work()) } else { Self::Running(std::thread::spawn(work)) }
    }

    pub fn finish(self) -> T {
        match self {
            Self::Done(result) => result,
            Self::Running(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        }
    }
}
