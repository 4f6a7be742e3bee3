//! HTTP bodies as readers and writers, for threads that may block.

use std::io::{self, BufWriter, Read, Write};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

pub fn reader<E: std::error::Error + Send + Sync + 'static>(
    body: impl Stream<Item = Result<Bytes, E>> + Unpin,
) -> impl Read {
    SyncIoBridge::new(StreamReader::new(body.map_err(io::Error::other)))
}

/// multer takes a form for cut short if all of it, with its end, arrives just after a first look that found nothing.
pub async fn pause_before_end(request: Request) -> Request {
    let pause = stream::once(tokio::task::yield_now()).flat_map(|()| stream::empty());
    request.map(|body| Body::from_stream(body.into_data_stream().chain(pause)))
}

struct ChannelWriter<'a>(&'a mpsc::Sender<io::Result<Bytes>>);

impl Write for ChannelWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map(|()| bytes.len())
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What `write` writes on a thread of its own, as fast as it is taken. A failure is the last item, so no reader takes a part for the whole.
pub fn streamed(
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    let (pieces, mut received) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(1 << 16, ChannelWriter(&pieces));
        if let Err(cause) = write(&mut out).and_then(|()| out.flush()) {
            let _ = pieces.blocking_send(Err(cause));
        }
    });
    stream::poll_fn(move |context| received.poll_recv(context))
}
