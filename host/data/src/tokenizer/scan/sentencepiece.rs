//! Reads the pieces of a SentencePiece `tokenizer.model` as a stream. prost decodes only whole messages.

use std::io::{self, BufRead, BufReader, Read};

use fthost_files::InputFile;
use prost::Message;

use super::EntrySink;
use crate::tokenizer::files::MAX_VOCABULARY_FILE;
use crate::tokenizer::sentencepiece::{NOT_A_MODEL, Piece};

/// A field's key is its number, followed by three bits for its wire type. Every field of the model is a message.
const WIRE_TYPE_BITS: u32 = 3;
const MESSAGE_WIRE_TYPE: u64 = 2;
const PIECES_FIELD: u64 = 1;
/// SentencePiece trains no piece of more than 512 characters.
const MAX_PIECE_BYTES: u64 = 1 << 16;

fn not_a_model() -> io::Error {
    io::Error::other(NOT_A_MODEL)
}

/// Reads a number of seven bits to a byte, the lowest first. The top bit of a byte says that another follows.
fn read_varint(reader: &mut impl Read) -> io::Result<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let mut byte = [0];
        reader.read_exact(&mut byte).map_err(|_| not_a_model())?;
        value |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(value);
        }
    }
    Err(not_a_model())
}

pub(super) fn read_pieces(input: &InputFile, sink: EntrySink) -> io::Result<()> {
    let mut reader = BufReader::new((&input.file).take(MAX_VOCABULARY_FILE.0));
    let mut bytes = Vec::new();
    let mut id = 0;
    while !reader.fill_buf()?.is_empty() {
        let key = read_varint(&mut reader)?;
        let len = read_varint(&mut reader)?;
        let is_piece = key >> WIRE_TYPE_BITS == PIECES_FIELD;
        if key % (1 << WIRE_TYPE_BITS) != MESSAGE_WIRE_TYPE || (is_piece && len > MAX_PIECE_BYTES) {
            return Err(not_a_model());
        }
        let mut field = reader.by_ref().take(len);
        if is_piece {
            bytes.clear();
            field.read_to_end(&mut bytes)?;
            sink(&Piece::decode(&bytes[..]).map_err(|_| not_a_model())?.text, id);
            id += 1;
        } else {
            io::copy(&mut field, &mut io::sink())?;
        }
        if field.limit() > 0 {
            return Err(not_a_model());
        }
    }
    Ok(())
}
