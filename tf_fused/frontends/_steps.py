"""`fuse` for the steps of a Keras 3 model's `fit` and `evaluate`, which hold its loss and metrics.

A call is normally rewritten when it ends. For `train_step` that is too late, because by then it has
traced the gradient of the stock ops. The rewrite must come between the loss and its gradient, and
must know all that reads the logits. Keras's own `train_step` gives them only to the loss and the
metrics, so there the metrics are traced early, right after the loss.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_fused.base._keras_support import require_supported_keras
from tf_fused.frontends import _private
from tf_fused.frontends._tracing import Report, rewrites_now, standing_for, without_wrappers
from tf_fused.fusion import PATTERNS, Region
from tf_fused.fusion.tracing.bodies import called_op_types
from tf_fused.fusion.tracing.private import without_tapes

_LOGGER = logging.getLogger("tf_fused")


def model_of_train_step(step: object) -> keras.Model | None:
    """The model whose `train_step` this is, if that is Keras's own, fused or not. Else None."""
    step = without_wrappers(step)
    return step.__self__ if _is_from_keras(step, "train_step") else None


def _is_from_keras(method: Any, name: str) -> bool:
    """Whether `method` is Keras's own `Model.<name>`, neither overridden nor patched."""
    function: Any = getattr(method, "__func__", None)
    is_inherited = function is getattr(keras.Model, name)
    return is_inherited and function.__globals__["__name__"].startswith("keras.")


def may_have_a_site_in_its_loss(model: object) -> bool:
    """Whether the model's loss may be fused: it is a sparse cross-entropy, or the user's code."""
    if not isinstance(model, keras.Model):
        return False
    if not _is_from_keras(model.compute_loss, "compute_loss"):
        return True
    losses = tf.nest.flatten(model.loss) if model.compiled else []
    return any(_may_be_sparse(getattr(x, "fn", x)) for x in losses if x is not None)


def _may_be_sparse(loss: object) -> bool:
    is_builtin = isinstance(loss, str) or str(getattr(loss, "__module__", "")).startswith("keras.")
    return not is_builtin or "sparse" in str(loss).lower()


def fused_train_step(
    model: keras.Model,
    on_report: Callable[[Report], None],
    when: Callable[[], bool] = rewrites_now,
) -> Callable[..., Any]:
    """Returns Keras's own `train_step` for `model`, with a rewrite before its gradient."""
    require_supported_keras()
    stock = keras.Model.train_step

    @_private.skipped_by_autograph
    def train_step(data: Any) -> Any:
        if not when():
            return stock(model, data)
        with contextlib.ExitStack() as exits:
            region = exits.enter_context(Region(PATTERNS, on_report))
            return stock(_ModelInAStep(model, region, exits.close), data)

    return standing_for(stock.__get__(model), train_step)


class _ModelInAStep:
    """A proxy that Keras's `train_step` gets as `self`, for one trace.

    It rewrites the trace and closes the region as soon as the loss has been computed.
    """

    def __init__(self, model: keras.Model, region: Region, end: Callable[[], None]) -> None:
        self.__model, self.__region, self.__end = model, region, end
        self.__has_updated_metrics = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__model(*args, **kwargs)

    def _compute_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any, **more: Any) -> Any:
        model, region = self.__model, self.__region
        loss = model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, **more)
        if region.has_a_stock_site("cross_entropy"):
            with without_tapes():
                self.__has_updated_metrics = _update_metrics_early(model, y, y_pred, sample_weight)
        # Once the metrics are traced, the rest of the step reads only the loss, and only the step's
        # own tape takes a gradient.
        is_known = self.__has_updated_metrics
        still_read = () if is_known else y_pred
        loss = region.finish(loss, model, x, y, sample_weight, still_read, only_tapes=is_known)
        self.__end()
        return loss

    def compute_metrics(self, *args: Any, **kwargs: Any) -> Any:
        if self.__has_updated_metrics:
            return self.__model.get_metrics_result()
        return self.__model.compute_metrics(*args, **kwargs)


def _update_metrics_early(model: keras.Model, y: Any, y_pred: Any, sample_weight: Any) -> bool:
    """Updates the compiled metrics before the optimizer runs, and returns whether it did.

    It does not if the change of order could alter a result.
    """
    if not _is_from_keras(model.compute_metrics, "compute_metrics"):
        return False
    if (metrics := model._compile_metrics) is None:
        return True
    try:
        is_safe = _keep_to_themselves(model, y, y_pred, sample_weight)
    except Exception as error:
        # If the metric itself is at fault, Keras will raise the same error when it traces it.
        _LOGGER.debug("fuse could not trace the metrics aside", exc_info=error)
        return False
    if is_safe:
        metrics.update_state(y, y_pred, sample_weight)
    return is_safe


def _keep_to_themselves(model: keras.Model, y: Any, y_pred: Any, sample_weight: Any) -> bool:
    """Whether the metrics touch only their own variables, and call no Python at run time.

    To find out, this traces them into a graph that is then dropped.
    """
    metrics = model._compile_metrics
    if not metrics.built:
        metrics.build(y, y_pred)
    with tf.__internal__.FuncGraph("metrics").as_default() as aside:
        metrics.update_state(y, y_pred, sample_weight)
    # A metric lists every variable that it holds, even the model's. Those that the step changes do
    # not count as its own.
    changing = {*map(id, model.weights + model.optimizer.variables + model._loss_tracker.variables)}
    own = {id(x.value.handle) for x in metrics.variables if id(x) not in changing}
    resources = {id(x) for x in aside.external_captures if x.dtype == tf.resource}
    op_types = (x for op in aside.get_operations() for x in (op.type, *called_op_types(op)))
    return resources <= own and not any("PyFunc" in x for x in op_types)
