"""CellFM (Zeng et al., 2025): retention layers over a cell's expressed genes, which recover masked values."""

from __future__ import annotations

from typing import Any, Sequence

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import Normal, XavierNormal, initializer

from models.transformer import Shape, embedding, join_heads, layer_norm, split_heads
from training.dropout import Dropout
from weights.files import Weights

ADAPTER = "lora_"
GENE_NAMES = "gene_names"
_VALUE_BINS = 256


class CellFM(nn.Cell):
    """Predicts each gene's value twice: from the gene's own vector, and from the cell's.

    With `lora` above 0, only the adapters train. The genes' names are stored among the weights, so that a
    checkpoint can be applied to a file with other genes, or another order.
    """

    def __init__(self, shape: Shape, depth: int, genes: Sequence[str], lora: int = 0) -> None:
        super().__init__()
        width = shape.width
        names = np.frombuffer("\n".join(genes).encode(), np.uint8).copy()
        self.gene_names = Parameter(Tensor(names), requires_grad=False)
        self.gene_embedding = embedding(shape, len(genes))
        self.value_embedding = ValueEmbedding(shape)
        self.cell_token = Parameter(initializer(Normal(shape.deviation), (1, 1, width)))
        self.layers = nn.CellList([RetentionLayer(shape, depth, lora) for _ in range(depth)])
        self.gene_decoder = nn.SequentialCell([_dense(width, width), nn.LeakyReLU(), _dense(width, 1)])
        self.cell_decoder = nn.SequentialCell([_dense(width, width), nn.Sigmoid(), _dense(width, width)])
        self.width = width
        if lora:
            for name, parameter in self.parameters_and_names():
                parameter.requires_grad = ADAPTER in name

    def construct(self, genes: Any, values: Any, present: Any, masked: Any) -> Any:
        """All four are (batch, length). `present` is 0 on padding, and `masked` is 1 on hidden values."""
        identities = self.gene_embedding(genes)
        cell = ops.tile(self.cell_token, (genes.shape[0], 1, 1))
        tokens = ops.concat((cell, identities + self.value_embedding(values, masked)), 1)
        present = ops.concat((ops.ones_like(present[:, :1]), present), 1)
        shares = ops.expand_dims(present / present.sum(1, keepdims=True), 2)
        for layer in self.layers:
            tokens = layer(tokens, shares)
        from_gene = self.gene_decoder(tokens[:, 1:]).astype(ms.float32).reshape(genes.shape)
        from_cell = (self.cell_decoder(identities).astype(ms.float32) * tokens[:, :1]).sum(2) / self.width
        return from_gene, from_cell


class ValueEmbedding(nn.Cell):
    """A value becomes a soft choice among learned bins. A masked one becomes a learned vector."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        bins = min(_VALUE_BINS, shape.width)
        self.spread = nn.Dense(1, bins, Normal(1.0), Normal(1.0))
        self.mix = _dense(bins, bins)
        self.bins = nn.Dense(bins, shape.width, Normal(shape.deviation), has_bias=False)
        self.mask_token = Parameter(initializer(Normal(shape.deviation), (1, 1, shape.width)))
        self.activation, self.softmax = nn.LeakyReLU(), ops.Softmax()

    def construct(self, values: Any, masked: Any) -> Any:
        masked = ops.expand_dims(masked, 2)
        scores = self.activation(self.spread(ops.expand_dims(values, 2)))
        vectors = self.bins(self.softmax(scores + self.mix(scores))).astype(ms.float32)
        return vectors * (1 - masked) + self.mask_token * masked


class RetentionLayer(nn.Cell):
    """Gated retention, then a gated linear unit, each with DeepNorm's scaled residual (Wang et al., 2022)."""

    def __init__(self, shape: Shape, depth: int, lora: int) -> None:
        super().__init__()
        self.residual, gain = (2 * depth) ** 0.25, (8 * depth) ** -0.25
        self.query, self.key, self.gate = (Projection(shape.width, 1.0, lora) for _ in range(3))
        self.value, self.output = (Projection(shape.width, gain, lora) for _ in range(2))
        self.unit_gate, self.unit_value, self.unit_output = (
            Projection(shape.width, gain, lora) for _ in range(3)
        )
        self.norm1, self.norm2 = layer_norm(shape), layer_norm(shape)
        self.dropout1, self.dropout2 = Dropout(shape.dropout), Dropout(shape.dropout)
        self.summarise, self.recall = ops.BatchMatMul(transpose_a=True), ops.BatchMatMul()
        self.heads = shape.heads

    def construct(self, tokens: Any, shares: Any) -> Any:
        tokens = self.norm1(tokens * self.residual + self.dropout1(self.retain(tokens, shares)))
        change = self.unit_output(self.unit_gate(tokens) * self.unit_value(tokens))
        return self.norm2(tokens * self.residual + self.dropout2(change))

    def retain(self, tokens: Any, shares: Any) -> Any:
        """Q(K'V) needs no softmax, so its cost is linear in the number of genes."""
        queries = split_heads(ops.relu(self.query(tokens)), self.heads)
        keys = split_heads(ops.relu(self.key(tokens)) * shares, self.heads)
        recalled = self.recall(queries, self.summarise(keys, split_heads(self.value(tokens), self.heads)))
        normal = recalled * ops.rsqrt(ops.square(recalled).mean(3, True) + 1e-12)
        gate = self.gate(tokens)
        return self.output(join_heads(normal) * gate * ops.sigmoid(gate))


class Projection(nn.Cell):
    """A square matrix, plus a low-rank adapter that starts at zero (Hu et al., 2021)."""

    def __init__(self, width: int, gain: float, lora: int) -> None:
        super().__init__()
        self.base = nn.Dense(width, width, XavierNormal(gain), has_bias=False)
        self.adapted = lora > 0
        if lora:
            self.lora_down = nn.Dense(width, lora, Normal(width**-0.5), has_bias=False)
            self.lora_up = nn.Dense(lora, width, "zeros", has_bias=False)

    def construct(self, tokens: Any) -> Any:
        result = self.base(tokens)
        if self.adapted:
            result = result + self.lora_up(self.lora_down(tokens))
        return result.astype(ms.float32)


class MaskedErrors(nn.Cell):
    """For each cell, both predictions' summed squared errors on the masked values, and how many those are."""

    def __init__(self, model: CellFM) -> None:
        super().__init__(auto_prefix=False)
        self.model = model

    def construct(self, genes: Any, values: Any, present: Any, masked: Any) -> Any:
        from_gene, from_cell = self.model(genes, values, present, masked)
        gene_errors, cell_errors = ops.square(from_gene - values), ops.square(from_cell - values)
        return (gene_errors * masked).sum(1), (cell_errors * masked).sum(1), masked.sum(1)


class RecoveryLoss(nn.Cell):
    def __init__(self, model: CellFM) -> None:
        super().__init__(auto_prefix=False)
        self.errors = MaskedErrors(model)

    def construct(self, *batch: Any) -> Any:
        gene_errors, cell_errors, counts = self.errors(*batch)
        return (gene_errors + cell_errors).sum() / counts.sum()


def stored_genes(weights: Weights) -> list[str]:
    """The genes of a checkpoint, in the order of its embedding. Empty, for weights from elsewhere."""
    return weights[GENE_NAMES].tobytes().decode().split("\n") if GENE_NAMES in weights else []


def _dense(inputs: int, outputs: int) -> Any:
    return nn.Dense(inputs, outputs, XavierNormal(), "zeros")
