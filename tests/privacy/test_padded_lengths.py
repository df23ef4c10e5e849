"""How far one example makes the others be padded changes nothing, or the recording is refused."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from support import models
from support.privacy import NO_NOISE, assert_same_sums, calls_of, padded, sums
from support.ranks import on_ranks
from torch import nn

from gpm_fast import GPM

SIZES = {"vocab_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
SIZES |= {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.3}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 8}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}


def convbert():
    return hf.ConvBertForSequenceClassification(hf.ConvBertConfig(**SIZES, embedding_size=16))


def phi3():
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 8}
    config = hf.Phi3Config(**SIZES, **lengths, eos_token_id=2, rope_parameters=dict(LONG_ROPE))
    return hf.Phi3ForCausalLM(config)


class Pooled(nn.Module):
    """A layer, any mixing along the tokens, and a head on the mean of the real ones."""

    def __init__(self, mix=None):
        super().__init__()
        self.table, self.layer, self.head = nn.Embedding(40, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.mix = mix or nn.Identity()

    def forward(self, input_ids, attention_mask, features=None):
        x, keep = self.mix(self.layer(self.table(input_ids))), attention_mask[..., None]
        return self.head((x * keep).sum(1) / keep.sum(1))


class MaskInside(Pooled):
    """Its outputs ignore the padding, but no mask covers its first layer."""

    def __init__(self):
        super().__init__(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))

    def forward(self, input_ids):
        x = self.mix(self.layer(self.table(input_ids)), src_key_padding_mask=input_ids == 0)
        return self.head(x[:, 0])


def backwards():
    return Pooled(lambda x: x.flip(1).cumsum(1).flip(1))


def batches(*lengths, to=0):
    """Each list of lengths is a batch, padded to its longest row or else `to` that length."""
    return [padded([*map(models.tokens, own)], "right", max(0, to - max(own))) for own in lengths]


def unpadded(data):
    rows = (row[row > 0] for batch in data for row in batch["input_ids"])
    return [padded([row], "right") for row in rows]


@pytest.mark.parametrize("make", [convbert, phi3, Pooled, models.llama])
@pytest.mark.parametrize(
    "lengths", [([3, 3], [4, 2, 5], [6, 12, 3]), ([14, 12], [10, 7], [3, 4]), ([2, 9, 5],)]
)
def test_batches_padded_to_their_longest_row_give_what_the_rows_give_alone(make, lengths):
    model, data = make(), batches(*lengths)
    assert_same_sums(sums(model, data), sums(model, unpadded(data)))


def test_padding_is_tried_only_where_no_earlier_trial_covers_it():
    calls = calls_of(model := Pooled())
    sums(model, batches([2, 9], [3, 8], [2, 9], [4, 10]))
    assert calls == [1, 2, 1, 1, 1, 1, 2, 2, 2, 1, 1]


@pytest.mark.parametrize("make", [backwards, MaskInside])
@pytest.mark.parametrize(
    ("lengths", "to"), [(([3, 5, 5], [2, 7, 7]), 0), (([3, 5, 9],), 0), (([3], [9], [4]), 9)]
)
def test_a_model_that_reads_its_padding_needs_a_length_that_no_example_sets(make, lengths, to):
    gpm = GPM(model := make())
    call = {"forward": lambda batch: model(batch["input_ids"])} if make is MaskInside else {}
    with pytest.raises(ValueError, match="is padded to its longest row"):
        gpm.consolidate(batches(*lengths, to=to), **NO_NOISE | call)
    assert not gpm.report().recordings
    data = batches(*lengths, to=12)
    for own in data, unpadded(data):
        assert sums(model, own, **call).examples == pytest.approx(sum(map(len, lengths)), abs=0.01)


def test_a_model_that_takes_only_one_length_is_recorded_with_its_padding():
    positions = torch.randn(6, 8)
    model, data = Pooled(lambda x: x + positions), batches([2, 6, 6], [6, 3])
    assert sums(model, data).examples == pytest.approx(5, abs=0.01)


def test_lengths_may_not_vary_where_no_mask_says_what_is_padding():
    model, data = nn.Linear(4, 2), [torch.randn(3, 5, 4), torch.randn(3, 6, 4)]
    with pytest.raises(ValueError, match="batch changes its shape between batches"):
        GPM(model).consolidate(data, **NO_NOISE)
    rows = [row[None] for batch in data for row in batch]
    assert sums(model, rows).examples == pytest.approx(6, abs=0.01)


def test_a_column_that_is_as_long_as_some_batch_by_chance_is_no_sequence():
    data = [own | {"features": torch.randn(2, 7)} for own in batches([3, 5], [2, 7], [4, 6])]
    assert sums(Pooled(), data).examples == pytest.approx(6, abs=0.01)


def test_an_examples_own_columns_do_not_decide_the_blank_row():
    plain, other = batches([3], [3, 3])
    with pytest.raises(ValueError, match=r"only some batches have batch\['features'\]"):
        GPM(Pooled()).consolidate([plain, other | {"features": torch.ones(2, 1)}], **NO_NOISE)


@pytest.mark.host
@on_ranks(2)
def test_the_length_must_be_the_same_on_all_processes():
    gpm, length = GPM(backwards()), 5 + dist.get_rank()
    with pytest.raises(ValueError, match="padded to its longest row"):
        gpm.consolidate(batches([2, length, length]), **NO_NOISE)
