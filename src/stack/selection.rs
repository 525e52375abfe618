//! Which images the clients of a server may reach, and by which names.

use crate::support::spec::Spec;

/// The exports of a server that has more than one.
pub enum ExportSelection {
    /// These images and snapshots, and the pool that a name without one means.
    Specs(Vec<Spec>, String),
    /// The images in this pool and namespace, and their snapshots.
    Pool(String, String),
}

impl ExportSelection {
    /// What a client means by `name`, if it may reach that.
    pub(super) fn resolve(&self, name: &str) -> Option<Spec> {
        let mut spec: Spec = name.parse().ok()?;
        let (pool, namespace) = match self {
            Self::Specs(_, default_pool) => (default_pool, ""),
            Self::Pool(pool, namespace) => (pool, &**namespace),
        };
        if spec.pool.is_empty() {
            (spec.pool, spec.namespace) = (pool.clone(), namespace.into());
        }
        let is_selected = match self {
            Self::Specs(specs, _) => specs.contains(&spec),
            Self::Pool(..) => spec.pool == *pool && spec.namespace == namespace,
        };
        is_selected.then_some(spec)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_reaches_only_what_was_named() {
        let specs = ["rbd/a", "other/b@s"].map(|spec| spec.parse().unwrap());
        let (specs, pool) =
            (ExportSelection::Specs(specs.into(), "rbd".into()), ExportSelection::Pool("p".into(), "n".into()));
        let reached = |selection: &ExportSelection, names: &str| -> Vec<String> {
            names.split(' ').filter_map(|name| selection.resolve(name)).map(|spec| spec.to_string()).collect()
        };
        let names = " a rbd/a a@s other/a rbd/n/a b@s other/b other/b@s other/b@t /a";
        assert_eq!(reached(&specs, names), ["rbd/a", "rbd/a", "other/b@s"]);
        assert_eq!(reached(&pool, " a p/n/a@s p/a n/a p//a q/n/a p/m/a p/n/../a p/n/a\0"), ["p/n/a", "p/n/a@s"]);
    }
}
