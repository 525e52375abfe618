//! Gathers what each layer tells of itself.

use std::rc::Rc;
use std::time::Instant;

use super::Stack;
use crate::layers::stats::Sample;
use crate::support::spec::Spec;

impl Stack {
    /// What takes samples from now on, also while the stack is closing. It does not keep a key in memory.
    pub fn sampler(&self, spec: &Spec, address: Option<String>) -> impl Fn() -> Sample + use<> {
        let (image, cache, requests) = (self.image.clone(), self.cache.clone(), self.requests.clone());
        let throttle = self.throttle.as_ref().map(|(throttle, _)| Rc::downgrade(throttle));
        let (name, server, began) = (spec.to_string(), self.client.instance, Instant::now());
        move || Sample {
            image: name.clone(),
            address: address.clone(),
            server,
            seconds: began.elapsed().as_secs_f64(),
            requests: requests.tallies(),
            store: image.meters().tallies(),
            extents: image.meters().extents(),
            cache: cache.status(),
            commit: image.commit_status(),
            commits: requests.commits(),
            lock: Some(image.coordinator().lock_state().into()),
            // The lowest layer that waits is why the others do.
            waiting: (image.stall().or_else(|| image.coordinator().wait_reason()).or_else(|| cache.wait_reason()))
                .or_else(|| throttle.as_ref()?.upgrade()?.wait_reason())
                .filter(|_| !cache.is_fenced()),
            failed: cache.failure().or_else(|| image.failure()),
            last_error: requests.last_error().map(|error| error.to_string()),
        }
    }
}
