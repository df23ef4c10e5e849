"""Padding never enters a basis: a padded batch gives the subspaces of its sequences, one by one."""

import warnings

import peft
import pytest
import torch
import transformers as hf
from support import models
from support.models import tokens
from torch import nn

from gpm_fast import GPM, CoverageWarning

pytestmark = pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning", "ignore:.*held still")
LENGTHS, TARGET_LENGTHS = [5, 2, 3], [1, 5, 4]


def keep(lengths, size=5):
    return torch.arange(size) < torch.tensor(lengths)[:, None]


def assert_same_memory(model, padded, one_by_one):
    found = []
    for run in (padded, one_by_one):
        gpm = GPM(model, threshold=0.9)
        with gpm.record():
            run()
        found.append(
            {layer.name: (layer.samples, gpm.bases[layer.name]) for layer in gpm.report().layers}
        )
    for name, (samples, basis) in found[0].items():
        expected_samples, expected = found[1][name]
        assert samples == expected_samples, name
        torch.testing.assert_close(
            basis @ basis.T, expected @ expected.T, atol=1e-3, rtol=0, msg=name
        )


@pytest.mark.parametrize("make", [models.bert, models.gpt2, models.llama, models.opt])
def test_attention_mask(make):
    model, ids = make(), tokens(3, 5)
    assert_same_memory(
        model,
        lambda: model(ids, attention_mask=keep(LENGTHS).long()),
        lambda: [model(row[None, :n]) for row, n in zip(ids, LENGTHS, strict=True)],
    )


@pytest.mark.parametrize("make", [models.t5, models.bart])
@pytest.mark.parametrize("by", ["labels", "decoder_attention_mask"])
@pytest.mark.parametrize("size", [5, 7], ids=["equal", "unequal"])
def test_an_encoder_decoder(make, by, size):
    model, ids, labels, mask = make(), tokens(3, 5), tokens(3, size), keep(TARGET_LENGTHS, size)
    padding = (
        {"labels": labels.where(mask, -100)} if by == "labels" else {"labels": labels, by: mask}
    )
    each = zip(ids, labels, LENGTHS, TARGET_LENGTHS, strict=True)
    assert_same_memory(
        model,
        lambda: model(ids, keep(LENGTHS), **padding),
        lambda: [model(x[None, :n], labels=y[None, :m]) for x, y, n, m in each],
    )


@pytest.mark.parametrize("make", [models.llama, models.opt])
def test_cached_calls_use_the_last_columns(make):
    model, ids, mask = make(), tokens(3, 5), keep(LENGTHS)

    def in_two_calls():
        cache = model(ids[:, :2], attention_mask=mask[:, :2], use_cache=True).past_key_values
        model(ids[:, 2:], attention_mask=mask, past_key_values=cache)

    assert_same_memory(model, in_two_calls, lambda: model(ids, attention_mask=mask))


def test_a_head_that_sees_only_the_last_positions():
    model = models.llama()
    gpm = GPM(model, threshold=0.5)
    with gpm.record():
        model(tokens(3, 5), attention_mask=keep(LENGTHS), logits_to_keep=3)
    assert gpm.report().layers[-1].samples == 3 + 0 + 1


class Tagger(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=batch_first)
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 2)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)

    def forward(self, x, src_key_padding_mask=None):
        return self.last(self.encoder(self.first(x), src_key_padding_mask=src_key_padding_mask))


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_encoder_whose_mask_is_inverted(batch_first):
    model, x, lengths = Tagger(batch_first), torch.randn(3, 5, 16), LENGTHS
    assert_same_memory(
        model,
        lambda: model(x if batch_first else x.transpose(0, 1), ~keep(lengths)),
        lambda: [model(row[:n]) for row, n in zip(x, lengths, strict=True)],
    )


def test_torchs_transformer():
    model, (x, y) = nn.Transformer(16, 2, 1, 1, 24, batch_first=True), torch.randn(2, 3, 5, 16)
    masks = {"src": LENGTHS, "memory": LENGTHS, "tgt": TARGET_LENGTHS}
    each = zip(x, y, LENGTHS, TARGET_LENGTHS, strict=True)
    assert_same_memory(
        model,
        lambda: model(x, y, **{f"{name}_key_padding_mask": ~keep(n) for name, n in masks.items()}),
        lambda: [model(a[:n], b[:m]) for a, b, n, m in each],
    )


class Gathering(nn.Module):
    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(8, 2)

    def forward(self, x, attention_mask):
        return self.expert(x.flatten(0, 1)[::2])


def test_padding_that_no_mask_fits_is_said_aloud():
    gpm, x = GPM(Gathering(), threshold=0.3), torch.randn(3, 5, 8)
    gpm.consolidate([(x, torch.ones(3, 5))])
    with pytest.warns(CoverageWarning, match="expert: no mask .* set recording.mask"):
        gpm.consolidate([(x, keep(LENGTHS))])


class TwoStreams(Gathering):
    def forward(self, x, y, attention_mask):
        return self.expert(y)


@pytest.mark.parametrize("doubt", ["orientation", "stream"])
def test_a_mask_that_might_drop_real_tokens_is_not_guessed_at(doubt):
    mask = keep([5, 2, 3, 1, 4])
    model, batch = (
        Tagger(batch_first=False),
        {"x": torch.randn(5, 5, 16), "src_key_padding_mask": ~mask},
    )
    if doubt == "stream":
        model, batch = TwoStreams(), (*torch.randn(2, 5, 5, 8), mask)
    gpm = GPM(model, threshold=0.5)
    with pytest.warns(CoverageWarning, match="no mask"):
        gpm.consolidate([batch])
    assert gpm.report().layers[0].samples == 25


def test_a_mask_is_not_taken_for_labels():
    with pytest.raises(ValueError, match="use dicts"):
        GPM(models.bert()).consolidate([(tokens(3, 5), keep(LENGTHS).long())])


def test_consolidate_takes_tensors_tuples_and_dicts(capsys):
    model, x = nn.Linear(8, 2), torch.randn(30, 8)
    gpm = GPM(model, threshold=0.3)
    pairs = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.ones(30)), 7)
    for batches in (x.split(7), pairs, [{"input": x, "label": "unused"}]):
        gpm.consolidate(batches)
    gpm.consolidate([(0, 0, x)], forward=lambda batch: model(batch[2]))
    assert [task.samples for task in gpm.report().layers[0].history] == [30] * 4
    assert "recording" in capsys.readouterr().err
    for batches, cause in [
        (x, "expected a loader"),
        ([], "is empty"),
        ([(x, x, x)], "pass forward="),
        ([{"input": x, "mask": x}], "no argument 'mask'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            gpm.consolidate(batches)
    assert gpm.report().recordings == 4


def test_a_direct_call_of_forward_keeps_padding_out_of_the_head():
    model, ids = models.llama(), tokens(3, 5)
    assert_same_memory(
        model,
        lambda: model.forward(ids, attention_mask=keep(LENGTHS)),
        lambda: model(ids, attention_mask=keep(LENGTHS)),
    )
    assert not any("forward" in vars(module) for module in model.modules())


def test_whisper_keeps_the_frames_that_it_reads_despite_their_mask():
    model, frames = models.whisper(), torch.randn(1, 16, 8)
    old = {
        "input_features": frames,
        "attention_mask": keep([3], 8),
        "decoder_input_ids": tokens(1, 3),
    }
    new = old | {"input_features": torch.randn(1, 16, 8), "decoder_input_ids": tokens(1, 4)}
    gpm = models.recorded(model, old)
    assert gpm.report().layers[0].samples == 8
    models.assert_promise(gpm, model, old, new)


def test_a_text_model_that_never_reads_its_mask_is_said_aloud():
    class Deaf(hf.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask):
            return self.lm_head(self.model.embed_tokens(input_ids).cumsum(1))

    gpm = GPM(Deaf(models.llama().config), threshold=0.5, exclude="model")
    with pytest.warns(CoverageWarning, match="Deaf: the model never read its attention_mask"):
        gpm.consolidate([{"input_ids": tokens(3, 5), "attention_mask": keep(LENGTHS)}])


@pytest.mark.parametrize("make", [models.falcon, models.llama4, models.mamba])
def test_padding_stays_out_of_products(make):
    model, ids = make(), tokens(3, 5)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(no input was seen|under 5%)")
        assert_same_memory(
            model,
            lambda: model(ids, attention_mask=keep(LENGTHS).long(), use_cache=False),
            lambda: [
                model(x[None, :n], use_cache=False) for x, n in zip(ids, LENGTHS, strict=True)
            ],
        )


@pytest.mark.parametrize("is_set_by_hand", [False, True])
def test_padding_among_gathered_tokens_is_said_aloud(is_set_by_hand):
    gpm, mask = GPM(model := models.jetmoe(), threshold=0.5), keep(LENGTHS)
    with pytest.warns(CoverageWarning, match="input_linear.*an expert gets, so padding was"):  # noqa: PT031, SIM117
        with gpm.record() as recording:
            recording.mask = mask if is_set_by_hand else None
            model(tokens(3, 5), attention_mask=mask)


def test_experts_with_room_for_all_tokens_are_not_taken_to_have_them_in_order():
    class Dispatching(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.Parameter(torch.randn(2, 8, 8))

        def forward(self, x, attention_mask):
            return x.flatten(0, 1).repeat(2, 1)[torch.randperm(30)].view(2, 15, 8) @ self.experts

    batch = {"x": torch.randn(3, 5, 8), "attention_mask": keep(LENGTHS)}
    with pytest.warns(CoverageWarning, match="an expert gets, so padding was recorded"):
        assert samples(batch, Dispatching()) == [15, 15]


class Named(nn.Module):
    """A model that takes its mask under any name, and may take a second sequence."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.other = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, y=None, **masks):
        hidden = self.second(self.first(x["x"] if isinstance(x, dict) else x).tanh())
        return self.other(hidden.mean(1) if y is None else y)


def samples(batch, model=None, **options):
    gpm = GPM(model or Named(), threshold=0.5)
    gpm.consolidate([batch], progress=False, **options)
    return [layer.samples for layer in gpm.report().layers]


def with_padding(mask):
    return torch.randn(*mask.shape, 8).where(mask[..., None], 1.0)


FORMS = {
    "true for tokens": lambda mask: mask,
    "true for padding": lambda mask: ~mask,
    "ones": lambda mask: mask.float(),
    "additive": lambda mask: mask.float().log(),
    "mildly additive": lambda mask: -1e3 * ~mask,
    "for each head": lambda mask: mask[:, None, None],
    "for each feature": lambda mask: mask[..., None],
    "with a causal one": lambda mask: mask[:, None] & torch.ones(9, 9).tril().bool(),
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", FORMS)
def test_a_mask_named_for_padding_counts_if_what_it_hides_is_all_alike(form, side):
    mask = keep(LENGTHS, 9) if side == "right" else keep(LENGTHS, 9).flip(1)
    assert samples({"x": with_padding(mask), "pad_mask": FORMS[form](mask)}) == [10, 10, 3]


def test_a_mask_counts_if_its_name_says_that_it_marks_padding():
    x, left = torch.randn(3, 5, 8), keep(LENGTHS).flip(1)
    assert samples({"x": x, "padding_mask": keep(LENGTHS)}) == [10, 10, 3]
    assert samples({"x": x, "x_attention_mask": left}) == [10, 10, 3]
    assert samples({"x": x, "key_padding_mask": ~left}) == [10, 10, 3]
    assert samples({"x": {"x": x, "attention_mask": left}}) == [10, 10, 3]


@pytest.mark.parametrize("name", ["attention_mask", "x_attention_mask", "key_padding_mask"])
@pytest.mark.parametrize("low", [-1e3, -1e4, -torch.inf])
def test_an_additive_mask_keeps_its_zeros(name, low):
    model, x, mask = Named(), torch.randn(3, 5, 8), keep(LENGTHS)
    assert_same_memory(
        model,
        lambda: model(x, x[:, 0], **{name: torch.zeros(3, 5).where(mask, low)}),
        lambda: [model(row[None, :n], row[:1]) for row, n in zip(x, LENGTHS, strict=True)],
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["mask", "observed_mask", "global_attention_mask"])
def test_values_alone_make_no_mask_count(name, form):
    mask = keep([9, 2, 3], 9)
    with pytest.warns(CoverageWarning, match=f"^first, second: no mask .* though '{name}' may"):
        assert samples({"x": with_padding(mask), name: FORMS[form](mask)}) == [27, 27, 3]


@pytest.mark.parametrize("doubt", ["the answers", "which value", "whose"])
def test_a_mask_of_padding_that_is_not_clear_is_said_aloud(doubt):
    mask = {"the answers": ~keep([1, 2, 3]), "which value": keep([4, 2, 3])}.get(doubt)
    mask, x = keep(LENGTHS) if mask is None else mask, torch.randn(3, 5, 8)
    with pytest.warns(CoverageWarning, match="^first, second.*: no mask .* padding was recorded"):
        assert (
            samples({"x": x, "y": x + 1 if doubt == "whose" else None, "pad_mask": mask})[0] == 15
        )


@pytest.mark.filterwarnings("ignore:.*no mask is known")
@pytest.mark.parametrize("name", ["attention_mask", "key_padding_mask"])
def test_a_mask_that_is_the_opposite_of_its_name_drops_nothing(name):
    mask = ~keep(LENGTHS) if name == "attention_mask" else keep(LENGTHS)
    with pytest.warns(CoverageWarning, match="may be inverted; an attention_mask is 1 for real"):
        assert samples({"x": torch.randn(3, 5, 8), name: mask}) == [15, 15, 3]


class Block(nn.Module):
    def __init__(self, layer=None, before=lambda x: x):
        super().__init__()
        self.layer, self.before = layer or nn.Linear(8, 8), before

    def forward(self, x, mask):
        return self.layer(self.before(x))


class MakesItsMask(Block):
    def forward(self, x):
        return self.layer(x, mask=(x != 1).any(dim=-1))


class Pretrained(hf.PreTrainedModel):
    def __init__(self):
        super().__init__(hf.PretrainedConfig())
        self.layer = nn.Linear(8, 8)

    def forward(self, x, mask):
        return self.layer(x)


def adapted(model, target):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[target]))


PLACES = {
    "channels first": lambda x, m: (Block(nn.Conv1d(8, 8, 1)), (x.mT, m)),
    "under a stride": lambda x, m: (Block(nn.Conv1d(8, 8, 2, 2)), (x.mT, m[:, None])),
    "of a series": lambda x, m: (Block(before=lambda s: s[..., None] + x[0]), (x[..., 0], m)),
    "in a list": lambda x, m: (Block(), (x, [m])),
    "made inside": lambda x, m: (MakesItsMask(Block()), (x,)),
    "of a submodule": lambda x, m: (nn.ModuleList([Block()]), (x, m)),
    "under PEFT": lambda x, m: (adapted(Block(), "layer"), (x, m)),
    "of a PreTrainedModel": lambda x, m: (Pretrained(), (x, m)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_mask_is_said_aloud_wherever_it_is_given_if_it_may_mark_padding(place):
    def record(mask):
        model, args = PLACES[place](with_padding(mask), mask)
        called = model[0] if place == "of a submodule" else model
        samples(args, model, forward=lambda batch: called(*batch))

    with pytest.warns(CoverageWarning, match="layer: no mask .* 1 for real tokens and 0 for"):
        record(keep(LENGTHS))
    record(keep([5, 5, 5]))
    record(torch.arange(15).view(3, 5) % 2 == 0)


def test_another_mask_takes_nothing_from_the_mask_of_padding():
    batch = {"x": torch.randn(3, 5, 8), "attention_mask": keep(LENGTHS)}
    for other in (keep([1, 1, 2]), keep([8, 3, 2], 8)):
        assert samples(batch | {"other_mask": other}) == [10, 10, 3]


def test_masks_that_mark_no_padding_are_passed_over():
    x, causal = torch.randn(5, 5, 8), torch.ones(5, 5).tril()
    for masks in (
        {"mask": causal},
        {"attn_mask": causal.log()},
        {"mask": torch.ones(5, 5)},
        {"mask": torch.rand(5, 8) < 0.5},
        {"mask": torch.eye(5)},
        {"loss_mask": keep([5, 1, 2, 3, 2])},
        {"mask": torch.tensor(True)},
    ):
        assert samples({"x": x} | masks) == [25, 25, 5]


class Prompted(nn.Module):
    """Cuts an image into tokens and projects a prompt before it reads that, as PixArt does."""

    def __init__(self, mix):
        super().__init__()
        self.caption, self.key, self.last = (nn.Linear(8, 8) for _ in range(3))
        self.mix = mix

    def forward(self, image, encoder_hidden_states, encoder_attention_mask):
        keys = self.key(self.caption(encoder_hidden_states).relu())
        return self.last(self.mix(image.flatten(2).mT, keys))


def test_a_prompts_mask_serves_only_what_is_computed_from_the_prompt():
    def batch(size):
        prompt = {"encoder_hidden_states": torch.randn(3, 5, 8)}
        return {
            "image": torch.randn(3, 8, 1, size),
            "encoder_attention_mask": keep(LENGTHS),
        } | prompt

    attending = Prompted(lambda image, keys: image @ keys.mT @ keys)
    assert samples(batch(4), attending) == [10, 10, 12]
    assert samples(batch(4), adapted(Prompted(attending.mix), "key")) == [10, 10, 12]
    with pytest.warns(CoverageWarning, match="^last: no mask"):
        assert samples(batch(5), attending) == [10, 10, 15]
    with pytest.warns(CoverageWarning, match="^last: no mask"):
        assert samples(batch(4), Prompted(lambda *both: torch.cat(both, 1))) == [10, 10, 27]


@pytest.mark.parametrize("is_set_by_hand", [False, True])
@pytest.mark.parametrize("lengths", [[10, 5], [5]], ids=["a batch", "as long as the table"])
def test_a_position_table_is_no_padding(lengths, is_set_by_hand):
    sizes = {"hidden_size": 48, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 40}
    table = {"position_buckets": 8, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}
    config = hf.DebertaV2Config(num_attention_heads=2, relative_attention=True, **sizes, **table)
    model, mask = hf.DebertaV2Model(config), keep(lengths, 10 if lengths[1:] else 16)
    with (gpm := GPM(model, threshold=0.5)).record() as recording:
        recording.mask = mask if is_set_by_hand else None
        model(tokens(*mask.shape), attention_mask=mask.long())
    query, _, value, *_ = gpm.report().layers
    assert (query.samples, value.samples) == (sum(lengths) + 16, sum(lengths))


def test_a_parameter_that_tokens_are_written_into_has_their_padding():
    class Writing(nn.Module):
        def __init__(self):
            super().__init__()
            self.places, self.layer = nn.Parameter(torch.randn(5, 8)), nn.Linear(8, 8)

        def forward(self, x, attention_mask):
            hidden = self.places.repeat(3, 1, 1)
            hidden[..., :4].add_(x[..., :4])
            return self.layer(hidden)

    assert samples({"x": torch.randn(3, 5, 8), "attention_mask": keep(LENGTHS)}, Writing()) == [10]


def test_a_recurrent_layer_keeps_the_padding_that_it_reads_and_says_so():
    class Reading(nn.GRU):
        def forward(self, x, attention_mask):
            return super().forward(x)[1]

    model = Reading(8, 12, batch_first=True)
    batch = {"x": torch.randn(3, 5, 8), "attention_mask": keep(LENGTHS)}
    with pytest.warns(CoverageWarning, match="reads its padding, .* pack the sequences"):
        assert samples(batch, model) == [15, 15]
    with (gpm := GPM(model, threshold=0.5)).record() as recording:
        recording.mask = keep(LENGTHS)
        model(**batch)
    assert [layer.samples for layer in gpm.report().layers] == [10, 10]


@pytest.mark.parametrize("batch_first", [True, False])
def test_attention_over_as_many_rows_as_tokens(batch_first):
    model, lengths = nn.MultiheadAttention(16, 2, batch_first=batch_first), [5, 2, 3, 1, 1]
    x = torch.randn(5, 5, 16)
    turned = x if batch_first else x.transpose(0, 1)
    assert_same_memory(
        model,
        lambda: model(turned, turned, turned, ~keep(lengths)),
        lambda: [model(*[row[:n]] * 3) for row, n in zip(x, lengths, strict=True)],
    )
