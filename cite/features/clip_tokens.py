"""CLIP's tokenizer, which OWL uses. Importing transformers' takes longer than a photo does."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from cite.errors import CiteError, reason

START, END = "<|startoftext|>", "<|endoftext|>"
# A contraction, a run of letters, one digit, or a run of other marks.
PIECE = r"<\|(?:start|end)oftext\|>|'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


def load_tokenizer(folder: Path, length: int) -> Tokenizer:
    """It cuts a longer text to `length` tokens."""
    whole = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(whole)) if whole.exists() else _from_merges(folder)
    except Exception as error:  # the library raises nothing narrower
        raise CiteError(f"Cannot load the tokenizer in {folder}: {reason(error)}") from error
    tokenizer.encode_special_tokens = True  # a phrase's text is only ever text
    tokenizer.enable_truncation(length)
    tokenizer.no_padding()
    return tokenizer


def _from_merges(folder: Path) -> Tokenizer:
    files = str(folder / "vocab.json"), str(folder / "merges.txt")
    tokenizer = Tokenizer(models.BPE.from_file(*files, end_of_word_suffix="</w>", unk_token=END))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    pieces = pre_tokenizers.Split(Regex(PIECE), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pieces, pre_tokenizers.ByteLevel(False)])
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{START} $A {END}", special_tokens=[(t, tokenizer.token_to_id(t)) for t in (START, END)]
    )
    return tokenizer
