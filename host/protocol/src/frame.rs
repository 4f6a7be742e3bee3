//! Framing on a worker's standard input and output: a little-endian `u32` length, then JSON. If the length's top bit is
//! set, the body is little-endian f32 instead.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest frame body. A sequence of the largest `cutoff_len` fits, with its weights.
const MAX_BODY_BYTES: usize = 32 << 20;
const F32_BODY_FLAG: u32 = 1 << 31;

pub trait Message: Serialize + DeserializeOwned {
    fn f32_bytes(&self) -> Option<&[u8]>;
    fn from_f32_bytes(bytes: Vec<u8>) -> Self;
}

pub fn encode(message: &impl Message) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    match message.f32_bytes() {
        Some(bytes) => frame.extend(bytes),
        None => serde_json::to_writer(&mut frame, message)?,
    }
    let header =
        (check_body_len(frame.len() - 4)? as u32 | message.f32_bytes().map_or(0, |_| F32_BODY_FLAG)).to_le_bytes();
    frame[..4].copy_from_slice(&header);
    Ok(frame)
}

fn check_body_len(len: usize) -> io::Result<usize> {
    match len {
        ..=MAX_BODY_BYTES => Ok(len),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, format!("a frame of {len} bytes is too long"))),
    }
}

/// The length of the body that follows `header`.
pub fn body_len(header: [u8; 4]) -> io::Result<usize> {
    check_body_len((u32::from_le_bytes(header) & !F32_BODY_FLAG) as usize)
}

pub fn decode<T: Message>(header: [u8; 4], body: Vec<u8>) -> io::Result<T> {
    if u32::from_le_bytes(header) & F32_BODY_FLAG == 0 {
        Ok(serde_json::from_slice(&body)?)
    } else {
        Ok(T::from_f32_bytes(body))
    }
}

/// Blocks until a whole frame has arrived.
pub fn read<T: Message>(input: &mut impl Read) -> io::Result<T> {
    let mut header = [0; 4];
    input.read_exact(&mut header)?;
    let mut body = vec![0; body_len(header)?];
    input.read_exact(&mut body)?;
    decode(header, body)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FromWorker;
    use fthost_types::{Error, Reason};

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
