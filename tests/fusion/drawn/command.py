"""Checks a range of seeds, prints each failure with its program, and ends with the counts."""

import concurrent.futures
import contextlib
import gc
import logging
import multiprocessing
import os

from absl import flags

from . import check

_FIRST = flags.DEFINE_integer("first", 0, "The first seed.", lower_bound=0)
_COUNT = flags.DEFINE_integer("count", 300, "How many programs to draw.", lower_bound=1)
_JOBS = flags.DEFINE_integer("jobs", 1, "How many processes share a long run.", lower_bound=1)
# TensorFlow never frees a graph that has a custom gradient, so a process checks only this many.
_BATCH = 500
_PROCESSES = multiprocessing.get_context("spawn")


def main(_):
    # The tensors are tiny, so more threads would only wait for each other.
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    seeds = range(_FIRST.value, _FIRST.value + _COUNT.value)
    batches = [seeds[i : i + _BATCH] for i in range(0, len(seeds), _BATCH)]
    with concurrent.futures.ThreadPoolExecutor(_JOBS.value) as threads:
        verdicts = [x for batch in threads.map(_check_batch, batches) for x in batch]
    if len(seeds) == 1 and not verdicts[0].failure:
        print(check.draw(seeds[0]).listing())
    print(check.counts(verdicts))
    return int(any(x.failure for x in verdicts) or check.listed_share(verdicts) < check.LEAST_SHARE)


def _check_batch(seeds):
    verdicts = []
    for verdict in _verdicts(seeds):
        verdicts.append(verdict)
        if verdict.failure:
            print(verdict.describe(), flush=True)
    return verdicts


def _verdicts(seeds):
    """They come from another process, so that the run outlives a program that aborts."""
    while seeds:
        receiver, sender = _PROCESSES.Pipe(duplex=False)
        worker = _PROCESSES.Process(target=_work, args=(seeds, sender), daemon=True)
        worker.start()
        sender.close()
        with contextlib.suppress(EOFError):
            while seeds:
                yield receiver.recv()
                seeds = seeds[1:]
        worker.join()
        if seeds:
            yield _after_a_death(seeds[0])
            seeds = seeds[1:]


def _work(seeds, sender):
    for name in ("tf_fused", "tensorflow"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Tracing makes many objects, and each full collection would walk all of TensorFlow's too.
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in seeds:
        sender.send(check.check(seed))


def _after_a_death(seed):
    stock = _PROCESSES.Process(target=check.run_stock, args=(seed,), daemon=True)
    stock.start()
    stock.join()
    if stock.exitcode:
        return check.Verdict(seed, listed=False, skipped="stock does not run (the process ends)")
    return check.Verdict(seed, listed=False, failure="the process died, but not on stock alone")
