"""Running a chunk of a model on a micro-batch, without ever making its logits."""

from torch import Tensor

from nemo_kd.errors import UserError
from nemo_kd.losses import Head
from nemo_kd.modeling.attention import Attention
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.spec import Chunk


def run_layers(chunk: Chunk, received: Tensor | None, batch: Batch) -> Tensor:
    """From the tokens, or from the state that the stage before has sent, up to the output layer."""
    chunk.decoder.set_input_tensor(received)
    hidden = chunk.embedding(batch.tokens, batch.positions) if chunk.pre_process else None
    return chunk.decoder(hidden, attention_mask=_mask(chunk, batch), rotary_pos_emb=_angles(chunk, batch))


def run_output_layer(chunk: Chunk, hidden: Tensor, batch: Batch) -> Head:
    tied = chunk.shared_embedding_or_output_weight() if chunk.share_embeddings_and_output_weights else None
    return chunk.output_layer(hidden, weight=tied, rows=batch.counted)


def _mask(chunk: Chunk, batch: Batch) -> Tensor | None:
    if batch.example_starts is not None and not all(
        isinstance(getattr(getattr(layer, "self_attention", None), "core_attention", None), Attention)
        for layer in chunk.decoder.layers
    ):
        raise UserError("The data packs several examples into a sequence, and these layers can't keep them apart.")
    return batch.example_starts


def _angles(chunk: Chunk, batch: Batch) -> Tensor | None:
    if chunk.position_embedding_type != "rope":
        return None
    length = batch.tokens.size(1) * chunk.config.context_parallel_size
    if batch.example_starts is None:
        return chunk.rotary_pos_emb(length)
    return chunk.rotary_pos_emb(length, packed_seq=True)[:, 0][batch.positions.T]
