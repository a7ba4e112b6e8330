"""Public models, and a little data for them."""

from functools import partial

import pytest
import torch
import transformers

from tests.training import Task

GPT2 = "distilbert/distilgpt2"
TEXTS = [
    "The ferry left the harbour before the storm came in",
    "She kept a notebook of every bird that she had seen",
    "Nobody in the village could remember a colder winter than this",
    "The engine started on the third try and then stalled again",
    "We planted beans and onions along the wall of the garden",
    "His answer was short but it settled the whole long argument",
]


def downloaded(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


class Pretrained(Task):
    def __init__(self, model):
        super().__init__(lambda: model().float().train(), partial(torch.optim.AdamW, lr=1e-5))

    def loss(self, batch):
        return self.net(**batch).loss


def sentences(name, count, labels=None):
    ids = torch.tensor([row[:8] for row in downloaded(transformers.AutoTokenizer, name)(TEXTS)["input_ids"]])
    pairs = [ids[[2 * step % 6, (2 * step + 1) % 6]] for step in range(count)]
    return [{"input_ids": pair, "labels": pair if labels is None else labels} for pair in pairs]


def images(count):
    coarse = torch.randn(count * 2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    pictures = torch.nn.functional.interpolate(coarse, size=64, mode="bilinear")
    return [{"pixel_values": pair, "labels": torch.tensor([3, 7])} for pair in pictures.split(2)]
