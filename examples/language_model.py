"""Inside a pretrained DistilBERT: which layer knows a word's part of speech, and which heads fill in a masked word.

It needs `pip install ".[hub]"`, and downloads the model (270 MB) from Hugging Face.
"""

import itertools

import keras_hub
import numpy as np
import tensorflow as tf
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score

import capture

PRESET = "hf://distilbert/distilbert-base-uncased"
#: Each is a noun in some sentences and a verb in others, so only its context tells which.
WORDS = ["work", "run", "walk", "plan", "cook", "watch", "play", "call", "dance", "drink", "show", "test"]
AS_NOUN = ["the {} was long", "she liked that {} very much", "it was a good {}", "his {} ended early"]
AS_VERB = ["they {} at night", "we will {} it very soon", "you must always {}", "children {} every day"]
COUNTRIES = ["france", "italy", "japan", "spain", "russia"]


def encode(tokenizer, sentences):
    rows = [
        [tokenizer.cls_token_id, *map(tokenizer.token_to_id, text.split()), tokenizer.sep_token_id]
        for text in sentences
    ]
    ids = tf.ragged.constant(rows).to_tensor(tokenizer.pad_token_id)
    return {"token_ids": ids, "padding_mask": ids != tokenizer.pad_token_id}


def probe_layers(model, tokenizer):
    """For each layer, how well a linear probe tells nouns from verbs, for words that it has not seen."""
    pairs = list(itertools.product(WORDS, AS_NOUN + AS_VERB))
    x = encode(tokenizer, [template.format(word) for word, template in pairs])
    places = [1 + template.split().index("{}") for _, template in pairs]
    is_verb, words = [template in AS_VERB for _, template in pairs], [word for word, _ in pairs]

    seen = capture.peek(model, x, layers=["embeddings_layer_norm", "transformer_layer_?"])
    probe, folds = LogisticRegression(max_iter=1000), GroupKFold(4)
    return {
        name: cross_val_score(
            probe, hidden[np.arange(len(pairs)), places], is_verb, groups=words, cv=folds
        ).mean()
        for name, hidden in seen.items()
    }


def knock_out_heads(model, tokenizer):
    """For each layer and head, how far the masked word's vector moves without it, as a share of its length."""
    x = encode(tokenizer, [f"the capital of {country} is [MASK] ." for country in COUNTRIES])
    keep = tf.Variable(tf.ones((model.num_layers, model.num_heads)))
    changes = {
        f"transformer_layer_{layer}/self_attention_layer/attention": lambda scores, layer=layer: (
            scores * keep[layer, :, None, None]
        )
        for layer in range(model.num_layers)
    }
    masked_word = tf.function(lambda x: model(x)[:, 6], jit_compile=True)
    moved = np.zeros(keep.shape)
    with capture.patch(model, changes):
        whole = masked_word(x)
        for head in np.ndindex(moved.shape):
            keep[head].assign(0.0)
            moved[head] = tf.norm(masked_word(x) - whole) / tf.norm(whole)
            keep[head].assign(1.0)
        traces = masked_word.experimental_get_tracing_count()
    return moved, traces


def main():
    model = keras_hub.models.Backbone.from_preset(PRESET)
    tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(PRESET)
    accuracies = probe_layers(model, tokenizer)
    for name, accuracy in accuracies.items():
        print(f"{name:32}{accuracy:.0%}")
    moved, traces = knock_out_heads(model, tokenizer)
    print(f"{moved.size} heads, {traces} trace. Layers are rows:", moved.round(2), sep="\n")
    return accuracies, moved, traces


if __name__ == "__main__":
    main()
