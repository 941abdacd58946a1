import pytest
import torch

from kvguard import LogitsGuard

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str
)
INF = torch.inf


def spoiled(dtype, device, width):
    """Returns two rows of logits a request. Odd tokens are masked, and the rows are a view of wider ones."""
    whole = torch.randn(12, width + 3, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    whole[:, width:] = torch.nan
    logits = whole[:, :width]
    logits[:, 1::2] = -INF
    logits[0, 0], logits[1, :-1], logits[1, -1] = torch.finfo(dtype).max, -INF, torch.finfo(dtype).min
    logits[3, -1], logits[3, 0], logits[4, 2], logits[7] = -torch.nan, torch.finfo(dtype).max, INF, -INF
    logits[10] = torch.nan
    return (
        whole,
        logits,
        torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 4, 4, -1, -1], dtype=torch.int32, device=device),
    )


@every_dtype
@pytest.mark.parametrize("width", [7, 9001])
def test_bad_rows_are_flagged_and_made_safe_and_healthy_ones_stay(device, dtype, width):
    (whole, logits, requests), guard = spoiled(dtype, device, width), LogitsGuard(8)
    before, healthy = logits.clone(), [0, 1, 2, 5, 6, 8, 9, 11]
    guard.audit(logits, requests)
    assert guard.reasons() == {1: "non_finite", 2: "non_finite", 3: "all_masked"}
    assert guard.flagged() == [1, 2, 3]
    assert torch.equal(logits[healthy], before[healthy])
    assert whole[:, width:].isnan().all()
    assert logits[3:5, 1::2].isneginf().all()
    for temperature in (1e-4, 1, 1e4):
        chances = (logits[[3, 4, 7, 10]] / temperature).softmax(1).float()
        assert torch.multinomial(chances, 1).lt(width).all()
    guard.reset()
    guard.audit(logits, requests)
    assert guard.flagged() == []


def test_it_can_flag_and_leave_all_as_it_is(device):
    (whole, logits, _), guard = spoiled(torch.float16, device, 7), LogitsGuard(12, sanitise=False)
    before, ids = whole.clone(), torch.tensor([9], device=device)
    guard.audit(logits)
    guard.audit_ids(ids)
    assert guard.flagged() == [0, 3, 4, 7, 10]
    assert (torch.equal(whole.view(torch.int16), before.view(torch.int16)), int(ids)) == (True, 9)


def test_logits_may_be_in_any_order_in_memory(device):
    logits, guard = torch.zeros(5, 3, device=device).T, LogitsGuard()
    logits[2, 1] = torch.nan
    guard.audit(logits, [7, 8, 255])
    assert (guard.flagged(), bool(logits.any())) == ([255], False)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_sampled_ids_outside_the_vocabulary_are_flagged_and_replaced(device, dtype):
    guard = LogitsGuard(8)
    guard.audit(torch.zeros(1, 50, device=device))
    ids = torch.tensor([[0, 49], [7, 50], [3, -1], [-2, 1], [99, 99]], dtype=dtype, device=device)
    guard.audit_ids(ids, [0, 1, 2, 5, -1], placeholder=-1)
    assert guard.reasons() == {1: "bad_token_id", 5: "bad_token_id"}
    assert ids.tolist() == [[0, 49], [7, 0], [3, -1], [0, 1], [0, 0]]
    guard.audit_ids(ids[:, 1], vocab_size=49)
    assert (guard.flagged(), ids[:, 1].tolist()) == ([0, 1, 2, 5], [0, 0, 0, 1, 0])


def test_it_compiles_into_one_graph_with_the_sampler():
    def sample(logits, requests):
        guard.reset()
        guard.audit(logits, requests)
        guard.audit_ids(ids := logits.argmax(1), requests)
        return ids

    device = "cuda" if torch.cuda.is_available() else "cpu"
    guard, (_, logits, requests) = LogitsGuard(8, device=device), spoiled(torch.float32, device, 7)
    ids = torch.compile(sample, fullgraph=True)(logits.contiguous(), requests)
    assert (guard.flagged(), int(ids[4])) == ([1, 2, 3], 0)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda guard: guard.audit(torch.zeros(5, 3)), "a request 4, but max_requests is 4"),
        (lambda guard: guard.audit(torch.zeros(1, 3), [4]), "a request 4, but max_requests is 4"),
        (lambda guard: guard.audit(torch.zeros(2, 3), [0]), r"request_of_row must be int32 or int64 \[2\]"),
        (lambda guard: guard.audit(torch.zeros(2, 3), [0.0, 1.0]), "request_of_row must be int32"),
        (lambda guard: guard.audit(torch.zeros(1, 2, 3)), r"\[rows, vocabulary\]"),
        (lambda guard: guard.audit_ids(torch.tensor([1])), "pass vocab_size"),
        (lambda guard: LogitsGuard(0), "max_requests must be"),
    ],
)
def test_a_wrong_argument_is_named(call, problem):
    with pytest.raises(ValueError, match=problem):
        call(LogitsGuard(4))


def test_logits_that_are_expanded_from_one_row_flag_every_request(device):
    row, guard = torch.tensor([1.0, torch.nan, 2.0], device=device), LogitsGuard(4)
    guard.audit(row.expand(3, 3))
    assert (guard.flagged(), bool(row.isnan().any())) == ([0, 1, 2], False)
