"""Bytes that grow with a micro-batch: what a forward keeps for backward, and what it needs in passing."""

from dataclasses import dataclass

from .shapes import Block, Shape

# Fp32 values for each token and each of its value channels, in transformers' PyTorch version of the delta rule.
# flash-linear-attention needs less.
_DELTA_RULE_KEPT, _DELTA_RULE_PASSING = 16, 14


@dataclass(frozen=True)
class Forward:
    """One micro-batch through one model."""

    shape: Shape
    tokens: int
    keys: int  # over all segments, each with its ancestors'
    patches: int
    compute: int  # bytes of a value
    residual: int
    on_gpu: bool

    @property
    def _is_fused(self) -> bool:
        """With the Triton norm and FlashAttention."""
        return self.on_gpu and self.compute == 2 and self.shape.packs

    def _gathered(self, block: Block) -> float:
        """Keys and values, laid out for each segment. Masked SDPA also repeats them for each query head."""
        return 2 * self.compute * self.keys * (block.keys if self._is_fused else block.queries)

    def _kept(self, block: Block, in_tower: bool, trains_all: bool) -> float:
        compute, count = self.compute, self.patches if in_tower else self.tokens
        norm = (compute if in_tower else self.residual) if self._is_fused else 4
        norm += self.residual * (trains_all and block.is_gated and not self._is_fused)  # an RMS norm's product
        each = 2 * (norm + compute) * block.hidden + compute * block.mlp * (4 if block.is_gated else 2)
        if block.state:
            channels = 2 * block.keys + block.queries
            return count * (each + compute * (3 * channels + 3 * block.queries) + 4 * _DELTA_RULE_KEPT * block.queries)
        if in_tower or self._is_fused:
            return count * (each + 2 * compute * (block.queries + block.keys))
        return count * (each + 3 * compute * block.queries) + self._gathered(block)

    def _passing(self, block: Block, in_tower: bool) -> float:
        count = self.patches if in_tower else self.tokens
        mlp = count * self.compute * block.mlp * (3 if block.is_gated else 2)
        if block.state:
            mixer: float = count * (4 * _DELTA_RULE_PASSING + 8 * self.compute) * block.queries
        else:  # the rotary embedding runs in fp32
            mixer = count * 4 * 4 * block.queries + (0 if in_tower else self._gathered(block))
        return count * (3 * self.residual + self.compute) * block.hidden + max(mlp, mixer)

    def _stacks(self, *, tower: bool) -> list[tuple[Block, int, bool]]:
        blocks = [(block, count, False) for block, count in self.shape.blocks.items()]
        return blocks + [(block, count, True) for block, count in self.shape.tower_blocks.items() if tower]

    @property
    def _pixel_values(self) -> int:
        return self.patches * self.shape.patch_values

    def without_gradient(self) -> float:
        pixels = self._pixel_values * (4 + self.compute % 4)  # in fp32, and rounded
        return pixels + max(self._passing(block, in_tower) for block, _, in_tower in self._stacks(tower=True))

    def with_gradient(self, *, tower: bool, trains_all: bool, checkpointing: bool) -> tuple[float, float]:
        """What the forward keeps, and the most that one block's backward adds to that."""
        kept: float = self.residual * self.tokens * self.shape.hidden
        kept, added = kept + self.compute * self._pixel_values * (tower and trains_all), 0.0
        for block, layers, in_tower in self._stacks(tower=tower):
            own, count = self._kept(block, in_tower, trains_all), self.patches if in_tower else self.tokens
            inputs = count * block.hidden * (self.compute if in_tower else self.residual)
            kept += layers * (inputs if checkpointing else own)
            gradients = count * (2 * self.compute * block.mlp + 2 * self.residual * block.hidden)
            added = max(added, gradients + own * checkpointing)
        return kept, added
