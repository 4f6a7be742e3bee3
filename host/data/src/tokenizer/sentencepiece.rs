//! Reads a SentencePiece `tokenizer.model` into the parts of a `tokenizers` pipeline.

use std::collections::{HashMap, HashSet};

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

pub const SPACE: char = '▁';

// The kinds of piece, and of model.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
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
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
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
        let model = model.ok_or("is not a SentencePiece model, or is cut short")?;
        if model.trainer_spec.treat_whitespace_as_suffix || !model.normalizer_spec.escape_whitespaces() {
            return Err("marks spaces in a way that is not supported".into());
        }
        Ok(model)
    }

    fn unknown_id(&self) -> Option<usize> {
        self.pieces.iter().position(|piece| piece.kind() == UNKNOWN)
    }

    /// The texts of BOS and EOS.
    pub fn ends(&self) -> [Option<String>; 2] {
        [self.trainer_spec.bos_id(), self.trainer_spec.eos_id()]
            .map(|id| Some(self.pieces.get(usize::try_from(id).ok()?)?.text.clone()))
    }

    /// The pieces that mark something, and that no text is split into.
    pub fn control_pieces(&self) -> impl Iterator<Item = &str> {
        self.of_kind(CONTROL).chain(self.of_kind(UNKNOWN))
    }

    fn of_kind(&self, kind: i32) -> impl Iterator<Item = &str> {
        self.pieces.iter().filter(move |piece| piece.kind() == kind).map(|piece| piece.text.as_str())
    }

    pub fn append_control_pieces(&mut self, texts: &[&str]) {
        self.pieces.extend(texts.iter().map(|text| Piece::control(text)));
    }

    /// Gives a piece's id to a new token, as a model does that has put a reserved piece to use.
    pub fn rename_pieces<'a>(&mut self, tokens: impl Iterator<Item = (usize, &'a str)>) {
        let known: HashSet<String> = self.pieces.iter().map(|piece| piece.text.clone()).collect();
        for (id, text) in tokens.filter(|(_, text)| !known.contains(*text)) {
            if let Some(piece) = self.pieces.get_mut(id) {
                *piece = Piece::control(text);
            }
        }
    }

    /// Keeps any text from being taken for a control piece. Returns their names and ids.
    pub fn hide_control_pieces(&mut self, except: impl Fn(&str) -> bool) -> Vec<(String, u32)> {
        let hidden = self
            .pieces
            .iter_mut()
            .zip(0..)
            .filter(|(piece, _)| [CONTROL, UNKNOWN].contains(&piece.kind()) && !except(&piece.text));
        // No space is left in a text that has been normalized.
        hidden.map(|(piece, id)| (std::mem::replace(&mut piece.text, format!(" {id}")), id)).collect()
    }

    /// Without `prefix`, the pre-tokenizer is left to put a space in front.
    pub fn normalizer(&self, prefix: bool) -> Result<Sequence> {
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
        if prefix && rules.add_dummy_prefix() {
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

    /// Keeps user-defined pieces whole, the longest first, and cuts a text that spells the name of a byte.
    pub fn pre_tokenizers(&self) -> Result<Vec<PreTokenizerWrapper>> {
        let mut texts: Vec<_> = self.of_kind(USER_DEFINED).collect();
        texts.sort_by_key(|text| std::cmp::Reverse(text.len()));
        let whole = texts.into_iter().map(regex::escape).collect::<Vec<_>>().join("|");
        let spells_bytes = self.trainer_spec.byte_fallback && self.trainer_spec.model_type() == UNIGRAM_MODEL;
        let byte = if spells_bytes { "<(?=0x[0-9A-F]{2}>)" } else { "" }.to_owned();
        [(whole, SplitDelimiterBehavior::Isolated), (byte, SplitDelimiterBehavior::MergedWithPrevious)]
            .into_iter()
            .filter(|(pattern, _)| !pattern.is_empty())
            .map(|(pattern, behavior)| Ok(Split::new(SplitPattern::Regex(pattern), behavior, false)?.into()))
            .collect()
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
                    // So that what the splitter keeps whole is looked up whole.
                    .ignore_merges(self.of_kind(USER_DEFINED).next().is_some());
                Ok(built.build()?.into())
            }
            _ => Err("is a word or character model, which is not supported; unigram and BPE are".into()),
        }
    }

    /// SentencePiece joins the two neighbours that make the best piece, and of equals the leftmost.
    /// Equal scores mark runs of one character, whose leftmost pair has the longest left half.
    fn merges(&self) -> Vec<(String, String)> {
        let normal = self.pieces.iter().filter(|piece| piece.kind() == NORMAL);
        let scores: HashMap<&str, f32> = normal.clone().map(|piece| (piece.text.as_str(), piece.score)).collect();
        let mut merges = Vec::new();
        for Piece { text, score, .. } in normal {
            let halves = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
            merges.extend(
                halves.filter(|(a, b)| scores.contains_key(a) && scores.contains_key(b)).map(|pair| (score, pair)),
            );
        }
        merges.sort_by(|(a, (left_a, _)), (b, (left_b, _))| b.total_cmp(a).then(left_b.len().cmp(&left_a.len())));
        merges.into_iter().map(|(_, (left, right))| (left.to_owned(), right.to_owned())).collect()
    }
}
