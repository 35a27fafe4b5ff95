"""The nearest neighbours of some rows of an embeddings file: exact, by cosine, and from one read."""

import argparse

import ndfold as nf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("embeddings", help="a file with a row for each item")
parser.add_argument("rows", type=int, nargs="+", help="the items whose neighbours are wanted")
parser.add_argument("--name", help="which tensor, if the file holds several")
parser.add_argument("-k", type=int, default=10, help="how many neighbours")
args = parser.parse_args()

x = nf.open(args.embeddings, args.name)
queries = x[args.rows].compute()

# A row of zeros has a similarity of NaN, which ranks last. One more is kept, since a row finds itself.
results = nf.compute(*nf.nearest(x, queries, k=min(args.k + 1, len(x)), metric="cosine"))

for row, similarities, found in zip(args.rows, *results, strict=True):
    others = found != row % len(x)
    neighbours = zip(found[others][: args.k], similarities[others], strict=False)
    print(f"{row}:", ", ".join(f"{index} ({similarity:.4f})" for index, similarity in neighbours))
