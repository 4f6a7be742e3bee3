//! The wire format of messages on a worker's standard input and output.
//!
//! A frame is a header and a body. The header is the body's length in bytes, as a little-endian `u32`, and the body is
//! JSON. If the header's top bit is set, the body is little-endian f32 values instead, which is how an all-reduce
//! travels.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest frame body. It holds a pair or a rollout of the largest `cutoff_len`, with all its numbers.
const MAX_BODY_BYTES: usize = 64 << 20;
/// The bit of the header that marks a body of f32 values.
const F32_BODY_FLAG: u32 = 1 << 31;
const HEADER_BYTES: usize = 4;

/// A type that frames can carry.
pub trait Message: Serialize + DeserializeOwned {
    /// Returns the body of a message that travels as raw f32 values, or `None` for one that travels as JSON.
    fn f32_bytes(&self) -> Option<&[u8]>;

    /// Creates the message for a body of raw f32 values.
    fn from_f32_bytes(bytes: Vec<u8>) -> Self;
}

/// Returns the whole frame for `message`, header included.
pub fn encode(message: &impl Message) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; HEADER_BYTES];
    let flag = if let Some(bytes) = message.f32_bytes() {
        frame.extend(bytes);
        F32_BODY_FLAG
    } else {
        serde_json::to_writer(&mut frame, message)?;
        0
    };
    let len = frame.len() - HEADER_BYTES;
    check_body_len(len)?;
    let header = len as u32 | flag;
    frame[..HEADER_BYTES].copy_from_slice(&header.to_le_bytes());
    Ok(frame)
}

fn check_body_len(len: usize) -> io::Result<()> {
    if len > MAX_BODY_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a frame of {len} bytes is too long")));
    }
    Ok(())
}

/// Returns the length in bytes of the body that follows `header`. A length above the limit is an error.
pub fn body_len(header: [u8; HEADER_BYTES]) -> io::Result<usize> {
    let len = (u32::from_le_bytes(header) & !F32_BODY_FLAG) as usize;
    check_body_len(len)?;
    Ok(len)
}

/// Returns the message in the frame with this `header` and `body`.
pub fn decode<T: Message>(header: [u8; HEADER_BYTES], body: Vec<u8>) -> io::Result<T> {
    let is_json = u32::from_le_bytes(header) & F32_BODY_FLAG == 0;
    if is_json { Ok(serde_json::from_slice(&body)?) } else { Ok(T::from_f32_bytes(body)) }
}

/// Reads one message, and blocks until its whole frame has arrived.
pub fn read<T: Message>(input: &mut impl Read) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    input.read_exact(&mut header)?;
    let mut body = vec![0; body_len(header)?];
    input.read_exact(&mut body)?;
    decode(header, body)
}

#[cfg(test)]
mod tests {
    use fthost_types::{Error, Reason};

    use super::*;
    use crate::FromWorker;

    #[test]
    fn messages_survive_the_pipe() {
        let error = Error::failed(Reason::Diverged, "step 3:\n\"nan\"");
        for sent in [FromWorker::Failed(error), FromWorker::AllReduce(vec![0, 0, 0xc0, 0xff])] {
            let received: FromWorker = read(&mut &encode(&sent).unwrap()[..]).unwrap();
            assert_eq!(format!("{received:?}"), format!("{sent:?}"));
        }
    }

    #[test]
    fn stray_text_is_refused_without_allocating_for_it() {
        let error = read::<FromWorker>(&mut &b"warning: a library printed this"[..]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
