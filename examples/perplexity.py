"""Per-token entropy and a text's perplexity, from one read of a language model's logits."""

import argparse
import math

import ndfold as nf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("logits", help="a file of shape (tokens, vocabulary) or (texts, tokens, vocabulary)")
parser.add_argument("tokens", help="a file of the ids that the model was given, with -100 for padding")
parser.add_argument("--entropy", metavar="OUT", help="save each prediction's entropy, in nats, to this file")
args = parser.parse_args()

PADDING = -100

# The logits at each position predict the token at the next.
logits, labels = nf.open(args.logits)[..., :-1, :], nf.open(args.tokens)[..., 1:]

loss, entropy, guesses, labels = nf.compute(
    nf.cross_entropy(logits, labels, ignore_index=PADDING),
    logits.softmax_entropy(axis=-1),
    logits.argmax(axis=-1),
    labels,
)

# What is left has one value for each token, so NumPy will do.
real = labels != PADDING
mean_loss = loss[real].mean(dtype="float64")
print(f"predictions:  {real.sum()}")
print(f"loss:         {mean_loss:.6f} nats")
print(f"perplexity:   {math.exp(mean_loss):.4f}")
print(f"mean entropy: {entropy[real].mean(dtype='float64'):.6f} nats")
print(f"accuracy:     {(guesses == labels)[real].mean():.4f}")
if args.entropy:
    nf.save(entropy, args.entropy)
