"""A plain GPT that knows nothing of packing, and the two lines that pack it.

python -m examples.gpt
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import packattn


class TransformerLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    def __init__(
        self, vocabulary: int, width: int, heads: int, layers: int, positions: int
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(positions, width)
        self.layers = nn.Sequential(*(TransformerLayer(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, ids: Tensor, position_ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.tokens(ids) + self.positions(position_ids)))
        return logits


def main() -> None:
    torch.manual_seed(0)
    model = GPT(vocabulary=256, width=64, heads=2, layers=2, positions=64)
    documents = [torch.tensor(list(text)) for text in (b"Two short texts", b"share one row.")]

    layout = packattn.Layout.from_lengths([len(document) for document in documents])
    with packattn.packed(layout):
        logits = model(torch.cat(documents)[None], layout.position_ids())

    alone = [model(document[None], torch.arange(len(document))) for document in documents]
    torch.testing.assert_close(logits, torch.cat(alone, 1))
    print("Packed logits equal those of each document alone.")


if __name__ == "__main__":
    main()
