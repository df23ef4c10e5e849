"""A small transformer over the four quarters of an 8 × 8 image."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

_HEADS = 4
_PATCHES = 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, _HEADS, -1))
        attended = scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(gelu(self.up(self.mlp_norm(x))))
        return result


class DigitTransformer(nn.Module):
    """One head serves all waves, and the model is never told which wave an image is from."""

    def __init__(self, width: int = 128, depth: int = 2) -> None:
        super().__init__()
        self.embed = nn.Linear(64 // _PATCHES, width)
        self.position = nn.Parameter(0.5 * torch.randn(_PATCHES, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(_PATCHES * width, 10)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.view(-1, 2, 4, 2, 4).transpose(2, 3).reshape(-1, _PATCHES, 16)
        tokens = self.norm(self.blocks(self.embed(patches) + self.position))
        logits: Tensor = self.head(tokens.flatten(1))
        return logits
