//! Gathers what each layer tells of itself.

use std::rc::Rc;
use std::time::Instant;

use super::Stack;
use crate::disk::Disk;
use crate::layers::stats::Sample;
use crate::support::spec::Spec;

impl Stack {
    /// What names the command that would make the image faster, for as long as there is one.
    pub fn adviser(&self, spec: &Spec) -> impl Fn() -> Option<String> + use<> {
        let image = self.image.clone();
        let could_gain =
            self.format_2_header().is_some() && self.cache.is_automatic() && !self.cache.geometry().read_only;
        let quoted = shlex::try_quote(&spec.to_string()).map(String::from).ok().filter(|_| could_gain);
        move || {
            let spec = quoted.as_ref().filter(|_| image.coordinator().lock_state() == "none")?;
            Some(format!(
                "the image has no lock, so it gets neither write-back nor a read cache; if one node writes to it at a \
                 time, run `rbd feature enable {spec} exclusive-lock`"
            ))
        }
    }

    /// What takes samples from now on, also while the stack is closing. It does not keep a key in memory.
    pub fn sampler(&self, spec: &Spec, address: Option<String>) -> impl Fn() -> Sample + use<> {
        let (image, cache, requests) = (self.image.clone(), self.cache.clone(), self.requests.clone());
        let throttle = self.throttle.as_ref().map(|(throttle, _)| Rc::downgrade(throttle));
        let (name, server, began) = (spec.to_string(), self.client.instance, Instant::now());
        let advice = self.adviser(spec);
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
            fenced: cache.is_fenced(),
            advice: advice(),
            last_error: requests.last_error().map(|error| error.to_string()),
        }
    }
}
