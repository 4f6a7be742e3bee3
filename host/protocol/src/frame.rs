//! Framing on a worker's standard input and output: a little-endian `u32` length, then JSON.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest frame body. A sequence of the largest `cutoff_len` fits, with its weights.
const MAX_BODY: usize = 32 << 20;

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message)?;
    let header = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX).to_le_bytes();
    frame[..4].copy_from_slice(&header);
    body_len(header).map(|_| frame)
}

/// The length of the body that follows `header`.
pub fn body_len(header: [u8; 4]) -> io::Result<usize> {
    match u32::from_le_bytes(header) as usize {
        len @ ..=MAX_BODY => Ok(len),
        len => Err(io::Error::new(io::ErrorKind::InvalidData, format!("a frame of {len} bytes is too long"))),
    }
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    Ok(serde_json::from_slice(body)?)
}

/// Blocks until a whole frame has arrived.
pub fn read<T: DeserializeOwned>(input: &mut impl Read) -> io::Result<T> {
    let mut header = [0; 4];
    input.read_exact(&mut header)?;
    let mut body = vec![0; body_len(header)?];
    input.read_exact(&mut body)?;
    decode(&body)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn a_message_survives_the_pipe() {
        let sent = Error::failed("diverged", "step 3:\n\"nan\"");
        assert_eq!(read::<Error>(&mut &encode(&sent).unwrap()[..]).unwrap(), sent);
    }

    #[test]
    fn stray_text_is_refused_without_allocating_for_it() {
        let error = read::<Error>(&mut &b"warning: a library printed this"[..]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
