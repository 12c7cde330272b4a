"""A tokenizer for models with random weights. Its words are the numbers below 1000."""

import tokenizers
import transformers


def tokenizer() -> transformers.PreTrainedTokenizerFast:
    words = ["<pad>", "<eos>", *map(str, range(1000))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>")


def text(length: int, step: int) -> str:
    return "".join(f" {step * index % 1000}" for index in range(length))
