//! Reads a SentencePiece `tokenizer.model` into the parts of a `tokenizers` pipeline.

use std::collections::HashSet;

use prost::Message;
use tokenizers::models::bpe::BPE;
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{Precompiled, Prepend, Replace, Sequence};
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    ModelWrapper, NormalizedString, Normalizer, NormalizerWrapper, PreTokenizerWrapper, Result, SplitDelimiterBehavior,
    decoders,
};

/// SentencePiece writes a space as this character.
pub const SPACE: char = '▁';

pub const NOT_A_MODEL: &str = "is not a SentencePiece model, or is cut short";

// The values of `SentencePiece.Type`.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

// The values of `TrainerSpec.ModelType`.
const UNIGRAM_MODEL: i32 = 1;
const BPE_MODEL: i32 = 2;

/// The fields of `sentencepiece_model.proto` that decide a text's ids.
#[derive(Message)]
pub struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer_spec: TrainerSpec,
    #[prost(message, required, tag = "3")]
    normalizer_spec: NormalizerSpec,
}

#[derive(Message)]
pub struct Piece {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

impl Piece {
    fn control(text: &str) -> Self {
        Self { text: text.to_owned(), score: 0.0, kind: Some(CONTROL) }
    }
}

#[derive(Message)]
struct TrainerSpec {
    #[prost(int32, optional, tag = "3", default = "1")]
    model_type: Option<i32>,
    #[prost(bool, tag = "24")]
    treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
    #[prost(int32, optional, tag = "41", default = "1")]
    bos_id: Option<i32>,
    #[prost(int32, optional, tag = "42", default = "2")]
    eos_id: Option<i32>,
}

#[derive(Message)]
struct NormalizerSpec {
    #[prost(bytes, tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
    #[prost(bool, optional, tag = "5", default = "true")]
    escape_whitespaces: Option<bool>,
}

impl Model {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let model = Self::decode(bytes).ok().filter(|model| model.unknown_id().is_some());
        let model = model.ok_or(NOT_A_MODEL)?;
        if model.trainer_spec.treat_whitespace_as_suffix || !model.normalizer_spec.escape_whitespaces() {
            return Err("marks spaces in a way that is not supported".into());
        }
        Ok(model)
    }

    fn unknown_id(&self) -> Option<usize> {
        self.pieces.iter().position(|piece| piece.kind() == UNKNOWN)
    }

    fn piece_text(&self, id: i32) -> Option<&str> {
        // A negative id means that the model has no such piece.
        Some(&self.pieces.get(usize::try_from(id).ok()?)?.text)
    }

    pub fn bos_piece(&self) -> Option<&str> {
        self.piece_text(self.trainer_spec.bos_id())
    }

    pub fn eos_piece(&self) -> Option<&str> {
        self.piece_text(self.trainer_spec.eos_id())
    }

    /// Yields the control pieces and the unknown piece. SentencePiece never splits a text into these.
    pub fn control_pieces(&self) -> impl Iterator<Item = &str> {
        self.of_kind(CONTROL).chain(self.of_kind(UNKNOWN))
    }

    fn of_kind(&self, kind: i32) -> impl Iterator<Item = &str> {
        self.pieces.iter().filter(move |piece| piece.kind() == kind).map(|piece| piece.text.as_str())
    }

    pub fn append_control_pieces(&mut self, texts: &[&str]) {
        self.pieces.extend(texts.iter().map(|text| Piece::control(text)));
    }

    /// Replaces the piece at each token's id with that token, unless the vocabulary has it already. Models do that to
    /// put a reserved piece to use.
    pub fn rename_pieces<'a>(&mut self, tokens: impl Iterator<Item = (usize, &'a str)>) {
        let known: HashSet<String> = self.pieces.iter().map(|piece| piece.text.clone()).collect();
        for (id, text) in tokens.filter(|(_, text)| !known.contains(*text)) {
            if let Some(piece) = self.pieces.get_mut(id) {
                *piece = Piece::control(text);
            }
        }
    }

    /// Renames the control pieces, apart from those that `except` accepts, so that no text is taken for one. Returns
    /// their real names and their ids.
    pub fn hide_control_pieces(&mut self, except: impl Fn(&str) -> bool) -> Vec<(String, u32)> {
        let mut hidden = Vec::new();
        for (id, piece) in (0..).zip(&mut self.pieces) {
            if [CONTROL, UNKNOWN].contains(&piece.kind()) && !except(&piece.text) {
                // No text can match the new name, because normalization leaves no space in a text.
                let name = std::mem::replace(&mut piece.text, format!(" {id}"));
                hidden.push((name, id));
            }
        }
        hidden
    }

    /// Returns the model's normalizer. Unless it `adds_prefix_space`, that is left to the pre-tokenizer.
    pub fn normalizer(&self, adds_prefix_space: bool) -> Result<Sequence> {
        let rules = &self.normalizer_spec;
        let mut steps = Vec::<NormalizerWrapper>::new();
        if !rules.precompiled_charsmap.is_empty() {
            let map = Precompiled::from(&rules.precompiled_charsmap)?;
            // SentencePiece shields its user-defined pieces from the map, and this pipeline cannot.
            for text in self.of_kind(USER_DEFINED) {
                let mut mapped = NormalizedString::from(text.replace(SPACE, " "));
                map.normalize(&mut mapped)?;
                if mapped.get() != mapped.get_original() {
                    return Err(format!(
                        "has the piece {text:?}, which its own normalization changes; that is not supported"
                    )
                    .into());
                }
            }
            steps.push(map.into());
        }
        if rules.remove_extra_whitespaces() {
            steps.push(Replace::new(ReplacePattern::Regex(r"\A +| +\z|(?<= ) +".to_owned()), "")?.into());
        }
        if adds_prefix_space && rules.add_dummy_prefix() {
            steps.push(Prepend::new(SPACE.into()).into());
        }
        steps.push(Replace::new(" ", SPACE)?.into());
        Ok(Sequence::new(steps))
    }

    pub fn decoder(&self) -> Result<decoders::sequence::Sequence> {
        let prefix = decoders::strip::Strip::new(' ', usize::from(self.normalizer_spec.add_dummy_prefix()), 0);
        let bytes = decoders::byte_fallback::ByteFallback::new();
        let join = decoders::fuse::Fuse::new();
        Ok(decoders::sequence::Sequence::new(vec![
            Replace::new(SPACE.to_string(), " ")?.into(),
            bytes.into(),
            join.into(),
            prefix.into(),
        ]))
    }

    pub fn pre_tokenizers(&self) -> Result<Vec<PreTokenizerWrapper>> {
        let mut steps = Vec::new();
        // User-defined pieces are kept whole, and the longest wins.
        let mut user_defined: Vec<_> = self.of_kind(USER_DEFINED).collect();
        user_defined.sort_by_key(|text| std::cmp::Reverse(text.len()));
        let pattern = user_defined.into_iter().map(regex::escape).collect::<Vec<_>>().join("|");
        if !pattern.is_empty() {
            steps.push(Split::new(SplitPattern::Regex(pattern), SplitDelimiterBehavior::Isolated, false)?.into());
        }
        // A text such as `<0x41>` is split after its `<`, or a unigram model would take it for the piece of that byte.
        if self.trainer_spec.byte_fallback && self.trainer_spec.model_type() == UNIGRAM_MODEL {
            let pattern = SplitPattern::Regex("<(?=0x[0-9A-F]{2}>)".to_owned());
            steps.push(Split::new(pattern, SplitDelimiterBehavior::MergedWithPrevious, false)?.into());
        }
        Ok(steps)
    }

    pub fn into_model(self) -> Result<ModelWrapper> {
        let unknown = self.unknown_id().unwrap_or_default();
        let byte_fallback = self.trainer_spec.byte_fallback;
        match self.trainer_spec.model_type() {
            UNIGRAM_MODEL => {
                let scored = self.pieces.into_iter().map(|piece| (piece.text, f64::from(piece.score)));
                Ok(Unigram::from(scored.collect(), Some(unknown), byte_fallback)?.into())
            }
            BPE_MODEL => {
                let vocabulary = self.pieces.iter().zip(0..).map(|(piece, id)| (piece.text.clone(), id));
                let built = BPE::builder()
                    .vocab_and_merges(vocabulary.collect::<tokenizers::models::bpe::Vocab>(), self.merges())
                    .unk_token(self.pieces[unknown].text.clone())
                    .fuse_unk(true)
                    .byte_fallback(byte_fallback)
                    // This makes BPE look up a user-defined piece whole, as the pre-tokenizer has isolated it.
                    .ignore_merges(self.of_kind(USER_DEFINED).next().is_some());
                Ok(built.build()?.into())
            }
            _ => Err("is a word or character model, which is not supported; unigram and BPE are".into()),
        }
    }

    /// Derives BPE merges from the scores. SentencePiece merges the two neighbours that make the piece with the best
    /// score, and of equals the leftmost. Equal scores mark runs of one character, whose leftmost pair has the longest
    /// left half.
    fn merges(&self) -> Vec<(String, String)> {
        struct Merge<'a> {
            score: f32,
            left: &'a str,
            right: &'a str,
        }
        let normal = self.pieces.iter().filter(|piece| piece.kind() == NORMAL);
        let known: HashSet<&str> = normal.clone().map(|piece| piece.text.as_str()).collect();
        let mut merges = Vec::new();
        for piece in normal {
            for (split_at, _) in piece.text.char_indices().skip(1) {
                let (left, right) = piece.text.split_at(split_at);
                if known.contains(left) && known.contains(right) {
                    merges.push(Merge { score: piece.score, left, right });
                }
            }
        }
        merges.sort_by(|a, b| b.score.total_cmp(&a.score).then(b.left.len().cmp(&a.left.len())));
        merges.into_iter().map(|merge| (merge.left.to_owned(), merge.right.to_owned())).collect()
    }
}
