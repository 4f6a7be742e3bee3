use fthost_protocol::Event;

/// Takes what the user should see of a download: its progress and its notices.
pub trait Reporter: Sync {
    fn event(&self, event: Event);

    fn notice(&self, text: String) {
        self.event(Event::Notice(text));
    }
}
