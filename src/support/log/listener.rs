//! Passes warnings on to whoever is waiting for a command to end, since they may say why it does not.

use std::fmt::Debug;
use std::sync::Mutex;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

type Listener = Box<dyn Fn(&str) + Send>;

static LISTENER: Mutex<Option<Listener>> = Mutex::new(None);

/// Has `listener` told of each warning from now on, besides the log.
pub fn listen(listener: impl Fn(&str) + Send + 'static) {
    LISTENER.lock().expect("a panic aborts").replace(Box::new(listener));
}

/// The same, in a process that has no log.
pub fn only_listen(listener: impl Fn(&str) + Send + 'static) {
    tracing_subscriber::fmt().with_writer(std::io::sink).with_max_level(Level::WARN).finish().with(Warnings).init();
    listen(listener);
}

/// Ends that.
pub fn stop_listening() {
    LISTENER.lock().expect("a panic aborts").take();
}

/// Passes on a warning that another process has logged.
pub fn relay(warning: &str) {
    LISTENER.lock().expect("a panic aborts").iter().for_each(|listener| listener(warning));
}

pub(super) struct Warnings;

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() == Level::WARN {
            event.record(&mut |_: &Field, message: &dyn Debug| relay(&format!("{message:?}")));
        }
    }
}
