"""Checks the program of one seed, and sums up many."""

import collections
import dataclasses
import re

import numpy as np

import tf_fused

from . import attention, cross_entropy, experts, liveness, oracle, running
from .program import Program

GRAMMARS = [attention, cross_entropy, experts]
# Each grammar has a range of seeds, so that a new one changes no other's programs.
SEEDS_EACH = 1_000_000
# Without this, refusing every site would pass.
LEAST_SHARE = 0.9


@dataclasses.dataclass
class Verdict:
    seed: int
    listed: bool
    skipped: str = ""
    failure: str = ""
    fused: bool = False
    # Why the report says that it stays stock.
    reason: str = ""
    # Whether some entries went unchecked, because the stock ones are not finite.
    partly: bool = False

    def describe(self):
        return f"FAILED seed {self.seed}: {self.failure}\n{draw(self.seed).listing()}\n"


def draw(seed):
    p = Program(seed)
    GRAMMARS[seed // SEEDS_EACH % len(GRAMMARS)].draw(p)
    return p


def check(seed):
    p = draw(seed)
    verdict = Verdict(seed, listed=not p.unlisted)
    with tf_fused.backend("native"):
        _check(p, verdict)
    return verdict


def run_stock(seed):
    """For a seed that killed its process: does the stock program do that too?"""
    p = draw(seed)
    running.Traced(p, running.eagerly(p), fused=False).run()


def _summary(error):
    lines = [x.strip() for x in str(error).splitlines() if x.strip()] or [""]
    return f"{type(error).__name__}: {' '.join(lines[:1] + lines[1:][-3:])[:500]}"


def _check(p, verdict):
    try:
        stock = running.eagerly(p)
    except Exception as error:
        verdict.skipped = f"stock does not run ({type(error).__name__})"
        return
    verdict.partly = not all(np.isfinite(x.astype(np.float64)).all() for x in stock.values())
    outcome, untruth = None, ""
    try:
        fused = running.Traced(p, stock, fused=True)
        outcome = fused.run()
        untruth = _check_report(p, fused, verdict)
    except Exception as error:
        outcome, failure = None, f"only the fused program raises {_summary(error)}"
    if outcome is not None:
        failure = oracle.difference(p, outcome, stock)
    if failure:
        # A stock trace is dear, and matters only now: Grappler or XLA may be to blame.
        try:
            traced = running.Traced(p, stock, fused=False).run()
        except Exception as error:
            verdict.skipped = f"stock does not run in a trace ({type(error).__name__})"
            return
        if oracle.difference(p, traced, stock):
            verdict.skipped = "stock is wrong in a trace"
            return
        is_another = any(x.tobytes() != stock[name].tobytes() for name, x in traced.items())
        if outcome is not None and is_another and not p.read_kept:
            failure = oracle.difference(p, outcome, stock, also_stock=traced)
    verdict.failure = "; ".join(filter(None, (failure, untruth)))


def _check_report(p, fused, verdict):
    live = liveness.live_op_types(*fused.forward_pass())
    ours, theirs = p.fused_op in live, p.stock_op in live
    verdict.fused = ours and not theirs
    report = fused.report()
    verdict.reason = next((x.reason for x in report if not x.fused), "no site is reported")
    claimed = any(x.fused for x in report)
    if (ours, theirs) == (claimed, not claimed):
        return ""
    running_ops = sorted(live & {p.fused_op, p.stock_op})
    return f"the report says fused={claimed}, but what runs is {running_ops}"


def listed_share(verdicts):
    listed = [x for x in verdicts if x.listed and not x.skipped]
    return sum(x.fused for x in listed) / len(listed) if listed else 1.0


def counts(verdicts):
    ran = [x for x in verdicts if not x.skipped]
    listed = [x for x in ran if x.listed]
    failed = [x.seed for x in ran if x.failure]
    lines = [f"programs: {len(verdicts)}", f"skipped: {len(verdicts) - len(ran)}"]
    lines += _commonest((x.skipped, x.seed) for x in verdicts if x.skipped)
    lines += [
        f"compared only where stock is finite: {sum(x.partly for x in ran)}",
        f"fused: {sum(x.fused for x in ran)}",
        f"listed as fusable: {len(listed)}, of which fused: {listed_share(verdicts):.1%}",
    ]
    # Op names and numbers would make every reason a different one.
    lines += _commonest(
        (re.sub(r" \(\S+\)|-?\d[\d.e+]* ", " ", x.reason), x.seed) for x in listed if not x.fused
    )
    return "\n".join([*lines, f"failures: {len(failed)} {failed[:100]}"])


def _commonest(pairs):
    seeds = collections.defaultdict(list)
    for reason, seed in pairs:
        seeds[reason].append(seed)
    ranked = sorted(seeds.items(), key=lambda item: -len(item[1]))[:12]
    return [f"{len(x):>7}  {reason} (seeds {str(x[:3])[1:-1]})" for reason, x in ranked]
