"""The studies of facts at a tiny size, on a GPT-2 and texts that are made here."""

import json
import math
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from studies import cli
from studies.facts import data, plot, search, study, waves
from studies.facts.model import Top, load_gpt2, lower_states, pack
from studies.facts.run import Learner, Recipe
from studies.facts.start import Memory, Sizes, Start
from studies.head import Head, Reference
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy, kl_div

pytestmark = pytest.mark.host

SIZES = dict(facts=3, batch=12, context=16, recorded=16, held_out=2)
TINY = {
    "facts": "--seeds 1 --steps 8 --goal 50",
    "facts-waves": "--seeds 1 --waves 2 3 --steps 12 --rate 1e-2 --max-rank 8 --growth 2",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("data"), random.Random(0)
    filler = [f"w{index}" for index in range(6)]
    for name in (*data.GENERAL, data.UNRECORDED):
        (folder / f"{name}.txt").write_text(" ".join(chance.choices(filler, k=500)))
    made = data.waves(0, 3, 3) + data.waves(1, 3, 3)
    prompts = [sentence.prompt for wave in made for sentence in wave.taught + wave.asked]
    text = " ".join([*filler, *prompts, *(relation.answers for relation in data.RELATIONS)])
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(text.split()))}
    words = Tokenizer(models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = dict(n_embd=32, n_layer=3, n_head=2, n_positions=32, bos_token_id=0, eos_token_id=0)
    config = transformers.GPT2Config(vocab_size=len(vocabulary), initializer_range=0.2, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "model")
    return folder


@pytest.fixture(scope="module")
def start(folder):
    return Start(folder, Sizes(model=str(folder / "model"), **SIZES))


def launch(name, folder, out, *more):
    sizes = [f"--{size.replace('_', '-')}={value}" for size, value in SIZES.items()]
    places = ["--data", str(folder), "--out", str(out), "--model", str(folder / "model")]
    cli.main([name, *places, *sizes, *TINY[name].split(), *more])
    return json.loads((out / name / "summary.json").read_text())["test"]


def test_no_asked_wording_is_taught_and_no_island_comes_twice():
    made = data.waves(0, 10, 24)
    taught, asked = ([s.prompt for wave in made for s in wave[part]] for part in (0, 1))
    assert len({*taught, *asked}) == len(taught) + len(asked) == 10 * 24 * 6
    assert data.waves(0, 4, 24) == made[:4] != data.waves(1, 4, 24)


def test_no_passage_has_two_uses():
    class Counter:  # Every token of every text is different.
        def __call__(self, text, verbose):
            return transformers.BatchEncoding(
                {"input_ids": list(range(int(text), int(text) + 999))}
            )

    names = (*data.GENERAL, data.UNRECORDED)
    texts = data.texts.Texts({name: str(1000 * n) for n, name in enumerate(names)}, "")
    by_use = data.passages(texts, Counter(), context=8, recorded=20, held_out=3)
    tokens = torch.cat([passage for passages in by_use.values() for passage in passages])
    assert len(tokens.unique()) == len(tokens) == 8 * (3 + 9 + 20 + 3)


@pytest.mark.parametrize("blocks", [1, 2])
def test_the_model_in_parts_gives_the_whole_models_outputs(blocks, folder):
    model, _ = load_gpt2(str(folder / "model"), blocks)
    sequences = [torch.randint(50, (length,)) for length in (5, 9, 7)]
    *sentences, passage = lower_states(model, blocks, sequences)
    whole = [model.transformer(tokens[None]).last_hidden_state[0] for tokens in sequences]
    expected = torch.cat([whole[0][-1:], whole[1][-1:], whole[2]])
    torch.testing.assert_close(Top(model, blocks)(*pack(sentences, [passage])), expected)


def test_the_scores_are_the_kl_and_the_loss_of_the_full_distributions(start):
    table, batch = start.head.embeddings + 1, pack([], start.recorded[:2])
    before, after, following = start.top(), start.top(), torch.randint(50, (32,))
    after.blocks[0].up.weight.data.mul_(1.5)
    old, new = ((top(*batch).detach() @ table.T).log_softmax(1) for top in (before, after))
    kl = kl_div(new, old, log_target=True, reduction="batchmean")
    rise = cross_entropy(new, following) - cross_entropy(old, following)
    scores = Reference(before, Head(table), [batch]).compare(after, following)
    assert kl > 0.01
    assert scores == pytest.approx({"kl": float(kl), "loss_rise": float(rise)}, abs=1e-5)


@pytest.mark.parametrize("replay", [None, 4.0])
def test_the_gradient_is_autograds_up_to_bf16(replay, start):
    learner, table = Learner(start, Recipe(1e-3, replay=replay), 0), start.head.embeddings
    learner.top.blocks[0].up.weight.data.mul_(1.5)
    taught, weight = (
        start.questions(data.waves(0, 1, 3)[0].taught),
        learner.top.blocks[0].qkv.weight,
    )
    loss = cross_entropy(learner.top(*pack(taught.states[:4])) @ table.T, taught.answers[:4])
    if replay:
        passage = pack([], [start.recorded[5]])
        teacher = (start.top()(*passage).detach() @ table.T).softmax(1)
        loss = loss + replay * cross_entropy(learner.top(*passage) @ table.T, teacher)
    (expected,) = torch.autograd.grad(loss, weight)
    learner.backward(taught, [0, 1, 2, 3], step=5)
    assert (weight.grad - expected).norm() < 0.01 * expected.norm()


@pytest.mark.filterwarnings("ignore:.*max_rank stopped:gpm_fast.CoverageWarning")
@pytest.mark.parametrize(("lora_rank", "rows"), [(None, False), (4, False), (None, True)])
def test_a_memory_keeps_the_model_closer_to_the_original(lora_rank, rows, start):
    def kl(memory):
        learner = Learner(start, Recipe(3e-3, lora_rank, memory=memory, rows=rows), 0)
        steps = learner.steps(start.questions(data.waves(0, 1, 3)[0].taught))
        assert [next(steps) for _ in range(10)][-1] == 10
        return start.drift(learner.top)["kl"]

    assert 0 < kl(Memory(max_rank=24)) < kl(None) / 4


def test_the_search_widens_until_the_winner_has_worse_runs_on_every_side():
    def results(recipes):
        # Rates under 1/64 miss the goal, though their KL is the lowest.
        return [
            {"asked": min(95, 95 * 64 * r.rate), "kl": r.rate + abs(math.log(r.lora_rank / 64))}
            for r in recipes
        ]

    best, tried = search.climb(
        Recipe(1.0, lora_rank=4), results, partial(search.low_kl_at, 95), 768
    )
    assert best == Recipe(1 / 64, lora_rank=64)
    around = [replace(best, rate=1 / 128), replace(best, rate=1 / 32)]
    assert {*around, replace(best, lora_rank=16), replace(best, lora_rank=256)} <= tried.keys()


def test_the_search_ends_on_a_plateau_and_keeps_ranks_within_the_width():
    first = Recipe(1.0, osf_rank=2)
    best, tried = search.climb(first, lambda recipes: [{}] * len(recipes), lambda _: (0,), 6)
    assert best == first
    assert {recipe.osf_rank for recipe in tried} == {1, 2, 5}


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("facts", "--seeds 0", "the search has seen"),
        ("facts", "--blocks 4", "has 3"),
        ("facts", "--context 40", "reads at most 32"),
        ("facts", "--recorded 100", "are needed"),
        ("facts", "--facts 1000", "768 names"),
        ("facts-waves", "--seeds 0", "the search has seen"),
        ("facts-waves", "--waves 1", "2 or more"),
        ("facts-waves", "--waves 300", "768 names"),
    ],
)
def test_bad_options_are_one_line_and_nothing_is_written(name, flags, cause, folder, tmp_path):
    with pytest.raises(SystemExit, match=rf"^[^\n]*{cause}[^\n]*$"):
        launch(name, folder, tmp_path / "out", *flags.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_both_studies_run_resume_and_give_the_headline(folder, tmp_path, monkeypatch):
    facts, by_memory = (launch(name, folder, tmp_path) for name in TINY)
    assert len(facts) == len(study.CONTENDERS)
    for title, row in facts.items():
        assert (row["bytes_stored"] is not None) == ("GPM" in title)
        assert row["kl"]["mean"] > 0
    assert facts["GPM with rows"]["kl"] != facts["GPM"]["kl"]
    ranks = {
        title: [wave["rank"]["mean"] for wave in scores]
        for title, scores in by_memory.items()
        if title != "none"
    }
    assert ranks.pop("appended, 2 more a wave") == [8, 10, 12]
    assert list(ranks.values()) == 3 * [[8, 8, 8]]
    assert len({scores[-1]["kl"]["mean"] for scores in by_memory.values()}) == len(waves.METHODS)

    for module in study, waves:
        monkeypatch.setattr(module, "run", lambda *_: pytest.fail("a kept run was repeated"))
    assert [launch(name, folder, tmp_path) for name in TINY] == [facts, by_memory]
    plot.save_headline(tmp_path)
    assert (tmp_path / "headline.png").read_bytes().startswith(b"\x89PNG")
