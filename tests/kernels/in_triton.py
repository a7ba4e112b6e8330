"""Triton kernels, and torch functions that launch them."""

import itertools

import torch
import triton
import triton.language as tl


@triton.jit
def _put(pointers, values, mask):
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def affine(source, target, factor, offset, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places = target + at
    _put(places, tl.load(source + at, at < count).to(tl.float32) * factor + offset, at < count)


@triton.jit
def variadic_affine(source, *arguments):
    affine(source, *arguments, 1024)


@triton.jit
def through_type(source, target, factor, offset, count, BLOCK: tl.constexpr, TYPE: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    shifted = (tl.load(source + at, at < count).to(tl.float32) * factor + offset).to(TYPE)
    _put(target + at, shifted.to(tl.float32) - offset, at < count)


@triton.jit
def only_16_bits(source, target, factor, offset, count, BLOCK: tl.constexpr):
    tl.static_assert(source.dtype.element_ty.primitive_bitwidth == 16)
    affine(source, target, factor, offset, count, BLOCK)


@triton.jit
def by_address(addresses, factor, offset, count, BLOCK: tl.constexpr, TYPE: tl.constexpr):
    source = tl.load(addresses).to(tl.pointer_type(TYPE))
    target = tl.load(addresses + 1).to(tl.pointer_type(TYPE))
    affine(source, target, factor, offset, count, BLOCK)


@triton.jit
def counting(source, total, unused, BLOCK: tl.constexpr):
    row = tl.load(source + tl.arange(0, BLOCK))
    tl.atomic_add(total + row.to(tl.int32), 1)


_times = itertools.count(1)
benchmarks = []


def _time(launch, quantiles):
    launch()
    benchmarks.append(launch)
    return [next(_times)] * len(quantiles)


_CONFIGS = [triton.Config({"BLOCK": size}) for size in (128, 256)]
tuned = triton.autotune(_CONFIGS, key=["count"], restore_value=["target"], do_bench=_time)(affine)
TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def _grid(x):
    return lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)


def plain(x, factor, offset, kernel=affine, **more):
    result = torch.empty_like(x)
    kernel[_grid(x)](x, result, factor, offset, x.numel(), BLOCK=256, **more)
    return result


def in_place(x, factor, offset):
    x = x.clone()
    affine[_grid(x)](x, x, factor, offset, x.numel(), 256)
    return x


def autotuned(x, factor, offset):
    x = x.clone()
    tuned[_grid(x)](x, target=x, factor=factor, offset=offset, count=x.numel())
    return x


def from_first_row(x, factor, offset):
    """The kernel is given less than it reads."""
    result = torch.zeros_like(x)
    affine[_grid(x)](x[0], result[0], factor, offset, x.numel(), 256)
    return result


def refusing(x, factor, offset):
    return plain(x, factor, offset, only_16_bits)


def typed(x, factor, offset):
    return plain(x, factor, offset, through_type, TYPE=TYPES[x.dtype])


def addressed(x, factor, offset):
    result = torch.empty_like(x)
    addresses = torch.tensor([x.data_ptr(), result.data_ptr()], device=x.device)
    by_address[_grid(x)](addresses, factor, offset, x.numel(), 256, TYPES[x.dtype])
    return result


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, launch, factor, offset):
        ctx.launch, ctx.factor = launch, factor
        return launch(x.contiguous(), factor, offset)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.launch(gradient.contiguous(), ctx.factor, 0.0), None, None, None


def function(launch=plain, factor=2.0, offset=0.0):
    return lambda x: Affine.apply(x, launch, factor, offset)
