"""What happens on other hardware, as far as a CPU can show it."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cite.errors import CiteError
from cite.features.frozen import InOpenVino, InTorch
from cite.phrases import Phrases
from cite.runtime import choose_device


def test_a_card_that_runs_no_kernel_is_passed_over(monkeypatch, caplog):
    class Unsupported:
        def fill_(self, _):
            raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: Unsupported())
    assert choose_device().type == "cpu" and "no kernel image" in caplog.text
    with pytest.raises(CiteError, match="no kernel image"):
        choose_device("cuda")


def test_threads_take_turns_on_an_accelerator(monkeypatch):
    running, most = [], []

    class Slow(nn.Module):
        def forward(self, rows):
            running.append(rows)
            time.sleep(0.01)
            most.append(len(running))
            running.pop()

    monkeypatch.setattr(torch, "autocast", lambda *_: torch.no_grad())
    frozen = InTorch(Slow(), "float32", torch.device("meta"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(frozen, torch.empty(8, device="meta")))
    assert most == [1] * 8


def test_only_copies_to_cuda_go_unawaited(monkeypatch):
    waits = []
    phrases = Phrases.of(torch.zeros(1, 2))
    monkeypatch.setattr(
        torch.Tensor, "to", lambda _, device, non_blocking: waits.append(non_blocking)
    )
    phrases.to(torch.device("mps"))
    assert set(waits) == {False}


def test_no_thread_joins_a_graphs_first_run():
    events = []

    def infer(inputs, share_inputs):
        events.append("start")
        time.sleep(0.02)
        events.append("end")
        return SimpleNamespace(to_tuple=lambda: inputs)

    frozen = InOpenVino(SimpleNamespace(create_infer_request=lambda: SimpleNamespace(infer=infer)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(frozen, torch.zeros(4, 1)))
    assert events[:2] == ["start", "end"]
