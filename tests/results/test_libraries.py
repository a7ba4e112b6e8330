"""Healthy models of real libraries that keep statistics."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from torch import nn

from precision_guard import PrecisionGuard
from tests.training import SGD, Evaluated, Layer, assert_untouched, batches

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


class Around(Evaluated):
    """`use` gets the module and some features, and returns the features with a term of the loss."""

    def __init__(self, make, use=lambda module, x: (module(x), 0), optimizer=SGD):
        super().__init__(lambda: nn.Sequential(nn.Linear(8, 16), make(), nn.Linear(16, 1)), optimizer)
        self.use = use

    def loss(self, batch):
        features, term = self.use(self.net[1], self.net[0](batch[0]))
        return F.mse_loss(self.net[2](features), batch[1]) + term


def quantizer(name, **options):
    def make():
        return getattr(pytest.importorskip("vector_quantize_pytorch"), name)(dim=16, codebook_size=8, **options)

    def use(module, x):
        quantized, _, term = module(x[None])
        return x + quantized[0], term.sum()

    return partial(Around, make, use)


def language_model(name, **options):
    def make():
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **SIZES | options))

    def use(module, x):
        labels = torch.arange(len(x), device=x.device)[None] % 32
        return x, module(inputs_embeds=x[None].float(), labels=labels).loss

    return partial(Around, make, use)


def metrics(make, arguments):
    def use(module, x):
        module(*arguments(x.detach()))
        return x, 0

    return partial(Around, lambda: torchmetrics.MetricCollection(make()), use)


def resnet():
    config = transformers.ResNetConfig(
        num_channels=1, embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic"
    )
    pooled = Layer(lambda output: output.pooler_output.flatten(1))
    return nn.Sequential(Layer(lambda x: x.repeat(1, 16).view(-1, 1, 16, 16)), transformers.ResNetModel(config), pooled)


def fake_quantizer():
    return torch.ao.quantization.FakeQuantize(observer=torch.ao.quantization.MovingAverageMinMaxObserver)


def muon(weights):
    return torch.optim.Muon([weight for weight in weights if weight.dim() == 2])


DEEPSEEK = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
DEEPSEEK |= {"moe_intermediate_size": 16, "kv_lora_rank": 8, "q_lora_rank": 8}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
integration = partial(pytest.param, marks=pytest.mark.integration)
MODELS = {
    "batch norm in a ResNet": partial(Around, resnet),
    "spectral norm": partial(Around, lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))),
    "fake quantization": partial(Around, fake_quantizer, lambda module, x: (module(x.float()), 0)),
    "Muon": partial(Around, nn.Tanh, optimizer=muon),
    "Mixtral's balancing": language_model("mixtral", num_local_experts=4, output_router_logits=True),
    "DeepSeek's balancing": language_model("deepseek_v3", **DEEPSEEK),
    "a rotary table that grows": language_model("llama", max_position_embeddings=8, rope_parameters=DYNAMIC),
    "metrics of classes": metrics(
        lambda: [
            torchmetrics.Accuracy("multiclass", num_classes=16),
            torchmetrics.ConfusionMatrix("multiclass", num_classes=16),
        ],
        lambda x: (x, torch.arange(len(x), device=x.device) % 16),
    ),
    "metrics of numbers": metrics(
        lambda: [torchmetrics.MeanSquaredError(), torchmetrics.R2Score(), torchmetrics.PearsonCorrCoef()],
        lambda x: (x[:, 0], x[:, :3].sum(1)),
    ),
}
CODEBOOKS = {
    "an EMA codebook": quantizer("VectorQuantize", threshold_ema_dead_code=1),
    "residual codebooks": quantizer("ResidualVQ", num_quantizers=3),
}


@pytest.mark.parametrize(
    "model",
    [*(pytest.param(m, id=n) for n, m in MODELS.items()), *(integration(m, id=n) for n, m in CODEBOOKS.items())],
)
def test_it_is_untouched(model, console):
    data = batches(18, shape=(32, 8))
    assert_untouched(model, data, guard=PrecisionGuard(every_n_steps=4), validation=data, precision="bf16-mixed")
    assert console() == []
