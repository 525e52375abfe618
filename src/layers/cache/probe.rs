//! Where the simulation reaches into the cache: to plant a bug that it must then find, and to kill the process between
//! two stores to the file of dirty pages. Outside tests all of this compiles to nothing.

/// A mistake that a cache could make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// A flush waits only for batches that have not been sent.
    FlushSkipsWritesInFlight,
    /// A batch that lands also cleans what has been written to its pages since.
    LandingCleansNewerVersions,
    /// A read that a write has overtaken is kept.
    StaleFill,
    /// A page's old slot is freed before its new one is published.
    SlotFreedTooEarly,
}

#[cfg(test)]
thread_local! {
    pub static PLANTED: std::cell::Cell<Option<Bug>> = None.into();
    pub static BEFORE_STORE: std::cell::RefCell<Option<Box<dyn Fn()>>> = None.into();
}

#[cfg(test)]
pub(super) fn is_planted(bug: Bug) -> bool {
    PLANTED.get() == Some(bug)
}

#[cfg(not(test))]
pub(super) const fn is_planted(_: Bug) -> bool {
    false
}

pub(super) fn before_store() {
    #[cfg(test)]
    BEFORE_STORE.with_borrow(|hook| hook.iter().for_each(|hook| hook()));
}
