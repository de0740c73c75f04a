"""Embeddings with sentence-transformers. One line drops the padding, here and in its trainer.

python -m examples.embeddings [MODEL]
"""

import argparse

from sentence_transformers import SentenceTransformer

import packattn.hf
from examples import text


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    model = SentenceTransformer(parser.parse_args(argv).model)
    sentences = [docstring.decode() for docstring in text.python_docstrings()[:64]]
    padded = model.encode(sentences)

    packing = packattn.hf.auto_pack(model)
    packed = model.encode(sentences)
    print(packing.stats)
    print(f"The embeddings differ by at most {abs(packed - padded).max():.1e}")


if __name__ == "__main__":
    main()
