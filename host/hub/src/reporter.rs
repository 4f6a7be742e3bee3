//! The trait through which this crate reports to the user.

use fthost_protocol::Event;

/// Receives what the user should see of a download: its progress and its notices.
pub trait Reporter: Sync {
    /// Passes on one event.
    fn event(&self, event: Event);

    /// Passes on a message for the user that is not an error.
    fn notice(&self, text: String) {
        self.event(Event::Notice(text));
    }
}
