//! How the caller follows a run.

pub trait Observer {
    /// A phase of `total` rows or bytes begins, and the one before it has ended. A total of 0 is not known.
    fn start(&self, _phase: &'static str, _total: usize) {}

    fn advance(&self, _amount: usize) {}

    /// A named point on either side of a commit. Tests fail or edit here.
    fn reached(&self, _point: &'static str) -> anyhow::Result<()> {
        Ok(())
    }
}

pub struct Unobserved;

impl Observer for Unobserved {}
