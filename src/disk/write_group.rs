//! Marks the writes that a flush will wait for together, so that a store may report their ends together too.
//!
//! The mark belongs to the task, and so passes through layers that have no use for it. It is a hint: it changes when a
//! write's result is seen, and never the result.

tokio::task_local! {
    static IS_GROUPED: bool;
}

/// Runs `write`. If it `is_grouped`, it may return as late as the other grouped writes that have begun by then.
pub fn with_grouping<F: Future>(is_grouped: bool, write: F) -> impl Future<Output = F::Output> {
    IS_GROUPED.scope(is_grouped, write)
}

/// Whether the caller is part of a grouped write.
pub fn is_grouped() -> bool {
    IS_GROUPED.try_get().unwrap_or(false)
}
