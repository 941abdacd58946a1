"""Ranks that do not all have kvguard, or not the same settings, must not begin to wait for each other."""

import multiprocessing
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from kvguard.integrations.sglang import ranks


def as_rank(rank, word, folder, answers):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    alone, every = [dist.new_group([each]) for each in range(2)][rank], dist.group.WORLD
    own = ranks.Ranks(SimpleNamespace(attn_tp_cpu_group=every, attn_cp_cpu_group=alone, tp_cpu_group=every))
    is_alike = bool(word) and own.all_say(word)
    answers.put((own.gather([]), own.gather(["bad"] * rank)) if is_alike else None)
    dist.barrier()


@pytest.mark.parametrize(
    ("words", "answer"),
    [(["fail", "fail"], ([], ["bad"])), (["fail", "observe"], None), (["fail", None], None)],
)
def test_ranks_agree_only_if_all_have_said_the_same(tmp_path, monkeypatch, words, answer):
    if None in words:
        monkeypatch.setattr(ranks, "_START_TIMEOUT", timedelta(seconds=1))
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    processes = [
        context.Process(target=as_rank, args=(*each, tmp_path, answers), daemon=True)
        for each in enumerate(words)
    ]
    for process in processes:
        process.start()
    assert [answers.get(timeout=120) for _ in processes] == [answer] * 2
