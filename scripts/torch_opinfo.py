"""Runs samples from torch's own OpInfo database on the device, with gradients, against torch's CPU.

    python scripts/torch_opinfo.py [--samples 3000] [--dtype float32] [--only NAME ...] [--errors]

Operators take turns, so that each gets about as many samples. The checks are off by default, since they
would put a wrong answer right. Random operators are held to their shapes and types. With --errors, the
samples are those for which the CPU must raise.
"""

import argparse
import collections
import itertools
import os
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context

os.environ.setdefault("GINGHAM_CHECK", "off")
os.environ |= {"GINGHAM_TORCH": "on", "OMP_NUM_THREADS": "1"}

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from gingham.engine import local
from gingham.frontends import notices, pytorch

RANDOM = """empty rand dropout normal uniform bernoulli multinomial cauchy exponential_ geometric rrelu
    fractional lowrank""".split()
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.float64: 1e-7}
ON_DEVICE, ON_CPU, RAISED, WRONG, CRASHED = (
    "right",
    "right on the CPU",
    "raised",
    "WRONG",
    "CRASHED",
)
FORKING = threading.Lock()


def samples_of(op, options):
    dtype = getattr(torch, options.dtype)
    torch.manual_seed(options.seed)
    if options.errors:
        return [x.sample_input for x in op.error_inputs("cpu")] if op.error_inputs_func else []
    if not op.supports_dtype(dtype, "cpu"):
        return []
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    found = list(
        op.sample_inputs(
            "cpu", dtype, has_gradient and (dtype.is_floating_point or dtype.is_complex)
        )
    )
    random.Random(options.seed).shuffle(found)
    return found


def evaluate(op, sample, device):
    """Its results and its gradients, on the CPU."""

    def moved(x):
        if not isinstance(x, torch.Tensor):
            return x
        y = x.detach().to(device, copy=True)
        if x.layout == torch.strided and x.numel():  # With its strides and its offset.
            whole = x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
            y = whole.to(device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())
        return y.requires_grad_(x.requires_grad)

    first, arguments, named = tree_map(moved, (sample.input, sample.args, sample.kwargs))
    if "device" in named:
        named["device"] = device
    if op.name == "tensor_split":  # Its indices must be on the CPU.
        arguments = sample.args
    results = tree_leaves(sample.output_process_fn_grad(op(first, *arguments, **named)))
    inputs = [x for x in tree_leaves((first, arguments, named)) if getattr(x, "requires_grad", 0)]
    outputs = [x.to_dense() for x in results if getattr(x, "requires_grad", False)]
    if inputs and outputs:
        generator = torch.Generator().manual_seed(0)
        upstream = [
            torch.randn(x.shape, generator=generator).to(x.device, x.dtype) for x in outputs
        ]
        results += torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)
    results = [x.detach().cpu().to_dense() if isinstance(x, torch.Tensor) else x for x in results]
    pytorch.finish()
    return results


def has_dropout(op, sample):
    return sample.args[9] if "multi_head" in op.name else sample.kwargs.get("dropout_p")


def compare(got, want, options, is_random):
    tolerance = TOLERANCES.get(getattr(torch, options.dtype), 1e-4)
    for ours, theirs in zip(got, want, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or abs(ours - theirs) < tolerance, (ours, theirs)
        elif is_random:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        elif theirs.is_floating_point() or theirs.is_complex():
            share = max(tolerance, TOLERANCES.get(theirs.dtype, 1e-4))
            size = float(theirs.abs().nan_to_num(0, 0).max()) if theirs.numel() else 0
            torch.testing.assert_close(
                ours, theirs, rtol=share, atol=share * (size + 0.1), equal_nan=True
            )
        else:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def judge(op, sample, options, fallbacks):
    try:
        want = evaluate(op, sample, "cpu")
    except Exception as error:
        if not options.errors:
            return None
        want = error
    fallbacks.clear()
    try:
        got = evaluate(op, sample, "gingham")
    except Exception as error:
        is_right = isinstance(want, Exception)
        return (ON_DEVICE, "") if is_right else (RAISED, f"{type(error).__name__}: {error}")
    if isinstance(want, Exception):
        return WRONG, f"did not raise {want}"
    is_random = any(x in f"{op.name}_" for x in RANDOM) and "normaliz" not in op.name
    try:
        compare(got, want, options, is_random or has_dropout(op, sample))
    except (AssertionError, ValueError) as error:
        return WRONG, str(error)
    return (ON_CPU, "; ".join(dict.fromkeys(fallbacks))) if fallbacks else (ON_DEVICE, "")


def serve(pipe, options):
    warnings.simplefilter("ignore")
    fallbacks = []
    notices.stays_on_cpu = lambda _, what, why, *rest: fallbacks.append(f"{what}: {why}")
    while task := pipe.recv():
        number, count = task
        for sample in samples_of(op_db[number], options)[:count]:
            pipe.send(judge(op_db[number], sample, options, fallbacks))
    for engine in local.opened.values():
        engine.close()


def start_worker(options):
    # One at a time: a worker that inherited another's end of a pipe would hide that one's crash.
    with FORKING:
        pipe, theirs = get_context("fork").Pipe()
        (worker := get_context("fork").Process(target=serve, args=(theirs, options))).start()
        theirs.close()
    return worker, pipe


def work(tasks, options, tally):
    """A crash costs its operator's remaining samples, and a new process."""
    worker = None
    for number, count in tasks:
        if worker is None:
            worker, pipe = start_worker(options)
        pipe.send((number, count))
        try:
            verdicts = [pipe.recv() for _ in range(count)]
        except EOFError:
            verdicts, worker = [(CRASHED, "")] * count, None
        for (kind, why), times in collections.Counter(filter(None, verdicts)).items():
            tally[kind] += times
            if kind != ON_DEVICE:
                print(
                    f"{kind}: {op_db[number].full_name} x{times}: {' '.join(why.split())[:200]}",
                    flush=True,
                )
    if worker:
        pipe.send(None)
        worker.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--errors", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    chosen = [n for n, op in enumerate(op_db) if any(x in op.full_name for x in options.only)]
    turns = itertools.zip_longest(*([n] * len(samples_of(op_db[n], options)) for n in chosen))
    drawn = (n for turn in turns for n in turn if n is not None)
    tasks = iter(collections.Counter(itertools.islice(drawn, options.samples)).items())
    tallies = [collections.Counter() for _ in range(os.cpu_count())]
    with ThreadPoolExecutor(len(tallies)) as pool:
        list(pool.map(lambda tally: work(tasks, options, tally), tallies))
    tally = sum(tallies, collections.Counter())
    print(f"torch {torch.__version__}, {tally.total()} samples:", dict(tally))
    right = (tally[ON_DEVICE] + tally[ON_CPU]) / tally.total()
    print(
        f"{right:.1%} are right, and {tally[ON_DEVICE] / tally.total():.1%} ran wholly on the device."
    )


if __name__ == "__main__":
    main()
