//! Adapts async HTTP bodies to blocking readers and writers, for threads that may block.

use std::io::{self, BufWriter, Read, Write};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

/// Returns a blocking reader of `body`.
pub fn reader<E: std::error::Error + Send + Sync + 'static>(
    body: impl Stream<Item = Result<Bytes, E>> + Unpin,
) -> impl Read {
    SyncIoBridge::new(StreamReader::new(body.map_err(io::Error::other)))
}

/// Makes the request's body yield once before it ends.
///
/// This works around multer, the multipart parser. It takes a form for truncated if the whole form and the end of the
/// stream arrive just after a first poll that found nothing.
pub async fn yield_before_end(request: Request) -> Request {
    let yield_once = stream::once(tokio::task::yield_now()).flat_map(|()| stream::empty());
    request.map(|body| Body::from_stream(body.into_data_stream().chain(yield_once)))
}

/// A writer that sends each write through a channel, and blocks while the channel is full.
struct ChannelWriter<'a>(&'a mpsc::Sender<io::Result<Bytes>>);

impl Write for ChannelWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes))) {
            Ok(()) => Ok(bytes.len()),
            Err(_) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `write` on a thread of its own, and returns what it writes as a stream, with backpressure.
///
/// If `write` fails, its error is the stream's last item, so that no reader mistakes a part for the whole.
pub fn stream_from_writer(
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    let (sender, mut receiver) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(1 << 16, ChannelWriter(&sender));
        if let Err(cause) = write(&mut out).and_then(|()| out.flush()) {
            let _ = sender.blocking_send(Err(cause));
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context))
}
