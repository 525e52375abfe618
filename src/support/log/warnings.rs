//! Passes warnings on to whoever is waiting for a command to end, since they may say why it does not.

use std::fmt::Debug;
use std::sync::Mutex;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

type WarningCallback = Box<dyn Fn(&str) + Send>;

static CALLBACK: Mutex<Option<WarningCallback>> = Mutex::new(None);

/// Calls `callback` with each warning from now on. The log still gets them too.
pub fn listen(callback: impl Fn(&str) + Send + 'static) {
    CALLBACK.lock().expect("a panic aborts").replace(Box::new(callback));
}

/// Like [`listen`], for a process that has no log.
pub fn only_listen(callback: impl Fn(&str) + Send + 'static) {
    tracing_subscriber::fmt().with_writer(std::io::sink).with_max_level(Level::WARN).finish().with(Warnings).init();
    listen(callback);
}

/// Removes the callback.
pub fn stop_listening() {
    CALLBACK.lock().expect("a panic aborts").take();
}

/// Passes on a warning that another process has logged.
pub fn forward_warning(warning: &str) {
    CALLBACK.lock().expect("a panic aborts").iter().for_each(|callback| callback(warning));
}

pub(super) struct Warnings;

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() == Level::WARN {
            event.record(&mut |_: &Field, message: &dyn Debug| forward_warning(&format!("{message:?}")));
        }
    }
}
