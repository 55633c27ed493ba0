"""Runs samples from torch's own databases on the device, with gradients, against torch's CPU.

    python scripts/torch_opinfo.py [operators | modules | optimizers] [--samples 3000] [--only NAME ...]

Entries take turns, so that each gets about as many samples. The checks are off by default, since they
would put a wrong answer right. What is random is held to its shapes and types.
"""

import argparse
import collections
import copy
import functools
import itertools
import os
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

os.environ.setdefault("GINGHAM_CHECK", "off")
os.environ |= {"GINGHAM_TORCH": "on", "OMP_NUM_THREADS": "1"}

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map

from gingham.engine import comparison, local
from gingham.frontends import notices, pytorch
from gingham.runtime.report import FAILED_CHECKS, PROGRAMS_UNFUSED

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
FALSE_ALARM, NOT_COMPARED = "FALSE ALARM", "right, but not compared"
FORKING = threading.Lock()


class Case(NamedTuple):
    run: object
    """Takes a device, and gives tensors."""
    is_random: bool = False


def moved(x, device, options):
    """With its strides and its offset."""
    if not isinstance(x, torch.Tensor):
        return x
    y = x.detach().to(device, copy=True)
    if x.layout == torch.strided and x.numel():
        like = noncontiguous_like(x.detach()) if options.strided else x.detach()
        whole = like.as_strided([like.untyped_storage().nbytes() // x.itemsize], [1], 0)
        y = whole.to(device, copy=True).as_strided(x.shape, like.stride(), like.storage_offset())
    return y.requires_grad_(x.requires_grad)


def with_gradients(results, given, options):
    inputs = [x for x in tree_leaves(given) if getattr(x, "requires_grad", False)]
    results = latest = tree_leaves(results)
    generator = torch.Generator().manual_seed(0)
    for is_last in [False] * options.second + [True]:
        outputs = [x.to_dense() for x in latest if getattr(x, "requires_grad", False)]
        if not (inputs and outputs):
            break
        upstream = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in outputs]
        upstream = [moved(y, x.device, options) for x, y in zip(outputs, upstream, strict=True)]
        inputs += [x.requires_grad_() for x in upstream if not is_last]
        latest = torch.autograd.grad(
            outputs, inputs, upstream, create_graph=not is_last, materialize_grads=True
        )
        results = [*results, *latest]
    return results


def operator_cases(op, dtype, options):
    def run(sample, device):
        given = sample.input, sample.args, sample.kwargs
        first, arguments, named = given = tree_map(lambda x: moved(x, device, options), given)
        if "device" in named:
            named["device"] = device
        if op.name == "tensor_split":  # Its indices must be on the CPU.
            arguments = sample.args
        results = sample.output_process_fn_grad(op(first, *arguments, **named))
        return with_gradients(results, given, options)

    samples = []
    if options.errors and op.error_inputs_func:
        samples = [x.sample_input for x in op.error_inputs("cpu")]
    elif not options.errors and op.supports_dtype(dtype, "cpu"):
        has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        has_gradient = has_gradient and (dtype.is_floating_point or dtype.is_complex)
        samples = (
            op.sample_inputs("cpu", dtype, has_gradient)
            if has_gradient or not options.second
            else []
        )
    for sample in samples:
        drops = sample.args[9] if "multi_head" in op.name else sample.kwargs.get("dropout_p")
        is_random = any(x in f"{op.name}_" for x in RANDOM) and "normaliz" not in op.name
        yield Case(functools.partial(run, sample), is_random or bool(drops))


def module_cases(entry, dtype, options):
    def run(module, call, device):
        torch.manual_seed(0)
        module = copy.deepcopy(module).to(device)
        arguments, named = tree_map(lambda x: moved(x, device, options), (call.args, call.kwargs))
        if isinstance(module, torch.nn.RNNBase) and isinstance(
            call.args[0], torch.nn.utils.rnn.PackedSequence
        ):
            arguments = arguments[0]._replace(batch_sizes=call.args[0].batch_sizes), *arguments[1:]
        results = module(*arguments, **named)
        given = arguments, named, list(module.parameters())
        return [*with_gradients(results, given, options), *module.buffers()]

    for is_training in (True, False) if dtype in entry.dtypes else ():
        for sample in entry.module_inputs_func(entry, "cpu", dtype, True, is_training):
            making, call = sample.constructor_input, sample.forward_input
            module = entry.module_cls(*making.args, **making.kwargs).to(dtype).train(is_training)
            if entry.is_lazy:
                module(*call.args, **call.kwargs)
            parts = list(module.modules())
            drops = any(getattr(x, "dropout", 0) and isinstance(x.dropout, float) for x in parts)
            drops |= any("Dropout" in type(x).__name__ and x.p for x in parts)
            is_random = is_training and (drops or "RReLU" in entry.name)
            yield Case(functools.partial(run, module, call), is_random)


def optimizer_cases(entry, dtype, options):
    def run(settings, device):
        torch.manual_seed(0)
        start = [torch.randn(shape, dtype=dtype) for shape in ((5, 3), (2, 4), (3, 3))]
        weights = [moved(x, device, options).requires_grad_() for x in start]
        own = copy.deepcopy(settings)
        if device == "cpu":  # Its plain form is the measure of all the others.
            own |= dict.fromkeys(own.keys() & {"capturable", "fused", "foreach"}, False)
        optimizer = entry.optim_cls(weights, **own)

        def closure():
            optimizer.zero_grad()
            (loss := sum((x * x - x.flip(0)).abs().square().mean() for x in weights)).backward()
            for x in weights if entry.only_supports_sparse_grads else ():
                x.grad = x.grad.to_sparse()
            return loss

        for step in range(4):
            optimizer.step(closure)
            if step == 1:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return weights, [
            dict(sorted(optimizer.state[x].items()))
            for x in weights
            if not entry.step_requires_closure
        ]

    forms = [{}] + [
        {x: on} for x in {"foreach", "fused"} & {*entry.supported_impls} for on in (False, True)
    ]
    forms += [{"capturable": True}] * entry.has_capturable_arg
    for sample, form in itertools.product(entry.optim_inputs_func("cpu"), sorted(forms, key=str)):
        settings = (
            sample.kwargs | form | {"max_iter": 2}
            if entry.step_requires_closure
            else sample.kwargs | form
        )
        yield Case(functools.partial(run, settings))


DATABASES = {
    "operators": (op_db, operator_cases),
    "modules": (module_db, module_cases),
    "optimizers": (optim_db, optimizer_cases),
}


def name_of(number, options):
    entry = DATABASES[options.database][0][number]
    return getattr(entry, "full_name", entry.name)


def cases_of(number, options):
    entries, cases = DATABASES[options.database]
    torch.manual_seed(options.seed)
    found = list(cases(entries[number], getattr(torch, options.dtype), options))
    random.Random(options.seed).shuffle(found)
    return found


def evaluate(case, device):
    results = tree_leaves(case.run(device))
    results = [x.detach().cpu().to_dense() if isinstance(x, torch.Tensor) else x for x in results]
    pytorch.finish()
    return results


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


def judge(case, options, fallbacks):
    try:
        want = evaluate(case, "cpu")
    except Exception as error:
        if not options.errors:
            return None
        want = error
    fallbacks.clear()
    try:
        got = evaluate(case, "gingham")
    except Exception as error:
        is_right = isinstance(want, Exception)
        return (ON_DEVICE, "") if is_right else (RAISED, f"{type(error).__name__}: {error}")
    if isinstance(want, Exception):
        return WRONG, f"did not raise {want}"
    try:
        compare(got, want, options, case.is_random)
    except (AssertionError, ValueError) as error:
        return WRONG, str(error)
    report = local.engine().report
    alarms = [x for x in (FAILED_CHECKS, PROGRAMS_UNFUSED) if report.counts.pop(x, 0)]
    if alarms := alarms + [x for x in fallbacks if "gingham's translation" in x]:
        return FALSE_ALARM, alarms[0]
    if report.not_compared:
        return NOT_COMPARED, " ".join(report.not_compared.pop() for _ in [*report.not_compared])
    return (ON_CPU, "; ".join(dict.fromkeys(fallbacks))) if fallbacks else (ON_DEVICE, "")


def serve(pipe, options):
    warnings.simplefilter("ignore")
    fallbacks = []
    notices.stays_on_cpu = lambda _, what, why, *rest: fallbacks.append(f"{what}: {why}")
    while task := pipe.recv():
        number, count = task
        for case in cases_of(number, options)[:count]:
            pipe.send(judge(case, options, fallbacks))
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
    """A crash costs its entry's remaining samples, and a new process."""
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
                    f"{kind}: {name_of(number, options)} x{times}: {' '.join(why.split())[:200]}",
                    flush=True,
                )
    if worker:
        pipe.send(None)
        worker.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", nargs="?", choices=DATABASES, default="operators")
    parser.add_argument("--samples", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", nargs="+", default=[""])
    for flag, text in (
        ("errors", "the operators' samples for which the CPU must raise"),
        ("second", "second derivatives too"),
        ("strided", "inputs with gaps between their elements"),
        ("sampled", "checks on, with each operation compared as in a large program"),
    ):
        parser.add_argument(f"--{flag}", action="store_true", help=text)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.sampled:
        os.environ["GINGHAM_CHECK"], comparison.MOST_BYTES = "on", -1
    numbers = range(len(DATABASES[options.database][0]))
    chosen = [n for n in numbers if any(x in name_of(n, options) for x in options.only)]
    turns = itertools.zip_longest(*([n] * len(cases_of(n, options)) for n in chosen))
    drawn = (n for turn in turns for n in turn if n is not None)
    tasks = iter(collections.Counter(itertools.islice(drawn, options.samples)).items())
    tallies = [collections.Counter() for _ in range(os.cpu_count())]
    with ThreadPoolExecutor(len(tallies)) as pool:
        list(pool.map(lambda tally: work(tasks, options, tally), tallies))
    tally = sum(tallies, collections.Counter())
    print(f"torch {torch.__version__}, {tally.total()} samples:", dict(tally))
    right = (tally[ON_DEVICE] + tally[ON_CPU] + tally[NOT_COMPARED]) / tally.total()
    print(
        f"{right:.1%} are right, and {tally[ON_DEVICE] / tally.total():.1%} ran wholly on the device."
    )


if __name__ == "__main__":
    main()
