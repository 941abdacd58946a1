"""Token flags on Transformers' own models."""

import gc

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from kvguard import TokenFlags
from kvguard.testing import spoiled

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
}
IDS = torch.arange(1, 13)[None]


def tiny(family):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES)).eval()


def attached(model, tokens=64):
    (flags := TokenFlags(tokens)).attach(model)
    return flags


@pytest.fixture(scope="module")
def smol():
    return AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").eval()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_real_model_reports_a_fault_at_the_next_checkpoint_with_its_token_and_request(smol, value):
    flags = attached(smol)
    with spoiled(smol.model.layers[17].mlp, 8, value):
        smol(IDS.view(2, 6))
    hits = flags.collect(12, ["a"] * 6 + ["b"] * 6)
    assert hits[0] == ("model.layers.18.input_layernorm", [8], ["b"])
    assert (hits[-1].checkpoint, hits[-1].requests, hits.unchecked) == ("model.norm", ["b"], [])
    flags.clear()
    smol(IDS)
    assert flags.collect(12) == []


def test_healthy_output_is_the_same_to_the_bit_and_detaching_leaves_nothing(smol):
    gc.collect()
    right, before = smol(IDS).logits, set(vars(smol.model.norm))
    flags = attached(smol)
    assert torch.equal(smol(IDS).logits, right)
    flags.detach()
    assert not any(module._forward_pre_hooks for module in smol.modules())
    assert (set(vars(smol.model.norm)), len(flags.collect(12).unchecked)) == (before, 61)


# Gemma 3 norms its heads as [batch, head, token, element]. EXAONE 4 does too, and before any other norm.
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "exaone4", "olmo2"])
@pytest.mark.parametrize("shape", [(1, 12), (3, 4), (6, 2), (12, 1)], ids=str)
def test_a_norm_of_heads_names_the_token_and_comes_in_forward_order(family, shape):
    flags = attached(model := tiny(family))
    with spoiled(model.model.layers[1].self_attn.k_proj, 7):
        model(IDS.view(shape))
    hits = flags.collect(12)
    assert hits[0][:2] == ("model.layers.1.self_attn.k_norm", [7])
    assert hits.unchecked == []


def test_forward_order_is_not_the_order_in_which_modules_were_made():
    flags = attached(model := tiny("qwen3"))
    with spoiled(model.model.embed_tokens, 11):
        model(IDS)
    assert [hit.checkpoint.split(".")[-1] for hit in flags.collect(12)[:3]] == [
        "input_layernorm",
        "q_norm",
        "k_norm",
    ]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_compiled_model_is_one_graph_and_gives_the_same_hits_and_healthy_output(backend):
    model, ids = tiny("qwen3"), IDS.clone()
    with torch.no_grad():
        model.model.embed_tokens.weight[63] = torch.nan
        right = torch.compile(model, fullgraph=True, backend=backend)(ids, use_cache=False).logits
        torch.compiler.reset()
        flags, compiled = attached(model), torch.compile(model, fullgraph=True, backend=backend)
        assert torch.equal(compiled(ids, use_cache=False).logits, right)
        assert (flags.collect(12), flags.collect(12).unchecked) == ([], [])
        ids[0, 9] = 63
        compiled(ids, use_cache=False)
        hits, eager = flags.collect(12), attached(model)
        model(ids)
    assert hits[0][:2] == ("model.layers.0.input_layernorm", [9])
    assert [hit.checkpoint for hit in hits] == [hit.checkpoint for hit in eager.collect(12)]


def test_flags_that_come_after_compiling_say_that_nothing_was_checked():
    model, x = nn.Sequential(nn.LayerNorm(4)), torch.full((2, 4), torch.nan)
    (compiled := torch.compile(model, backend="eager"))(x)
    flags = attached(model)
    compiled(x)
    assert flags.collect(2).unchecked == ["0"]


def test_padding_is_counted_apart():
    flags, x = attached(model := nn.Sequential(nn.LayerNorm(4), nn.RMSNorm(4))), torch.ones(8, 4)
    x[[1, 6, 7]] = torch.nan
    model(x)
    hits = flags.collect(6, torch.tensor([5, -1, 5, 9, 9, 9]))
    assert (hits, hits.padding) == ([], 3)
    hits = flags.collect(6)
    assert (hits, hits.padding) == ([("0", [1], []), ("1", [1], [])], 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_large_finite_value_is_no_alarm(dtype):
    flags = attached(model := nn.Sequential(nn.RMSNorm(4), nn.RMSNorm(4)).to(dtype))
    model(torch.full((3, 4), torch.finfo(dtype).max, dtype=dtype))
    assert flags.collect(3) == []


class AddNorm(nn.Module):
    def forward(self, x, residual=None):
        return x.zero_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norms_residual_is_checked_and_before_it_works_in_place(dtype):
    flags, x = attached(norm := AddNorm()), torch.ones(2, 3, 4)
    x[0, 0], x[1, 2] = torch.nan, torch.inf
    norm(x[0], residual=x[1].to(dtype))
    assert flags.collect(3)[0].tokens == [0, 2]


def test_rows_that_are_no_whole_batch_are_not_blamed_on_a_token():
    norms = nn.ModuleDict(
        {"first": nn.RMSNorm(8), "folded": nn.RMSNorm(4), "some": nn.RMSNorm(4), "image": nn.GroupNorm(1, 4)}
    )
    flags, x = attached(norms), torch.ones(6, 8)
    x[4, 7] = torch.nan
    for some in (x[3:, 4:], x[:, 4:]):
        norms.first(x.nan_to_num()), norms.folded(x.view(12, 4)), norms.some(some)
    hits = flags.collect(6)
    assert (hits, hits.unchecked) == ([("folded", [4], [])], ["some"])


def test_a_norm_that_runs_outside_a_replayed_graph_does_not_go_by_the_captures_tokens():
    flags, x = attached(model := nn.Sequential(nn.RMSNorm(4), nn.RMSNorm(4))), torch.ones(8, 4)
    model(x[:1])
    flags.clear()
    x[7] = torch.nan
    model[1](x)
    assert (flags.collect(5), set(flags.collect(5).unchecked)) == ([], {"0", "1"})


class TestStepsThatWereNotSeenWhole:
    @pytest.fixture
    def model(self):
        model = nn.Sequential(nn.RMSNorm(4), nn.RMSNorm(4))
        model.flags = attached(model)
        model(torch.ones(8, 4))
        model.flags.clear()
        return model

    def test_fewer_tokens_ran_than_are_asked_about(self, model):
        model(torch.tensor([1, torch.nan, 1, 1])[:, None].repeat(1, 4))
        assert [hit.tokens for hit in model.flags.collect(8)] == [[1], [1]]
        assert (model.flags.collect(4).unchecked, model.flags.collect(8).unchecked) == ([], ["0", "1"])

    def test_no_forward_pass_ran(self, model):
        assert model.flags.collect(8).unchecked == ["0", "1"]

    def test_micro_batches_name_no_request_wrongly(self, model):
        x = torch.ones(8, 4)
        x[5] = torch.nan
        model(x[:4]), model(x[4:])
        hits = model.flags.collect(8, "aaaabbbb")
        assert (hits, hits.unchecked) == ([], ["0", "1"])


@pytest.mark.parametrize("name", ["experts", "inner"])
@pytest.mark.parametrize("experts_a_token", [1, 2])
def test_tokens_sorted_by_expert_name_no_request_wrongly(name, experts_a_token):
    norms = nn.ModuleDict({each: nn.RMSNorm(4) for each in ("first", name, "last")})
    flags, x = attached(norms), torch.ones(4, 4)
    norms.first(x)
    x[0] = torch.nan
    norms[name](x.flip(0).repeat_interleave(experts_a_token, 0)), norms.last(x)
    hits = flags.collect(4, "abcd")
    assert (hits, hits.unchecked) == ([("last", [0], ["a"])], [name])


def test_a_reading_is_of_its_own_step():
    flags = TokenFlags(4)
    flags.check("kv", torch.tensor([[[0.0], [torch.nan]]] * 2), token_axes=2)
    reading = flags.collect_async(4, owners := list("aabb"))
    flags.clear()
    owners.clear()
    assert (reading.done(), reading.result(), flags.collect(4)) == (True, [("kv", [1, 3], ["a", "b"])], [])


def test_two_sets_of_flags_share_a_model_and_one_that_is_dropped_takes_its_hooks_along():
    model = nn.Sequential(nn.LayerNorm(4))
    both = [attached(model), attached(model)]
    model(torch.full((1, 4), torch.inf))
    assert [len(each.collect(1)) for each in both] == [1, 1]
    both.clear()
    assert not model[0]._forward_pre_hooks


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda flags: flags.attach(nn.Linear(1, 1)), "Linear has no norm layer"),
        (lambda flags: flags.attach(nn.Sequential(*(nn.RMSNorm(1) for _ in range(3)))), "max_checkpoints, 2"),
        (lambda flags: [flags.attach(nn.RMSNorm(1)) for _ in range(2)], "already"),
        (lambda flags: flags.collect(1), "there is no checkpoint"),
        (lambda flags: flags.check("a", torch.ones(5, 1)), "5 tokens, but max_tokens is 4"),
        (lambda flags: flags.check("a", torch.ones(1, 1, dtype=torch.uint8)), r"view\(torch.float8_e4m3fn\)"),
        (lambda flags: (flags.checkpoint("a"), flags.collect(5)), "from 0 to max_tokens"),
        (lambda flags: (flags.checkpoint("a"), flags.collect(2, ["r"])), "1 entries for 2 tokens"),
        (lambda flags: (flags.checkpoint("a"), flags.checkpoint("a", 2)), "other token_axes"),
        (lambda flags: TokenFlags(0), "max_tokens must be"),
    ],
)
def test_a_wrong_argument_is_named(call, problem):
    with pytest.raises(ValueError, match=problem):
        call(TokenFlags(4, max_checkpoints=2))
